"""Limits the damage of an exception in a rule to the one job, or the one part of a step, that it was working on.

Every change is applied to the cell and queued for the store in one operation. So after an exception between two
changes, memory and the database still agree, and the leader can go on. Only an exception within a change leaves them in
doubt.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from packhorse.cell.cell import Cell
from packhorse.model.job import JobKey

_RETRY_S = 5.0


class CellDamagedError(Exception):
    """A change was applied in part. The cell must be thrown away, and loaded again."""


class ContainedFailure(NamedTuple):
    """An exception that the guard has caught, with what the controller was doing and for which job."""

    doing: str
    job: JobKey | None
    error: Exception


class Guard:
    """Catches exceptions in rules. A job on which a rule has failed is left alone for a few seconds, then retried."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        # Without a listener, exceptions go to the caller. So the simulator and what-ifs hide nothing.
        self.listener: Callable[[ContainedFailure], None] | None = None
        self.stalled = False  # a part has failed, so the step is not repeated until something else happens
        self._backing_off: dict[JobKey, float] = {}  # by job, the time of its next try

    def around(self, doing: str, job: JobKey | None = None) -> "_Guarded":
        """Return a context that contains an exception. `doing` goes into the log and into the job's status."""
        return _Guarded(self, doing, job)

    def in_turn(self, *parts: tuple[str, Callable[[], object]]) -> None:
        """Call each part, which comes with words for what it does. If one fails, the next still has its turn.

        Unlike `around`, a failure here also sets `stalled`. The part's work is still due, so the controller would
        otherwise stay busy and repeat the failure without pause.
        """
        for doing, part in parts:
            try:
                part()
            except Exception as error:
                if not self.contain(ContainedFailure(doing, None, error)):
                    raise
                self.stalled = True

    def unstall(self) -> None:
        """Something new has happened, so a part that failed deserves another try."""
        self.stalled = False

    def contain(self, failure: ContainedFailure) -> bool:
        """Report the failure and return True, or return False if the exception must go on to the caller."""
        doing, job, error = failure
        if self.listener is None or isinstance(error, CellDamagedError):
            return False
        if job in self._cell.jobs and job is not None:
            self._cell.jobs[job].scheduling.error = f"{doing}: {type(error).__name__}: {error}"[:500]
            self._backing_off[job] = self._cell.now_s + _RETRY_S
        self.listener(failure)
        return True

    def is_backing_off(self, job: JobKey) -> bool:
        return job in self._backing_off

    def take_due_retries(self) -> list[JobKey]:
        """Return the jobs that are due for another try, and end their back-off."""
        due = [job for job, until_s in self._backing_off.items() if until_s <= self._cell.now_s]
        for job in due:
            del self._backing_off[job]
        return due


class _Guarded(Struct, gc=False):
    """The context that `Guard.around` returns. `contextlib` would cost several times as much for every report."""

    guard: Guard
    doing: str
    job: JobKey | None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, Exception) and self.guard.contain(ContainedFailure(self.doing, self.job, error))
