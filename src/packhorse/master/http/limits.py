"""Bounds on what callers may ask at once, and the turnstile that lets agents go first.

Agents' messages are handled as they are read. Requests pass the turnstile one for each turn of the event loop, so all
the heartbeats that have come are heard between any two of them. Tokens take turns, so a flood delays only its sender.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

from packhorse.model.event import BusyError
from packhorse.model.quantities import MIB

BURST_S = 5  # a token that has been quiet may spend this many seconds' requests at once
_SHARE = 4  # one token may take a quarter of each bound
_MOST_OPEN, _MOST_WAITING, _MOST_BODY_BYTES = 8192, 1024, 256 * MIB
_LONGEST_WAIT_S = 5.0


class RateLimit:
    """A token bucket, kept as the time when it will be full again."""

    def __init__(self, per_second: float) -> None:
        self._per_second, self._full_at_s = per_second, dict[str, float]()

    def spend(self, holder: str, now_s: float) -> None:
        if len(self._full_at_s) > 10_000:
            self._full_at_s = {each: at_s for each, at_s in self._full_at_s.items() if at_s > now_s}
        full_at_s = max(self._full_at_s.get(holder, now_s), now_s) + 1 / self._per_second
        if (over_s := full_at_s - now_s - BURST_S) > 1e-6:
            raise BusyError(f"the token is over its limit of {self._per_second:,} requests a second", math.ceil(over_s))
        self._full_at_s[holder] = full_at_s


class ConcurrencyLimit:
    def __init__(self, most: int, what: str) -> None:
        self._most, self._what, self._held, self._total = most, what, Counter[str](), 0

    @contextmanager
    def holding(self, holder: str, amount: int = 1) -> Iterator[None]:
        if (self._held[holder] + amount) * _SHARE > self._most:
            raise BusyError(f"the token has too many {self._what}; the most is {self._most // _SHARE:,}")
        if self._total + amount > self._most:
            raise BusyError(f"the master has too many {self._what}")
        self._held[holder] += amount
        self._total += amount
        try:
            yield
        finally:
            self._held[holder] -= amount
            self._total -= amount
            if not self._held[holder]:
                del self._held[holder]


class FairQueue:
    def __init__(self) -> None:
        self._lines: dict[str, deque[asyncio.Future[None]]] = {}  # the first is next
        self._bound, self._turning = ConcurrencyLimit(_MOST_WAITING, "requests waiting"), False

    async def wait(self, holder: str) -> None:
        loop = asyncio.get_running_loop()
        if not self._turning:
            self._turning = True
            loop.call_soon(self._turn)
            return
        with self._bound.holding(holder):
            since_s, turn = time.monotonic(), loop.create_future()
            self._lines.setdefault(holder, deque()).append(turn)
            await turn
        if time.monotonic() - since_s > _LONGEST_WAIT_S:
            raise BusyError("the master is overloaded")

    def _turn(self) -> None:
        if not self._lines:
            self._turning = False
            return
        line = self._lines.pop(holder := next(iter(self._lines)))
        if not (turn := line.popleft()).done():
            turn.set_result(None)
        if line:
            self._lines[holder] = line
        asyncio.get_running_loop().call_soon(self._turn)


class RequestLimits:
    def __init__(self, requests_per_second: float) -> None:
        self.rate, self.fair_queue = RateLimit(requests_per_second), FairQueue()
        self._open = ConcurrencyLimit(_MOST_OPEN, "requests open")
        self._bodies = ConcurrencyLimit(_MOST_BODY_BYTES, "bytes of requests in hand")

    @contextmanager
    def holding(self, holder: str, body_bytes: int) -> Iterator[None]:
        with self._open.holding(holder), self._bodies.holding(holder, body_bytes):
            yield
