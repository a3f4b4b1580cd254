"""Limits what callers may ask of the master at once, and queues requests so that agents go first.

Agents' messages are handled as soon as they are read. The fair queue admits one request per turn of the event loop, so
all waiting heartbeats are handled between any two requests. Tokens take turns, so a flood delays only its sender. In
this module, a `holder` identifies a token.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

from packhorse.model.event import BusyError
from packhorse.model.quantities import MIB

BURST_S = 5  # A token that has been quiet may send this many seconds' worth of requests at once.
_SHARE = 4  # One token may use a quarter of each concurrency limit.
_MOST_OPEN = 8192
_MOST_WAITING = 1024
_MOST_BODY_BYTES = 256 * MIB
_LONGEST_WAIT_S = 5.0


class RateLimit:
    """A token bucket for each caller, stored as the time at which the bucket will be full again."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._full_at_s = dict[str, float]()

    def spend(self, holder: str, now_s: float) -> None:
        if len(self._full_at_s) > 10_000:
            self._full_at_s = {each: at_s for each, at_s in self._full_at_s.items() if at_s > now_s}
        full_at_s = max(self._full_at_s.get(holder, now_s), now_s) + 1 / self._per_second
        if (over_s := full_at_s - now_s - BURST_S) > 1e-6:
            raise BusyError(f"you are over your limit of {self._per_second:,} requests a second", math.ceil(over_s))
        self._full_at_s[holder] = full_at_s


class ConcurrencyLimit:
    """Limits how much of something is in use at once, in total and by each token. `what` names it in refusals."""

    def __init__(self, most: int, what: str) -> None:
        self._most = most
        self._what = what
        self._held = Counter[str]()
        self._total = 0

    @contextmanager
    def holding(self, holder: str, amount: int = 1) -> Iterator[None]:
        if (self._held[holder] + amount) * _SHARE > self._most:
            raise BusyError(f"you have too many {self._what}; the most is {self._most // _SHARE:,}")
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
    """Admits one request per turn of the event loop, taking tokens in round-robin order."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}  # by token; the first token goes next
        self._limit = ConcurrencyLimit(_MOST_WAITING, "requests waiting")
        self._running = False

    def is_busy(self) -> bool:
        """Return whether a request waits, or was admitted in this turn of the loop."""
        return self._running

    async def wait(self, holder: str) -> None:
        loop = asyncio.get_running_loop()
        if not self._running:
            self._running = True
            loop.call_soon(self._admit_next)
            return
        with self._limit.holding(holder):
            since_s = time.monotonic()
            turn = loop.create_future()
            self._queues.setdefault(holder, deque()).append(turn)
            await turn
        if time.monotonic() - since_s > _LONGEST_WAIT_S:
            raise BusyError("the master is overloaded")

    def _admit_next(self) -> None:
        if not self._queues:
            self._running = False
            return
        queue = self._queues.pop(holder := next(iter(self._queues)))
        if not (turn := queue.popleft()).done():
            turn.set_result(None)
        if queue:
            self._queues[holder] = queue
        asyncio.get_running_loop().call_soon(self._admit_next)


class RequestLimits:
    """All the limits that apply to every request."""

    def __init__(self, requests_per_second: float) -> None:
        self.rate = RateLimit(requests_per_second)
        self.fair_queue = FairQueue()
        self._open = ConcurrencyLimit(_MOST_OPEN, "requests open")
        self._bodies = ConcurrencyLimit(_MOST_BODY_BYTES, "bytes of requests in hand")

    @contextmanager
    def holding(self, holder: str, body_bytes: int) -> Iterator[None]:
        with self._open.holding(holder), self._bodies.holding(holder, body_bytes):
            yield
