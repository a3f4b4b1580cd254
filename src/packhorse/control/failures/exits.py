"""Passes the end of each attempt to the rules that judge machines by it."""

from packhorse.cell.job_state import JobState
from packhorse.control.failures.history import FailureHistories, failure_of
from packhorse.control.failures.quarantine import Quarantines
from packhorse.control.failures.retries import Retries
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import Assignment, End, Progress


class Exits:
    """Classifies each ended attempt as a success, a failure or neither, and tells the retries and the quarantines."""

    def __init__(
        self, ctx: RuleContext, histories: FailureHistories, retries: Retries, quarantines: Quarantines
    ) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._histories = histories
        self._retries = retries
        self._quarantines = quarantines

    def take(self) -> None:
        ctx = self._ctx
        for before, progress in ctx.wakeups.take_exits():
            if job := self._cell.jobs.get(before.job):
                with ctx.guard.around("handling an exit", job.key):
                    self._handle(job, before, progress)

    def _handle(self, job: JobState, before: Assignment, progress: Progress) -> None:
        if job.spec.kind.runs_to_completion and progress.last_exit and progress.last_exit.end is End.SUCCEEDED:
            if history := self._histories.get(job):
                history.note_success(before.machine)
            self._retries.note_success(job, before.machine)
            self._quarantines.note_success(before.machine)
        elif failure := failure_of(self._cell, job, before, progress):
            self._histories.of(job).note_failure(before)
            self._quarantines.note_failure(failure)
            self._retries.note_failure(job, failure)
        elif job.spec.kind.runs_to_completion and (now := job.assignments.get(before.id)) and job.awaits_retry(now):
            self._ctx.dispatch.run(now)  # the retry stays on this machine, so tell its agent not to wait
