"""Spaces out costly tries on behalf of jobs that they have not helped, so that the other jobs get a turn."""

from collections.abc import Iterable

from packhorse.cell.cell import Cell
from packhorse.model.backoff import Backoff
from packhorse.model.job import JobKey


class Pauses:
    """Remembers when each job may be tried again."""

    def __init__(self, cell: Cell, backoff: Backoff) -> None:
        self._cell = cell
        self._backoff = backoff
        self._pauses: dict[JobKey, tuple[float, float]] = {}  # the last pause, and when it ends

    def is_paused(self, key: JobKey) -> bool:
        return key in self._pauses and self._cell.now_s < self._pauses[key][1]

    def last_pause_s(self, key: JobKey) -> float:
        """Return the job's last pause, which is 0 if it has yet to be tried."""
        return self._pauses[key][0] if key in self._pauses else 0.0

    def pause(self, failed: Iterable[JobKey]) -> None:
        """Pause these jobs, each for longer than the last time, and forget the jobs that no longer wait."""
        jobs = self._cell.jobs
        self._pauses = {key: each for key, each in self._pauses.items() if key in jobs and jobs[key].scheduling.waiting}
        for key in failed:
            pause_s = self._backoff.after_s(self.last_pause_s(key))
            self._pauses[key] = pause_s, self._cell.now_s + pause_s
