"""Makes recorded decisions again with the production scheduler, and finds those that come out differently.

The cell follows what really happened, whatever the scheduler says now. So each scheduler call is repeated on the very
state that it saw then, and one difference does not lead to others.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import structs

from packhorse.cell.cell import Cell, records_of
from packhorse.cell.job_state import JobState
from packhorse.control.placement import swaps
from packhorse.control.placement.placing import rows_given_up
from packhorse.control.placement.verify import verify
from packhorse.control.rebalancing import mover
from packhorse.model.change import KINDS, Batch, Checkpoint, Snapshot
from packhorse.model.decision import ERROR, Decision, Outcome
from packhorse.model.job import BUILT_IN_SCHEDULER
from packhorse.model.plan import Placement, Plan
from packhorse.model.quantities import count
from packhorse.model.recording import CallPurpose, SchedulerCall, Term
from packhorse.model.rules import Strategy
from packhorse.model.settings import Settings
from packhorse.scheduler import engine
from packhorse.scheduler.policy import Policy


class ReplayResult(NamedTuple):
    """How one recorded decision came out when it was made again."""

    decision: Decision
    instead: str = ""  # what came out this time, or "" if it is the same
    machine: str | None = None  # the machine, if it came out as a placement
    policy: str | None = None


def is_replayable(decision: Decision) -> bool:
    """Return whether the built-in scheduler made the decision.

    Releases, refusals, and waits for quota or for other jobs are not a scheduler's choice.
    """
    return decision.scheduler == BUILT_IN_SCHEDULER


class Replay:
    """A cell that starts from a checkpoint and follows the recorded commits, repeating each scheduler call."""

    def __init__(
        self, start: Checkpoint, policies: Mapping[str, Policy], policy: str | tuple[Strategy, ...] | None = None
    ) -> None:
        """`policy`, if it is given, replaces the policy in the cell's settings."""
        self._policies = policies
        self._policy = policy
        self._load(start.records, start.settings)
        self._cell.apply(start.last_assignments)

    def follow(self, batch: Batch, decisions: list[Decision]) -> Iterator[ReplayResult]:
        """Apply one commit, and yield a result for each of the given decisions that can be replayed."""
        unseen = {each.seq: each for each in decisions if is_replayable(each)}
        for change in batch.changes:
            if type(change) is SchedulerCall:
                first, last = change.decisions
                if made := [unseen.pop(seq) for seq in range(first, last + 1) if seq in unseen]:
                    yield from self._call_again(change, made)
            elif type(change) is Term:
                self._cell.apply(change)
                self._load(records_of(self._cell), change.settings)
            elif KINDS[type(change)].number is not None:
                self._cell.apply(change)
        yield from (
            ReplayResult(each, "nothing, as the recording does not show it being made") for each in unseen.values()
        )

    def _load(self, records: Snapshot, settings: Settings) -> None:
        settings = structs.replace(settings, policy=self._policy or settings.policy)
        self._cell, self._engine = Cell(records, settings, -math.inf), engine.Engine(settings, self._policies)

    def _call_again(self, call: SchedulerCall, made: list[Decision]) -> list[ReplayResult]:
        cell, job = self._cell, self._cell.jobs[call.job]
        cell.now_s, cell.counters.assignment = call.now_s, call.assignment
        others = range(len(call.tasks) - call.waiting, 0)  # stand-ins, since only their number matters
        job.scheduling.waiting = OrderedDict.fromkeys([*call.tasks, *others], call.now_s)
        job.scheduling.on_fallback = set(call.tasks) if call.on_fallback else set()
        try:
            plan = self._plan(job, call)
            if not (plan and plan.placements):
                cause = engine.explain(cell, job, call.tasks[0]).cause
            elif made[0].cause == ERROR and verify(cell, plan).conflicts:
                cause = ERROR
            else:
                placements = {each.task: each for each in plan.placements}
                return [self._compare(each, made, plan, placements) for each in made]
        except Exception as error:  # as in production, where the job is set aside
            return [ReplayResult(each, "" if each.cause == ERROR else f"an error, {error!r}"[:500]) for each in made]
        return [
            ReplayResult(each, "" if (each.outcome, each.cause) == (Outcome.PENDING, cause) else f"pending ({cause})")
            for each in made
        ]

    def _plan(self, job: JobState, call: SchedulerCall) -> Plan | None:
        if call.purpose is CallPurpose.MOVE and call.move:
            return mover.plan_for(self._cell, job, call.move)
        if call.purpose is CallPurpose.SWAP and call.replaces is not None:
            return swaps.plan_for(job, job.assignments[call.replaces])
        if call.purpose is CallPurpose.RETRY and call.replaces is not None:
            return self._engine.plan_retry(self._cell, job, job.assignments[call.replaces])
        if call.purpose is CallPurpose.STAY:
            return self._engine.plan(self._cell, job, call.tasks, rows_given_up(self._cell, job, call.tasks))
        return self._engine.plan(self._cell, job, call.tasks)

    def _compare(
        self, old: Decision, made: list[Decision], plan: Plan, placements: dict[int, Placement]
    ) -> ReplayResult:
        if old.outcome is Outcome.PREEMPTED:
            task = next((each.task for each in made if each.id == old.preempted_by), -1)
            same = task in placements and old.assignment in placements[task].victims
            return ReplayResult(old, "" if same else "not preempted", policy=plan.policy)
        new = placements.get(old.task) if old.machine else next(iter(placements.values()))
        if new is None:
            return ReplayResult(old, "not placed in this plan", policy=plan.policy)
        instead = f"placed on {new.machine}" + f" by preempting {count(len(new.victims), 'task')}" * bool(new.victims)
        if (old.machine, old.grounds.victims) == (new.machine, len(new.victims)):
            score = sum(new.ranking[0].parts) if new.ranking else None
            comparable = old.outcome is Outcome.PLACED and old.policy == plan.policy
            same = not comparable or (old.feasible_count == new.feasible_count and _close(old.score, score))
            instead = "" if same else f"{instead} as one of {new.feasible_count:,} that fitted, at a cost of {score}"
        return ReplayResult(old, instead, new.machine, plan.policy)


def _close(old: float | None, new: float | None) -> bool:
    """Compare scores with a tolerance, since sums over a machine's tasks depend a little on the order of loading."""
    return old is new if old is None or new is None else math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-9)
