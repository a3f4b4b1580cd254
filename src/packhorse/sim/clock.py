"""The simulator's clock and event loop."""

import itertools
from collections.abc import Callable, Iterator
from heapq import heappop, heappush


class VirtualClock:
    """Runs actions in order of time. Actions that are due at the same time run in the order they were scheduled."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._sequence = itertools.count()

    def at(self, time_s: float, action: Callable[[], object]) -> None:
        heappush(self._agenda, (max(time_s, self.now_s), next(self._sequence), action))

    def after(self, delay_s: float, action: Callable[[], object]) -> None:
        self.at(self.now_s + delay_s, action)

    def every(self, period_s: float, action: Callable[[], object]) -> None:
        def repeat() -> None:
            action()
            self.after(period_s, repeat)

        self.after(period_s, repeat)

    def run_until(self, end_s: float) -> Iterator[float]:
        """Run the actions that are due by `end_s`, and yield the time after each one."""
        while self._agenda and self._agenda[0][0] <= end_s:
            self.now_s, _, action = heappop(self._agenda)
            action()
            yield self.now_s
