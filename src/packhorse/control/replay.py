"""Makes recorded decisions again, with the production scheduler, and finds those that come out differently.

The cell follows what truly happened, whatever the scheduler says now. So each answer is to the very question that
was asked then, and one difference does not lead to others.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import structs

from packhorse.cell.cell import Cell, records_of
from packhorse.cell.job_state import JobState
from packhorse.control.jobs import rebalancing
from packhorse.control.placement import swaps
from packhorse.control.placement.placing import rows_given_up
from packhorse.control.placement.verify import verify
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
    decision: Decision
    instead: str = ""  # what came out this time, if it is not the same
    machine: str | None = None  # where, if that is a placement
    policy: str | None = None


def is_replayable(decision: Decision) -> bool:
    """Releases, refusals and waits for quota or for other jobs are no scheduler's choice."""
    return decision.scheduler == BUILT_IN_SCHEDULER


class Replay:
    def __init__(
        self, start: Checkpoint, policies: Mapping[str, Policy], policy: str | tuple[Strategy, ...] | None = None
    ) -> None:
        """`policy` takes the place of the cell's own."""
        self._policies, self._policy = policies, policy
        self._load(start.records, start.settings)
        self._cell.apply(start.last_assignments)

    def follow(self, batch: Batch, decisions: list[Decision]) -> Iterator[ReplayResult]:
        """One finding for each of the batch's decisions that is given."""
        unseen = {each.seq: each for each in decisions if is_replayable(each)}
        for change in batch.changes:
            if type(change) is SchedulerCall:
                first, last = change.decisions
                if made := [unseen.pop(seq) for seq in range(first, last + 1) if seq in unseen]:
                    yield from self._retry(change, made)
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

    def _retry(self, trial: SchedulerCall, made: list[Decision]) -> list[ReplayResult]:
        cell, job = self._cell, self._cell.jobs[trial.job]
        cell.now_s, cell.counters.assignment = trial.now_s, trial.assignment
        others = range(len(trial.tasks) - trial.waiting, 0)  # of which it matters only how many they are
        job.scheduling.waiting = dict.fromkeys([*trial.tasks, *others], trial.now_s)
        job.scheduling.on_fallback = set(trial.tasks) if trial.on_fallback else set()
        try:
            plan = self._plan(job, trial)
            if not (plan and plan.placements):
                cause = engine.explain(cell, job, trial.tasks[0]).cause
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

    def _plan(self, job: JobState, trial: SchedulerCall) -> Plan | None:
        if trial.purpose is CallPurpose.MOVE and trial.move:
            return rebalancing.plan_for(self._cell, job, trial.move)
        if trial.purpose is CallPurpose.SWAP and trial.replaces is not None:
            return swaps.plan_for(job, job.assignments[trial.replaces])
        if trial.purpose is CallPurpose.RETRY and trial.replaces is not None:
            return self._engine.plan_retry(self._cell, job, job.assignments[trial.replaces])
        if trial.purpose is CallPurpose.STAY:
            return self._engine.plan(self._cell, job, trial.tasks, rows_given_up(self._cell, job, trial.tasks))
        return self._engine.plan(self._cell, job, trial.tasks)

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
    """Sums over a machine's tasks depend a little on the order in which they were loaded."""
    return old is new if old is None or new is None else math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-9)
