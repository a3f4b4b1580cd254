"""Runs what-if questions off the event loop. They run one at a time, because each may copy the whole cell."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from packhorse.cell.cell import Cell
from packhorse.control.whatif.fork import ForkContext
from packhorse.master.core.leader import Leader
from packhorse.master.http.limits import ConcurrencyLimit
from packhorse.master.processes.fork import in_a_fork
from packhorse.model.capture import Capture
from packhorse.model.event import BusyError
from packhorse.model.viewer import Viewer
from packhorse.plugins import Policies
from packhorse.wire.api import THINKING_S

_T = TypeVar("_T")
_MOST_QUESTIONS = 16
_LONGEST_WAIT_S = 10.0
_LONGEST_S = 10 * THINKING_S


class WhatIfRunner:
    """Queues what-if questions, and runs each in a fork. A `holder` is the digest of the caller's token."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._lock = asyncio.Lock()
        self._limit = ConcurrencyLimit(_MOST_QUESTIONS, "plans and what-ifs waiting")

    async def ask(self, holder: str, viewer: Viewer, question: Callable[[Capture, ForkContext], _T]) -> _T:
        """Run the question on a capture of the cell, with a time limit."""

        def answer(_: Cell) -> _T:
            until_s = time.monotonic() + THINKING_S
            return question(self._leader.capture(), ForkContext(Policies(), lambda: time.monotonic() < until_s))

        return await self.read(holder, viewer, answer)

    async def read(self, holder: str, viewer: Viewer, question: Callable[[Cell], _T]) -> _T:
        """Like `Leader.ask`, for a question that takes long."""
        async with self._turn(holder):
            self._leader.check_lease()
            with in_a_fork(partial(question, self._leader.cell), viewer) as answer:
                await self._leader.ask(lambda _: None)  # All that the fork can see is now durable.
                return await answer(_LONGEST_S)

    @asynccontextmanager
    async def _turn(self, holder: str) -> AsyncIterator[None]:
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
