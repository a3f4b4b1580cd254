"""Replaces a job's tasks that are outdated or on the wrong machine, within the job's disruption allowance.

Updates, drains and moves share one allowance. `max_surge` replacements may run beside their old tasks, and an old task
stops once its replacement serves. `max_unavailable` tasks may be down at once. If the job does not set that, a task
that serves is stopped early only when the job has no surge or the surge finds no room, and then only a few.

A task that serves is never stopped early unless its replacement will then fit. The default surge grows with the job,
but most of it takes only free room. `trial.py` extends these rules for the time in which a version is on trial.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask
from packhorse.cell.job_state import JobState
from packhorse.cell.tally import Tally
from packhorse.control.reconcilers.base import ReconcileResult, Stops
from packhorse.control.reconcilers.finding import SETTLED, Finding
from packhorse.control.reconcilers.prefetch import awaits_assets
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.decision import DECLINED
from packhorse.model.rules import Mode
from packhorse.scheduler.allowance import PreemptionAllowance
from packhorse.scheduler.sampling import filter_rows, filter_sample
from packhorse.scheduler.static_filters import eligible

_SWAPS_TRIED = 8
_UNAVAILABLE = Finding(unavailable=True)
_OUTDATED = Finding(outdated=StopCause.UPDATED, in_transition=True)

Findings = Tally[Finding]
MustLeave = Callable[[Assignment], StopCause | None]


class AllowedDisruptions(NamedTuple):
    """How many more of a job's tasks may be moved now, and in which way."""

    tasks: int
    overlap: bool  # the new attempt starts before the old one stops


def size_of(cell: Cell, job: JobState) -> int:
    """Return the number of tasks that a percentage in the job's `update` refers to."""
    return int(np.count_nonzero(eligible(cell, job))) if job.spec.kind.one_per_machine else job.spec.replicas


class Replacer:
    """The rules for a job whose tasks should all run its newest version.

    `examine` looks at one task alone. `roll` then spends the allowance, going by the findings of all tasks.
    """

    def __init__(self, cell: Cell, job: JobState, max_surge: int, must_leave: MustLeave) -> None:
        self._cell = cell
        self._job = job
        self._max_surge = max_surge
        self._must_leave = must_leave
        self._is_batch = job.spec.kind.runs_to_completion
        self._result = ReconcileResult()

    @property
    def terms(self) -> tuple[object, ...]:
        """What `examine` depends on, apart from the task."""
        return self._max_surge > 0, self._job.approved, self._job.spec.parallelism is None

    def examine(self, task: int, live: list[Assignment], stops: Stops) -> Finding:
        """Return the finding of a task that the job wants. Add the assignments that it no longer needs to `stops`."""
        if len(self._job.by_task.get(task, ())) == len(live) == 1 and not ((only := live[0]).stop or only.withheld):
            # Nearly every task of a large job is like this, so it gets a short cut.
            if not (cause := self._replace_cause(only)):
                return SETTLED if self._is_batch or self._serves(only) else _UNAVAILABLE
            if cause is StopCause.UPDATED and not self._is_batch and self._serves(only):
                return _OUTDATED
        return self._examine(task, live, stops)

    def roll(self, findings: Findings, examined: set[int], may_stop: int) -> ReconcileResult:
        """Say which of the examined tasks need a place, and spend the allowance on up to `may_stop` stops.

        What is left of the allowance is known only once every task has been examined.
        """
        result, provisional = self._result, self._job.scheduling.provisional
        self._findings, self._may_stop = findings, may_stop
        result.unfinished = not findings.is_up_to_date or may_stop <= 0
        if result.unfinished:
            tasks = examined - {task for task in examined & provisional if findings[task].in_transition}
            tasks |= {task for task in examined if findings[task].exiting}
        else:
            tasks = examined.union(provisional)
        result.reconsidered = tasks
        result.place = [task for task in sorted(tasks) if findings[task].missing]
        result.in_transition = any(each.in_transition for each, _ in findings.counts())
        self._spend([task for task in sorted(tasks) if findings[task].exiting])
        return result

    def allowed_disruptions(self, findings: Findings) -> AllowedDisruptions:
        """Return what is left of the allowance for rebalancing, which is nothing while a task awaits replacement."""
        if any(each.outdated or each.exiting for each, _ in findings.counts()):
            return AllowedDisruptions(0, overlap=False)
        if self._max_surge:
            return AllowedDisruptions(self._max_surge - findings.total(attrgetter("surging")), overlap=True)
        down = findings.total(attrgetter("withheld" if self._is_batch else "unavailable"))
        return AllowedDisruptions(self._may_be_down - down, overlap=False)

    @property
    def _max_unavailable(self) -> int | None:
        """A system job has no surge, so by default this grows with the job instead."""
        spec, size = self._job.spec, size_of(self._cell, self._job)
        most = spec.update.unavailable(size)
        return spec.update.default_unavailable(size) if most is None and spec.kind.one_per_machine else most

    @property
    def _may_be_down(self) -> int:
        """How many tasks may be down when the surge cannot do the work."""
        allowed, spec = self._max_unavailable, self._job.spec
        if not self._max_surge:  # the update could never begin unless one task may be down
            return allowed or 1
        return spec.update.default_unavailable(spec.replicas) if allowed is None else allowed

    def _total(self, field: str) -> int:
        return self._findings.total(attrgetter(field))

    def _examine(self, task: int, live: list[Assignment], stops: Stops, *, is_served: bool = False) -> Finding:
        """Keep the task's newest assignment that needs no replacing, and an older one for as long as only that serves.

        The others are stopped, and a task that is left with none needs a place. `is_served` says that an assignment
        outside `live` serves for the task.
        """
        job = self._job
        active = [(each, self._replace_cause(each)) for each in reversed(live) if each.active]
        if len(active) > 1:  # drop what an earlier, unfinished update has left behind
            active = [(each, StopCause.UPDATED if self._is_abandoned(each) else cause) for each, cause in active]
        fresh = next((each for each, cause in active if not cause), None)
        lacks_fresh = not (self._is_batch or (fresh and self._serves(fresh)))
        serving = next((each for each, _ in active if self._serves(each)), None) if lacks_fresh else None
        outdated = None
        for assignment, cause in active:
            if assignment is serving and not fresh:
                outdated = cause or StopCause.UPDATED
            # An assignment on a lost machine is kept until it is replaced. If the machine returns first, it is adopted.
            elif (
                assignment is not fresh and assignment is not serving and (fresh or cause is not StopCause.MACHINE_LOST)
            ):
                stops.append((assignment, cause or StopCause.UPDATED))
        present = [each for each in live if not self._cell.given_up(each)]
        is_unplaced = not (fresh or serving or task in job.results)
        exiting = is_unplaced and any(each.is_giving_way(self._cell.now_s) for each in present)
        return Finding(
            missing=is_unplaced and not exiting and bool(self._max_surge or not present),
            exiting=exiting,
            outdated=outdated,
            old=job.by_task[task].index(serving.id) if outdated and serving else 0,
            unavailable=lacks_fresh and serving is None and not is_served,
            withheld=any(each.withheld for each in live),
            surging=max(sum(not each.withheld for each in present) - 1, 0),
            in_transition=not self._is_batch and (serving is not None or len(live) > 1),
        )

    def _spend(self, exiting: list[int]) -> None:
        surge_left = 0 if self._result.unfinished else self._max_surge - self._total("surging")
        surge_left -= self._place_exiting(exiting, surge_left)
        if not self._result.unfinished:
            self._replace(self._job, attrgetter("outdated"), surge_left)

    def _place_exiting(self, exiting: list[int], surge_left: int) -> int:
        """Place at once the tasks whose old attempts are still exiting.

        Return how many of them use the surge, and so may start before their old attempts have ended.
        """
        job, result = self._job, self._result
        not_failed = (task for task in exiting if not any(map(_left_after_a_failure, job.of_task(task))))
        early = set(islice(not_failed, max(surge_left, 0)))
        result.place += exiting
        result.keep_place += exiting
        result.after_exit += [task for task in exiting if task not in early]
        result.provisional += exiting if self._max_surge else []
        return len(early)

    def _to_replace(self, test: Callable[[Finding], object], skip: int = 0) -> Iterator[tuple[Assignment, StopCause]]:
        """Yield the old assignments of the tasks whose findings pass the test, each with the cause of its stop."""
        for task in islice(self._findings.tasks(test), skip, None):
            finding = self._findings[task]
            yield self._job.of_task(task)[finding.old], finding.outdated or StopCause.UPDATED

    def _surge(self, job: JobState, test: Callable[[Finding], object], surge_left: int) -> tuple[int, bool]:
        """Start replacements beside the tasks that pass the test.

        Return their number, and whether the surge is stuck: none of it has found room.
        """
        if not (tasks := list(islice(self._findings.tasks(test), max(surge_left, 0)))):
            return 0, False
        result, running = self._result, self._total("surging") + self._total("updating_surge") + len(self._result.surge)
        may_preempt = max(job.spec.update.surge(job.spec.replicas, fast=False) - running, 0)
        if job.spec.update.max_surge is None and len(tasks) > may_preempt:  # the others take only free room
            room = filter_sample(self._cell, job, (), len(tasks), packs=False).room.sum()
            del tasks[max(int(room) - len(result.place), may_preempt) :]
        result.place += tasks
        result.surge += tasks
        result.provisional += tasks
        return len(tasks), any(map(self._found_no_room, tasks)) and not running

    def _replace(self, job: JobState, test: Callable[[Finding], object], surge_left: int) -> int:
        """Replace the tasks that pass the test: beside them while the surge lasts, and then by stopping them first.

        `job` is a view of the job in the version that the replacements get. Return the surge that this has used.
        """
        if not any(test(each) for each, _ in self._findings.counts()):
            return 0
        cell, result, allowed = self._cell, self._result, self._max_unavailable
        surge, stuck = self._surge(job, test, surge_left)
        if job.job.awaiting or (allowed is None and self._max_surge and not stuck):
            return surge
        if (may_stop := min(self._may_be_down - self._total("unavailable"), self._may_stop)) <= 0:
            return surge
        # A task is stopped only if its replacement will then fit. Otherwise the job would just lose a task.
        evictable = PreemptionAllowance(cell, job.spec).sure_victims()
        free_to_move = not job.spec.kind.one_per_machine and not job.spec.volumes
        if free_to_move and filter_rows(cell, job, gone=evictable).room.any():
            result.stop += islice(self._to_replace(test, surge), may_stop) if allowed is not None or not surge else []
            result.counts_on_room |= stuck
            return surge

        def fetched() -> Iterator[tuple[Assignment, StopCause]]:
            return (each for each in self._to_replace(test) if not awaits_assets(cell, job, each[0]))

        stops = list(islice((each for each in fetched() if self._makes_room(job, each[0], evictable)), may_stop))
        result.stop += stops
        if job is self._job and not stops:
            result.swap += islice((each for each, _ in fetched() if job.may_swap(each)), _SWAPS_TRIED)
        result.stuck = True
        return surge

    def _found_no_room(self, task: int) -> bool:
        """Return whether a scheduler has tried to place the task and failed."""
        return self._job.scheduling.causes.get(task, DECLINED) != DECLINED

    def _makes_room(self, job: JobState, old: Assignment, evictable: Mask) -> bool:
        """Return whether the replacement would fit once the old assignment and the evictable tasks had gone."""
        cell, row = self._cell, self._cell.row(old)
        gone = evictable | cell.occupants.these([old.id])
        if (at_home := job.at_home(old.task)).home:
            return bool(filter_rows(cell, at_home, np.array([cell.machines[at_home.home].number]), gone).room[0])
        if job.spec.volumes and not job.spec.kind.one_per_machine:  # the task has no volume yet, so any machine will do
            return bool(filter_rows(cell, job, gone=gone).room.any())
        if job.spec.together.mode is Mode.REQUIRE:  # the whole domain must have room, not just this machine
            return bool(filter_rows(cell, job, gone=gone).room[row])
        return bool(filter_rows(cell, job, np.array([row]), gone).room[0])

    def _replace_cause(self, assignment: Assignment) -> StopCause | None:
        """Return why the assignment should be replaced, or None if it may stay."""
        return self._must_leave(assignment) if assignment.version in self._job.current else StopCause.UPDATED

    def _is_abandoned(self, assignment: Assignment) -> bool:
        """Return whether the assignment does not serve, and runs neither the newest version nor the last good one."""
        job = self._job
        return not (assignment.version in job.current or assignment.version in job.approved or self._serves(assignment))

    def _serves(self, assignment: Assignment) -> bool:
        return assignment.progress.healthy and not self._cell.out_of_reach(assignment)


def _left_after_a_failure(assignment: Assignment) -> bool:
    return assignment.stop is not None and assignment.stop.follows_a_failure
