"""Cuts long work into slices, so that no step keeps the master from its other callers."""

from collections.abc import Callable

SLICE_TASKS = 1000
SLICE_S = 0.004


class Slice:
    """How much of one kind of work the present step may still do. Work counts while it is inside a `with` block.

    A slice ends after `SLICE_TASKS` tasks, which also bounds a commit. With a stopwatch it ends after `SLICE_S` as
    well. Where a slice ends has no bearing on a replay, since each call to the scheduler is recorded.
    """

    def __init__(self) -> None:
        self.stopwatch: Callable[[], float] = lambda: 0.0
        self.renew()

    def renew(self) -> None:
        self.tasks_left: float = SLICE_TASKS
        self._left_s = SLICE_S

    def __enter__(self) -> None:
        self._ends_s = self.stopwatch() + self._left_s

    def __exit__(self, *error: object) -> None:
        self._left_s = self._ends_s - self.stopwatch()

    @property
    def is_over(self) -> bool:
        return self.tasks_left <= 0 or self.stopwatch() >= self._ends_s

    def spend(self, tasks: float) -> None:
        """Count some work, as a number of tasks that would take as long to place."""
        self.tasks_left -= tasks
