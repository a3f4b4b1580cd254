"""Defines the types for planning and following rebalancing."""

from typing import Literal

from msgspec import Struct

GoalName = Literal["blocked", "hot", "spread", "empty"]


class RebalanceRequest(Struct, frozen=True, forbid_unknown_fields=True):
    goals: list[GoalName] = []  # empty means all goals


class TaskMove(Struct, frozen=True, kw_only=True):
    """The move of one task from one machine to another."""

    namespace: str
    job: str
    task: int
    source: str
    target: str | None  # null if the task has lost its new assignment
    goal: GoalName | None = None  # Once the move has begun, its goal and reason are in its decision instead.
    reason: str = ""


class JobName(Struct, frozen=True):
    """A job's namespace and name."""

    namespace: str
    name: str


class RoundStatus(Struct, frozen=True, kw_only=True):
    """The moves of the current round of rebalancing."""

    under_way: list[TaskMove]
    waiting: list[TaskMove]  # moves that wait for their turn

    @property
    def moves(self) -> list[TaskMove]:
        return self.under_way + self.waiting


class RebalancePlan(Struct, frozen=True, kw_only=True):
    """The moves that rebalancing has chosen, and what they achieve."""

    moves: list[TaskMove]
    emptied: list[str]  # machines that would have no tasks left except system tasks
    unblocked: list[JobName]  # waiting jobs that the moves make room for
    complete: bool  # If this is false, planning was cut short, and another plan may find more moves.
    applied: bool
    round: RoundStatus  # the round as it was when the plan was made
