"""What all reconcilers have in common.

A reconciler compares one job with its assignments, and says which must stop and which tasks need a place. It changes
nothing in the cell, and all that it remembers could be worked out again from the cell. So an update resumes after a
failover, and a second update in the middle of one is no special case.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

from msgspec import Struct

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.taint import Effect

Stops = list[tuple[Assignment, StopCause]]


class ReconcileResult(Struct):
    """What must be done to bring a job's assignments in line with its spec."""

    stop: Stops = []
    # The tasks that this result is about, or None for all. Any other task goes on waiting, or not waiting, as it was.
    reconsidered: Collection[int] | None = None
    place: list[int] = []  # those of them that need a place
    # Each of the next five lists is a subset of `place`.
    surge: list[int] = []  # these replace a task that still runs, so they are placed last
    keep_place: list[int] = []  # these gave up their room for their own job's sake, and are placed first
    on_fallback: list[int] = []  # these get the last good version
    after_exit: list[int] = []  # these must not start until their old attempt has ended
    provisional: list[int] = []  # these must be reconsidered each time, even if nothing about them has changed
    swap: list[Assignment] = []  # to be updated in the very room that they hold, if the verifier agrees
    # The remaining fields say when the job must be reconciled again.
    unfinished: bool = False  # at once, since some tasks are yet to be examined
    in_transition: bool = False  # at each report, since a task is being replaced
    stuck: bool = False  # when room comes free, since a replacement lacks only that
    counts_on_room: bool = False  # when another job is placed, which may take the room that its surge needs
    revisit_at_s: float | None = None  # at this time


class Reconciler(ABC):
    """One turn at one job. A subclass says how its kind of job replaces tasks.

    If a result has stops, the caller records them and asks the same reconciler again, until a result has none.
    """

    unwanted_cause = StopCause.SCALED_DOWN  # for a task that a running job no longer has

    def __init__(self, cell: Cell, job: JobState) -> None:
        self._cell, self._job = cell, job

    @property
    def end(self) -> int:
        """A number above the index of every task that the job should have."""
        return self._job.end

    @property
    def terms(self) -> tuple[object, ...]:
        """What the examination of a task depends on, apart from the task itself."""
        spec = self._job.spec
        return self._job.job.stopped, spec.tolerations, spec.lost_after_s, spec.at_most_once

    def wants(self, task: int) -> bool:
        """Return whether the job should have this task."""
        return not self._job.job.stopped and self._job.has_index(task)

    def wanted_tasks(self) -> list[int]:
        """Return the indexes of the tasks that the job should have."""
        return [] if self._job.job.stopped else self._tasks()

    def reconcile(self) -> ReconcileResult:
        job = self._job
        if job.assignments or job.scheduling.waiting:
            return self._reconcile()
        return ReconcileResult(place=self.wanted_tasks())

    def _tasks(self) -> list[int]:
        return list(self._job.indexes())

    @abstractmethod
    def _reconcile(self) -> ReconcileResult:
        """Reconcile a job that is not new."""

    def _unconditional_stops(self, live: Iterable[Assignment]) -> Stops:
        """Return which of these assignments must stop whether or not anything can replace them."""
        cell, job = self._cell, self._job
        stops = []
        for assignment in live:
            if assignment.stop:
                if cell.written_off(assignment):  # its machine was lost while it was stopping
                    stops.append((assignment, assignment.stop))
            elif not self.wants(assignment.task):
                stops.append((assignment, StopCause.JOB_STOPPED if job.job.stopped else self.unwanted_cause))
            elif (taints := cell.machines[assignment.machine].all_taints) and any(
                taint.effect is Effect.EVICT and not taint.tolerated_by(job.spec.tolerations) for taint in taints
            ):
                stops.append((assignment, StopCause.TAINTED))
        return stops
