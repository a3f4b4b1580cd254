"""Defines what is recorded beside a cell's changes, so that a replay can make the same decisions again."""

from enum import StrEnum

from msgspec import Struct, field

from packhorse.model.job import JobKey
from packhorse.model.move import Move
from packhorse.model.settings import Settings


class Term(Struct, frozen=True, kw_only=True):
    """One master's time as leader. The settings and the code stay the same until the next term."""

    epoch: int
    at: float  # when it began, in wall time
    release: str
    settings: Settings
    policies: dict[str, str]  # the version of each policy, by name


class LastAssignments(Struct, frozen=True):
    """The id of each machine's latest assignment, which the round-robin policy goes by.

    That assignment may have been dropped long ago, so the ids cannot be worked out from the cell's records.
    """

    by_row: list[int] = field(name="last_assignments")


class CallPurpose(StrEnum):
    """What the built-in scheduler was asked to do."""

    PLACE = "place"  # place waiting tasks, or say why they must wait
    SWAP = "swap"  # put a task's new version in the exact room of its old one
    MOVE = "move"  # plan one move of rebalancing
    RETRY = "retry"  # find another machine for a task that has failed
    STAY = "stay"  # place tasks only on the machines that they are leaving


class SchedulerCall(Struct, gc=False, array_like=True):
    """One call to the built-in scheduler. In the recording, it follows every change that the scheduler could see."""

    purpose: CallPurpose
    job: JobKey
    tasks: list[int]
    waiting: int  # how many of the job's tasks were waiting
    now_s: float  # in cell time
    assignment: int  # the cell's assignment counter, which seeds the scheduler's random choices
    decisions: tuple[int, int] = (0, 0)  # the `seq` of the first and the last decision that resulted
    replaces: int | None = None  # for SWAP and RETRY, the id of the old assignment
    move: Move | None = None
    on_fallback: bool = False  # the tasks were to get the last good version
