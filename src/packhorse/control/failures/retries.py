"""Steers a job away from machines where it fails. Such a machine always looks the emptiest.

A machine in the job's `avoided` is used only when no other has room. One in `excluded` is not used at all, which takes
evidence that the job does well elsewhere, so a job that fails everywhere still runs to its end.
"""

from itertools import chain

import numpy as np
from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.failures.history import QUICK_S, Failure, FailureHistories
from packhorse.control.placement.placing import Placer
from packhorse.control.transaction.transaction import Transaction
from packhorse.model.attempt import FAILING_STREAK, Assignment, End, Phase, StopCause
from packhorse.model.job import BUILT_IN_SCHEDULER, JobKey
from packhorse.scheduler.ranking import shunned
from packhorse.scheduler.sampling import filter_rows
from packhorse.scheduler.static_filters import eligible

_MOST_TROUBLED = 8
_BARRED_S = 600.0  # unless a task that failed there has succeeded elsewhere
_REVIEW_EVERY_S = 5.0
_TASKS_SEARCHED_FREELY, _SEARCH_PAUSE_S = 500, 0.05
_SECOND_LOOK_S = 3.0  # within the time for which an agent holds a retry back


class Retries:
    def __init__(self, txn: Transaction, histories: FailureHistories, placer: Placer) -> None:
        self._txn, self._cell, self._histories, self._placer = txn, txn.cell, histories, placer
        self._reviewed_s = now_s = self._cell.now_s
        self._undecided: dict[int, tuple[JobKey, float]] = {}  # by assignment: retries that get a second look then
        jobs = self._cell.jobs.values()
        self._barred_s = {job.key: dict.fromkeys(job.job.excluded, now_s) for job in jobs if job.job.excluded}

    def note_success(self, job: JobState, machine: str) -> None:
        if machine in job.job.avoided:
            self._put(job, _without(job.job.avoided, machine), _without(job.job.excluded, machine))

    def note_failure(self, job: JobState, failure: Failure) -> None:
        machine, history = failure.assignment.machine, self._histories.of(job)
        now = self._cell.residents[machine].get(failure.assignment.id)  # unless no attempt is to follow there
        if job.spec.kind.runs_to_completion and not job.spec.gang:
            if history.keeps_failing_on(machine):
                self._avoid(job, machine, barring=self._may_bar(job, machine))
            elif failure.end is End.LOST:
                self._avoid(job, machine)
            if now and job.awaits_retry(now):
                self._retry(job, now, is_quick=failure.is_quick)
        elif job.spec.gang or failure.end is End.LOST:
            self._avoid(job, machine)
        elif failure.streak % FAILING_STREAK == 0 and len(job.job.avoided) < _MOST_TROUBLED:
            self._avoid(job, machine)
            if now and now.active and self._has_room_elsewhere(job):
                self._stop(now, StopCause.KEEPS_FAILING)

    def tick(self) -> None:
        """Take the second looks that are due, and lift the bars that the evidence no longer supports."""
        for assignment, (key, due_s) in list(self._undecided.items()):
            if due_s <= self._cell.now_s:
                del self._undecided[assignment]
                with self._txn.guard.around("placing a retry", key):
                    self._look_again(key, assignment)
        if self._cell.now_s - self._reviewed_s < _REVIEW_EVERY_S:
            return
        self._reviewed_s = self._cell.now_s
        self._histories.forget_ended()
        for key in list(self._barred_s):
            with self._txn.guard.around("reviewing the machines that it avoids", key):
                self._review(key)

    def _review(self, key: JobKey) -> None:
        job, since_s = self._cell.jobs.get(key), self._barred_s[key]
        if job is None or not job.job.excluded:
            del self._barred_s[key]
            return
        kept: tuple[str, ...] = ()
        if (job.live_count or job.scheduling.waiting) and self._does_well_elsewhere(job, job.job.excluded):
            kept = tuple(name for name in job.job.excluded if self._stays_barred(job, name, since_s.get(name, 0)))
        if len(kept) < len(job.job.excluded):
            self._put(job, job.job.avoided, kept)

    def _stays_barred(self, job: JobState, machine: str, since_s: float) -> bool:
        history = self._histories.of(job)
        if history.may_be_chance(machine) or (not history.keeps_failing_on(machine) and self._works_on(job, machine)):
            return False
        return self._cell.now_s - since_s < _BARRED_S or self._is_proven(job, machine)

    def _retry(self, job: JobState, failed: Assignment, *, is_quick: bool) -> None:
        """The agent holds the next attempt back until it hears where that is to be.

        If no other machine has room, a task that has little chance here should wait for one. Whether it has depends
        on the job's other tasks, which may be just about to fail, so that is decided a moment later.
        """
        machine, is_last = failed.machine, failed.progress.failures == job.spec.retries
        if job.spec.scheduler == BUILT_IN_SCHEDULER and self._placer.retry_elsewhere(job, failed):
            return
        if self._cell.machines[machine].is_faulty:
            self._stop(failed, StopCause.RETRIED)
        elif machine in job.job.excluded or (is_quick and is_last and self._is_unproven(job, machine)):
            self._undecided[failed.id] = job.key, self._cell.now_s + _SECOND_LOOK_S
        else:
            self._txn.dispatch.run(failed)

    def _look_again(self, key: JobKey, assignment: int) -> None:
        job = self._cell.jobs.get(key)
        if job and (failed := job.assignments.get(assignment)) and job.awaits_retry(failed):
            if failed.machine in job.job.excluded or self._is_unproven(job, failed.machine):
                self._avoid(job, failed.machine, barring=self._may_bar(job, failed.machine))
            if failed.machine in job.job.excluded and self._does_well_elsewhere(job, job.job.excluded):
                self._stop(failed, StopCause.RETRIED)
            else:
                self._txn.dispatch.run(failed)

    def _is_unproven(self, job: JobState, machine: str) -> bool:
        """Whether the job has other tasks to compare with, and none has been seen to work on this machine."""
        history = self._histories.of(job)
        is_cleared = machine in history.succeeded_on or history.may_be_chance(machine)
        return job.spec.replicas > 1 and not (is_cleared or self._works_on(job, machine))

    def _works_on(self, job: JobState, machine: str) -> bool:
        """Whether one of its attempts there has been running for a while."""
        tasks = (each for each in self._cell.residents[machine].values() if each.job == job.key)
        running = (each for each in tasks if each.progress.phase is Phase.RUNNING and each.started_at)
        return any(self._cell.now_s - (each.started_at or 0) >= QUICK_S for each in running)

    def _may_bar(self, job: JobState, machine: str) -> bool:
        barred = (*_without(job.job.excluded, machine), machine)
        most = min(max(int(eligible(self._cell, job).sum()) // 2, 1), _MOST_TROUBLED)
        history = self._histories.of(job)
        if len(barred) > most or self._cell.now_s < history.next_search_s:
            return False
        if not (found := self._does_well_elsewhere(job, barred)):  # that took a pass over the job
            history.next_search_s = self._cell.now_s + job.live_count // _TASKS_SEARCHED_FREELY * _SEARCH_PAUSE_S
        return found

    def _does_well_elsewhere(self, job: JobState, barred: tuple[str, ...]) -> bool:
        """Whether some other machine that it may use has had a success, or has a task that has not failed there."""
        cell, history = self._cell, self._histories.of(job)
        running = (job.assignments[each] for each in job.places())
        unharmed = (each.machine for each in running if each.machine not in history.failed)
        usable = eligible(cell, job)
        return any(
            name not in barred and usable[cell.machines[name].number] for name in chain(history.succeeded_on, unharmed)
        )

    def _is_proven(self, job: JobState, machine: str) -> bool:
        history = self._histories.of(job)
        if machine in history.succeeded_on or not history.keeps_failing_on(machine):
            return False
        return any(job.results.get(task) is End.SUCCEEDED for task in history.failed[machine])

    def _has_room_elsewhere(self, job: JobState) -> bool:
        return bool(np.any((filter_rows(self._cell, job).room > 0) & (shunned(self._cell, job) == 0)))

    def _avoid(self, job: JobState, machine: str, *, barring: bool = False) -> None:
        troubled, barred = job.job.avoided, job.job.excluded
        if barring and machine not in barred:
            barred = (*barred, machine)
            self._barred_s.setdefault(job.key, {})[machine] = self._cell.now_s
        if machine not in troubled:
            troubled = tuple(dict.fromkeys((*barred, *troubled[1 - _MOST_TROUBLED :], machine)))
        self._put(job, troubled, barred)

    def _stop(self, assignment: Assignment, cause: StopCause) -> None:
        self._txn.assignments.stop(assignment, cause)
        self._txn.wakeups.revisit(assignment.job)

    def _put(self, job: JobState, troubled: tuple[str, ...], barred: tuple[str, ...]) -> None:
        if barred != job.job.excluded:
            self._txn.wakeups.revisit(job.key)
        if (troubled, barred) != (job.job.avoided, job.job.excluded):
            self._txn.log.record(structs.replace(job.job, avoided=troubled, excluded=barred))


def _without(machines: tuple[str, ...], machine: str) -> tuple[str, ...]:
    return tuple(each for each in machines if each != machine)
