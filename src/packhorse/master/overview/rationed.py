"""Answers that are dear to work out, shared by all who ask."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")
_FRESH_S, _STALEST_S = 1.0, 120.0
_SHARE = 0.01  # of the master's time, for each kind of answer


class SharedResult(Generic[_T]):
    """An answer is kept for a hundred times as long as it took, so a large cell is shown a little late."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[float, _T]] = {}  # with when it is due again
        self._turn = asyncio.Lock()

    async def get(self, work_out: Callable[[], Awaitable[_T]], key: Hashable = None) -> _T:
        async with self._turn:
            now_s = time.monotonic()
            self._kept = {each: kept for each, kept in self._kept.items() if kept[0] > now_s}
            if key not in self._kept:
                began_s = time.thread_time()
                answer = await work_out()
                life_s = (time.thread_time() - began_s) * (len(self._kept) + 1) / _SHARE
                self._kept[key] = time.monotonic() + min(max(life_s, _FRESH_S), _STALEST_S), answer
            return self._kept[key][1]
