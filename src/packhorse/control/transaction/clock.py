"""The controller's clock. The core never reads one, so the caller passes the time in with each event."""

from packhorse.cell.cell import Cell
from packhorse.control.transaction.change_log import ChangeLog
from packhorse.model.change import ClockStepped
from packhorse.model.event import Now

CLOCK_STEP_S = 2.0  # a smaller step goes unrecorded, so cell time can jump by this much at a takeover


class Clock:
    """Moves cell time on with the monotonic clock, so that a step of the wall clock affects no deadline."""

    def __init__(self, cell: Cell, log: ChangeLog, now: Now) -> None:
        self.now = now
        self._cell, self._log = cell, log
        self._origin_s = cell.now_s - now.monotonic_s

    def set(self, now: Now) -> None:
        self.now = now
        self._cell.now_s = self._origin_s + now.monotonic_s

    def note_step(self) -> bool:
        """Record a step of the wall clock, if there has been one, and return whether there has."""
        counters = self._cell.counters
        skew_s = self._cell.now_s - self.now.wall_s
        if stepped := abs(skew_s - counters.clock_skew_s) > CLOCK_STEP_S:
            counters.clock_skew_s = skew_s
            self._log.record(ClockStepped())
        return stepped
