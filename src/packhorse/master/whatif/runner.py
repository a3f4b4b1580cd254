"""Runs what-if questions off the event loop. They run one at a time, because each copies the whole cell."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from packhorse.control.whatif.fork import ForkContext
from packhorse.master.core.leader import Leader
from packhorse.master.http.limits import ConcurrencyLimit
from packhorse.master.threads import in_thread
from packhorse.model.capture import Capture
from packhorse.model.event import BusyError
from packhorse.plugins import Policies
from packhorse.wire.api import THINKING_S

_T = TypeVar("_T")
_MOST_QUESTIONS = 16
_LONGEST_WAIT_S = 10.0


class WhatIfRunner:
    """Queues what-if questions, and runs each on a thread. A `holder` is the digest of the caller's token."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._lock = asyncio.Lock()
        self._limit = ConcurrencyLimit(_MOST_QUESTIONS, "plans and what-ifs waiting")

    async def ask(self, holder: str, question: Callable[[Capture, ForkContext], _T]) -> _T:
        """Capture the cell, and run the question on the capture with a time limit."""
        async with self.turn(holder):
            capture = await self._leader.capture()
            until_s = time.monotonic() + THINKING_S
            return await in_thread(question, capture, ForkContext(Policies(), lambda: time.monotonic() < until_s))

    @asynccontextmanager
    async def turn(self, holder: str) -> AsyncIterator[None]:
        """Wait until no other question is running. Raise BusyError if too many are waiting, or the wait is too long."""
        with self._limit.holding(holder):
            try:
                async with asyncio.timeout(_LONGEST_WAIT_S):
                    await self._lock.acquire()
            except TimeoutError:
                raise BusyError("the master is busy with other plans and what-ifs; try again", 5) from None
            try:
                yield
            finally:
                self._lock.release()
