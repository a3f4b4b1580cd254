"""Steers a job away from the machines where it fails, which would otherwise attract it by looking the emptiest.

A machine in the job's `avoided` list is used only when no other has room. A machine in its `excluded` list is not used
at all. An exclusion takes evidence that the job does well elsewhere, so a job that fails everywhere still runs to its
end.
"""

from itertools import chain

import numpy as np
from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.failures.history import QUICK_S, Failure, FailureHistories
from packhorse.control.placement.placing import Placer
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import FAILING_STREAK, Assignment, End, Phase, StopCause
from packhorse.model.job import BUILT_IN_SCHEDULER, JobKey
from packhorse.scheduler.ranking import avoidance_counts
from packhorse.scheduler.sampling import filter_rows
from packhorse.scheduler.static_filters import eligible

_LEAST_LIMIT, _GREATEST_LIMIT = 8, 512  # on each of the lists
_EXCLUDED_S = 600.0  # how long an exclusion lasts, unless a task that failed there has succeeded elsewhere
_CHECK_EXCLUSIONS_EVERY_S = 5.0
# After a search in vain, a job waits one pause for each this many of its tasks before it searches again.
_TASKS_SEARCHED_FREELY = 500
_SEARCH_PAUSE_S = 0.05
_SECOND_LOOK_S = 3.0  # within the time for which an agent holds a retry back


class Retries:
    """Keeps each job's lists of avoided and excluded machines, and decides where a failed batch task runs next."""

    def __init__(self, ctx: RuleContext, histories: FailureHistories, placer: Placer) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._histories = histories
        self._placer = placer
        self._checked_s = now_s = self._cell.now_s
        self._undecided: dict[int, tuple[JobKey, float]] = {}  # by assignment: its job, and when to decide its retry
        jobs = self._cell.jobs.values()
        self._excluded_since_s = {job.key: dict.fromkeys(job.job.excluded, now_s) for job in jobs if job.job.excluded}

    def note_success(self, job: JobState, machine: str) -> None:
        if machine in job.job.avoided:
            self._put(job, _without(job.job.avoided, machine), _without(job.job.excluded, machine))

    def note_failure(self, job: JobState, failure: Failure) -> None:
        """Avoid the machine if the failure calls for that, and move or retry the task."""
        machine, history = failure.assignment.machine, self._histories.of(job)
        current = self._cell.residents[machine].get(failure.assignment.id)  # None if no attempt will follow there
        if job.spec.kind.runs_to_completion and not job.spec.gang:
            if history.keeps_failing_on(machine):
                self._avoid(job, machine, excluding=self._may_exclude(job, machine))
            elif failure.end is End.LOST:
                self._avoid(job, machine)
            if current and job.awaits_retry(current):
                self._retry(job, current, is_quick=failure.is_quick)
        elif job.spec.gang or failure.end is End.LOST:
            self._avoid(job, machine)
        elif failure.streak % FAILING_STREAK == 0 and len(job.job.avoided) < self._limit(job):
            self._avoid(job, machine)
            if current and current.active and self._has_room_elsewhere(job):
                self._stop(current, StopCause.KEEPS_FAILING)

    def tick(self) -> None:
        """Decide the retries that were put off, and lift the exclusions that the evidence has ceased to support."""
        for assignment, (key, due_s) in list(self._undecided.items()):
            if due_s <= self._cell.now_s:
                del self._undecided[assignment]
                with self._ctx.guard.around("placing a retry", key):
                    self._decide_retry(key, assignment)
        if self._cell.now_s - self._checked_s < _CHECK_EXCLUSIONS_EVERY_S:
            return
        self._checked_s = self._cell.now_s
        self._histories.forget_ended()
        for key in list(self._excluded_since_s):
            with self._ctx.guard.around("reviewing the machines that it avoids", key):
                self._lift_exclusions(key)

    def _lift_exclusions(self, key: JobKey) -> None:
        job, since_s = self._cell.jobs.get(key), self._excluded_since_s[key]
        if job is None or not job.job.excluded:
            del self._excluded_since_s[key]
            return
        kept: tuple[str, ...] = ()
        if (job.live_count or job.scheduling.waiting) and self._does_well_elsewhere(job, job.job.excluded):
            kept = tuple(name for name in job.job.excluded if self._stays_excluded(job, name, since_s.get(name, 0)))
        if len(kept) < len(job.job.excluded):
            self._put(job, job.job.avoided, kept)

    def _stays_excluded(self, job: JobState, machine: str, since_s: float) -> bool:
        history = self._histories.of(job)
        if history.may_be_chance(machine) or (not history.keeps_failing_on(machine) and self._works_on(job, machine)):
            return False
        return self._cell.now_s - since_s < _EXCLUDED_S or self._is_proven(job, machine)

    def _retry(self, job: JobState, failed: Assignment, *, is_quick: bool) -> None:
        """Decide where a failed batch task runs next. Its agent holds the next attempt back until it is told.

        The task moves if another machine has room. Otherwise a task that has little chance on this machine should wait
        for another. Its chance depends on the job's other tasks, which may be about to fail too, so that decision is
        put off for a moment.
        """
        machine, is_last = failed.machine, failed.progress.failures == job.spec.retries
        if job.spec.scheduler == BUILT_IN_SCHEDULER and self._placer.retry_elsewhere(job, failed):
            return
        if self._cell.machines[machine].is_faulty:
            self._stop(failed, StopCause.RETRIED)
        elif machine in job.job.excluded or (is_quick and is_last and self._is_unproven(job, machine)):
            self._undecided[failed.id] = job.key, self._cell.now_s + _SECOND_LOOK_S
        else:
            self._ctx.dispatch.run(failed)

    def _decide_retry(self, key: JobKey, assignment: int) -> None:
        """Stop the task if its machine is excluded and the job does well elsewhere. Otherwise let it retry in place."""
        job = self._cell.jobs.get(key)
        if job and (failed := job.assignments.get(assignment)) and job.awaits_retry(failed):
            if failed.machine in job.job.excluded or self._is_unproven(job, failed.machine):
                self._avoid(job, failed.machine, excluding=self._may_exclude(job, failed.machine))
            if failed.machine in job.job.excluded and self._does_well_elsewhere(job, job.job.excluded):
                self._stop(failed, StopCause.RETRIED)
            else:
                self._ctx.dispatch.run(failed)

    def _is_unproven(self, job: JobState, machine: str) -> bool:
        """Whether the job has other tasks to compare with, and none has been seen to work on this machine."""
        history = self._histories.of(job)
        is_cleared = machine in history.succeeded_on or history.may_be_chance(machine)
        return job.spec.replicas > 1 and not (is_cleared or self._works_on(job, machine))

    def _works_on(self, job: JobState, machine: str) -> bool:
        """Return whether one of the job's attempts has been running on the machine for a while."""
        tasks = (each for each in self._cell.residents[machine].values() if each.job == job.key)
        running = (each for each in tasks if each.progress.phase is Phase.RUNNING and each.started_at)
        return any(self._cell.now_s - (each.started_at or 0) >= QUICK_S for each in running)

    def _may_exclude(self, job: JobState, machine: str) -> bool:
        """Return whether the job does well elsewhere, and would not exclude too many of its machines."""
        excluded = (*_without(job.job.excluded, machine), machine)
        most = min(max(int(eligible(self._cell, job).sum()) // 2, 1), self._limit(job))
        history = self._histories.of(job)
        if len(excluded) > most or self._cell.now_s < history.next_search_s:
            return False
        if not (found := self._does_well_elsewhere(job, excluded)):  # that took a pass over the job
            history.next_search_s = self._cell.now_s + job.live_count // _TASKS_SEARCHED_FREELY * _SEARCH_PAUSE_S
        return found

    def _does_well_elsewhere(self, job: JobState, excluded: tuple[str, ...]) -> bool:
        """Return whether the job has succeeded, or runs without failing, on some other eligible machine."""
        cell, history = self._cell, self._histories.of(job)
        running = (job.assignments[each] for each in job.places())
        unharmed = (each.machine for each in running if each.machine not in history.failed)
        usable = eligible(cell, job)
        return any(
            name not in excluded and usable[cell.machines[name].number]
            for name in chain(history.succeeded_on, unharmed)
        )

    def _is_proven(self, job: JobState, machine: str) -> bool:
        """Return whether the job only fails on the machine, and a task that failed there has succeeded elsewhere."""
        history = self._histories.of(job)
        if machine in history.succeeded_on or not history.keeps_failing_on(machine):
            return False
        return any(job.results.get(task) is End.SUCCEEDED for task in history.failed[machine])

    def _has_room_elsewhere(self, job: JobState) -> bool:
        return bool(np.any((filter_rows(self._cell, job).room > 0) & (avoidance_counts(self._cell, job) == 0)))

    def _limit(self, job: JobState) -> int:
        """Return the most machines that a list may have. A large job in a large cell meets more bad machines."""
        reached = min(job.spec.replicas, len(self._cell.machines))
        return min(max(reached // 2, _LEAST_LIMIT), _GREATEST_LIMIT)

    def _avoid(self, job: JobState, machine: str, *, excluding: bool = False) -> None:
        avoided, excluded = job.job.avoided, job.job.excluded
        if excluding and machine not in excluded:
            excluded = (*excluded, machine)
            self._excluded_since_s.setdefault(job.key, {})[machine] = self._cell.now_s
        if machine not in avoided:
            avoided = tuple(dict.fromkeys((*excluded, *avoided[1 - self._limit(job) :], machine)))
        self._put(job, avoided, excluded)

    def _stop(self, assignment: Assignment, cause: StopCause) -> None:
        self._ctx.assignments.stop(assignment, cause)
        self._ctx.wakeups.revisit(assignment.job)

    def _put(self, job: JobState, avoided: tuple[str, ...], excluded: tuple[str, ...]) -> None:
        if excluded != job.job.excluded:
            self._ctx.wakeups.revisit(job.key)
        if (avoided, excluded) != (job.job.avoided, job.job.excluded):
            self._ctx.log.record(structs.replace(job.job, avoided=avoided, excluded=excluded))


def _without(machines: tuple[str, ...], machine: str) -> tuple[str, ...]:
    return tuple(each for each in machines if each != machine)
