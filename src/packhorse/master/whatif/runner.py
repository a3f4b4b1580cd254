"""Works on captures of the cell off the event loop, and one at a time, since each fork is as large as the cell."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from packhorse.control.whatif.fork import Means
from packhorse.master.core.leader import Leader
from packhorse.master.http.limits import ConcurrencyLimit
from packhorse.master.threads import in_thread
from packhorse.model.capture import Capture
from packhorse.model.event import BusyError
from packhorse.plugins import Policies
from packhorse.wire.api import THINKING_S

_T = TypeVar("_T")
_MOST_QUESTIONS, _LONGEST_WAIT_S = 16, 10.0


class WhatIfRunner:
    def __init__(self, leader: Leader) -> None:
        self._leader, self._turn = leader, asyncio.Lock()
        self._bound = ConcurrencyLimit(_MOST_QUESTIONS, "plans and what-ifs waiting")

    async def ask(self, holder: str, question: Callable[[Capture, Means], _T]) -> _T:
        async with self.turn(holder):
            capture, until_s = await self._leader.capture(), time.monotonic() + THINKING_S
            return await in_thread(question, capture, Means(Policies(), lambda: time.monotonic() < until_s))

    @asynccontextmanager
    async def turn(self, holder: str) -> AsyncIterator[None]:
        with self._bound.holding(holder):
            try:
                async with asyncio.timeout(_LONGEST_WAIT_S):
                    await self._turn.acquire()
            except TimeoutError:
                raise BusyError("the master is busy with other plans and what-ifs; try again", 5) from None
            try:
                yield
            finally:
                self._turn.release()
