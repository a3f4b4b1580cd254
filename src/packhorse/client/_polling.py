"""Polls a cell, and keeps polling while its master restarts or fails over."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from packhorse.client._errors import UnavailableError

_T = TypeVar("_T")
_LONGEST_OUTAGE_S = 30.0


class OutageTolerance:
    """Lets a loop ignore an unavailable master, until no call has succeeded for 30 s."""

    def __init__(self) -> None:
        self._last_success_s = time.monotonic()

    def reset(self) -> None:
        """Record that the master has just answered."""
        self._last_success_s = time.monotonic()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Suppress an UnavailableError from the block, unless the outage has lasted too long."""
        try:
            yield
            self.reset()
        except UnavailableError:
            if time.monotonic() - self._last_success_s > _LONGEST_OUTAGE_S:
                raise


def poll(fetch: Callable[[], _T], *, every_s: float = 0.5, timeout_s: float | None = None) -> Iterator[_T]:
    """Call `fetch` at once and then after each pause of `every_s`, and yield each result.

    A call that raises UnavailableError is skipped, so polling continues while a master restarts or fails over. The
    error is raised when no call has succeeded for 30 s. The iterator ends after `timeout_s`, or never if that is None.

        for machines in poll(cell.machines, timeout_s=60):
            if len(machines) >= 3:
                break
    """
    started_s = time.monotonic()
    tolerance = OutageTolerance()
    while True:
        with tolerance.attempt():
            yield fetch()
        if timeout_s is not None and time.monotonic() - started_s >= timeout_s:
            return
        time.sleep(every_s)
