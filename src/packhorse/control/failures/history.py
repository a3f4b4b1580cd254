"""Remembers where each job's tasks have lately failed and succeeded, as evidence about machines.

The evidence is not stored, and a new leader gathers its own. The conclusions, such as a quarantine, are stored.
"""

from typing import NamedTuple

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import FAILING_STREAK, Assignment, End, Phase, Progress
from packhorse.model.job import JobKey

QUICK_S = 10.0  # an attempt that fails sooner than this has hardly begun its work
_UNLIKELY = 0.001  # a run of failures that is less probable than this is not put down to chance


class Failure(NamedTuple):
    """A failed attempt that may be the fault of its machine."""

    assignment: Assignment  # as it was before the attempt failed
    end: End  # LOST if the machine could not set the attempt up
    streak: int
    is_quick: bool  # it failed within QUICK_S, and not for using too much of a resource
    lasted_s: float


def failure_of(cell: Cell, job: JobState, before: Assignment, progress: Progress) -> Failure | None:
    """Return the failure, if the attempt has failed and another machine could have run the task."""
    last = progress.last_exit
    if last is None or before.stop or before.version not in job.current or job.spec.kind.one_per_machine:
        return None
    not_set_up = last.end is End.LOST and progress.phase is Phase.ENDED and before.progress.phase is Phase.STARTING
    has_failed = last.end in (End.FAILED, End.OOM) or progress.failures > before.progress.failures
    if job.spec.volumes or not (has_failed or not_set_up):
        return None
    if job.spec.gang and any(each.failed and each.id != before.id for each in job.members()):
        return None  # tasks tend to crash when a peer goes, so it is not known which was first
    has_run = before.progress.phase is not Phase.STARTING and before.started_at is not None
    lasted_s = cell.now_s - (before.started_at or 0) if has_run else 0
    is_quick = lasted_s < QUICK_S and last.end is not End.OOM and not last.excesses
    return Failure(before, last.end, progress.streak, is_quick, lasted_s)


class FailureHistory:
    """The failures and successes of one run of one job, by machine, from its first failure on."""

    def __init__(self, job: JobState) -> None:
        self._spec = job.spec
        self._run = (job.job.created_revision, job.job.run_since)
        self.failed: dict[str, list[int]] = {}  # by machine: the tasks of the last failures since a success there
        self.succeeded_on = {each.machine for each in job.members() if each.result is End.SUCCEEDED}
        # A failure counts as chance if a success followed it on the same machine.
        self._successes = self._chance_failures = 0
        self.next_search_s = 0.0  # the earliest time to search again for a machine where the job does well

    def is_of(self, job: JobState) -> bool:
        same_spec = self._spec is job.spec or self._spec.runs_like(job.spec)
        return same_spec and self._run == (job.job.created_revision, job.job.run_since)

    def note_failure(self, assignment: Assignment) -> None:
        earlier = self.failed.get(assignment.machine, [])
        self.failed[assignment.machine] = [*earlier[-4 * FAILING_STREAK :], assignment.task]

    def note_success(self, machine: str) -> None:
        self.succeeded_on.add(machine)
        self._successes += 1
        self._chance_failures += len(self.failed.pop(machine, ()))

    def may_be_chance(self, machine: str) -> bool:
        """Whether the job fails so often on machines that work that its failures on this one are no surprise."""
        rate = self._chance_failures / max(self._chance_failures + self._successes, 1)
        return rate > 0 and rate ** len(self.failed.get(machine, ())) > _UNLIKELY

    def keeps_failing_on(self, machine: str) -> bool:
        """Return whether the job fails there too often for chance. It takes twice as many failures after a success."""
        enough = FAILING_STREAK * (1 + (machine in self.succeeded_on))
        return len(self.failed.get(machine, ())) >= enough and not self.may_be_chance(machine)


class FailureHistories:
    """The history of each job that has had a failure. A history lapses when its job runs something else."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._by_job: dict[JobKey, FailureHistory] = {}

    def get(self, job: JobState) -> FailureHistory | None:
        history = self._by_job.get(job.key)
        return history if history and history.is_of(job) else None

    def of(self, job: JobState) -> FailureHistory:
        """Return the job's history, and begin one if it has none."""
        history = self._by_job[job.key] = self.get(job) or FailureHistory(job)
        return history

    def forget_ended(self) -> None:
        jobs = self._cell.jobs
        going = (key for key in self._by_job if key in jobs and (jobs[key].live_count or jobs[key].scheduling.waiting))
        self._by_job = {key: self._by_job[key] for key in going}
