"""What all reconcilers have in common.

A reconciler compares one job with its assignments, and says which must stop and which tasks need a place. It changes
nothing and keeps no memory. So an update resumes after a failover, and a second update in the middle of one is no
special case.
"""

from abc import ABC, abstractmethod

from msgspec import Struct

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.taint import Effect

Stops = list[tuple[Assignment, StopCause]]


class ReconcileResult(Struct):
    """What must be done to bring a job's assignments in line with its spec."""

    stop: Stops = []
    place: list[int] = []  # the tasks that need a place
    # Each of the next three lists is a subset of `place`.
    on_fallback: list[int] = []  # these get the last good version
    keep_place: list[int] = []  # these gave up their room for their own job's sake, and are placed first
    after_exit: list[int] = []  # these must not start until their old attempt has ended
    swap: list[Assignment] = []  # to be updated in the very room that they hold, if the verifier agrees
    # The remaining fields say when the job must be reconciled again.
    in_transition: bool = False  # at each report, since a task is being replaced
    stuck: bool = False  # when room comes free, since a replacement lacks only that
    counts_on_room: bool = False  # when another job is placed, which may take the room that its surge needs
    revisit_at_s: float | None = None  # at this time


class Reconciler(ABC):
    """One pass over one job. A subclass says how its kind of job replaces tasks."""

    unwanted_cause = StopCause.SCALED_DOWN  # for a task that a running job no longer has

    def __init__(self, cell: Cell, job: JobState) -> None:
        self._cell, self._job = cell, job

    def wanted_tasks(self) -> list[int]:
        """Return the indexes of the tasks that the job should have."""
        return [] if self._job.job.stopped else self._tasks()

    def reconcile(self) -> ReconcileResult:
        wanted = self.wanted_tasks()
        if not self._job.assignments:
            return ReconcileResult(place=wanted)
        # Unconditional stops come first. The caller records them and asks again, and then the rest is worked out.
        if stops := self._unconditional_stops(set(wanted)):
            return ReconcileResult(stop=stops)
        return self._replace_tasks(wanted)

    def _tasks(self) -> list[int]:
        return self._job.indexes()

    @abstractmethod
    def _replace_tasks(self, wanted: list[int]) -> ReconcileResult:
        """Deal with the wanted tasks that are missing, outdated or on the wrong machine."""

    def _unconditional_stops(self, wanted: set[int]) -> Stops:
        """Return what must stop whether or not anything can replace it."""
        cell, job = self._cell, self._job
        stops = []
        for assignment in job.live():
            if assignment.stop:
                if cell.written_off(assignment):  # its machine was lost while it was stopping
                    stops.append((assignment, assignment.stop))
            elif assignment.task not in wanted:
                stops.append((assignment, StopCause.JOB_STOPPED if job.job.stopped else self.unwanted_cause))
            elif (taints := cell.machines[assignment.machine].all_taints) and any(
                taint.effect is Effect.EVICT and not taint.tolerated_by(job.spec.tolerations) for taint in taints
            ):
                stops.append((assignment, StopCause.TAINTED))
        return stops
