"""Lets other callers in between the slices of a long piece of work."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

from packhorse.control.transaction.slices import SLICE_S

_T = TypeVar("_T")
PAUSE_S = 0.001
_LONGEST_PAUSE_S = 0.01


async def let_others_run() -> None:
    """Pause for as long as the event loop has other work, within a limit.

    A request takes several turns of the loop. After a pause of only one turn, it would wait for a slice in each.
    """
    give_up_s = time.monotonic() + _LONGEST_PAUSE_S
    while True:
        cpu_s = time.thread_time()
        await asyncio.sleep(PAUSE_S)
        if time.thread_time() - cpu_s < PAUSE_S / 2 or time.monotonic() >= give_up_s:
            return


async def in_slices(items: Iterable[_T]) -> list[_T]:
    """Return the items of an iterable that takes long, and let others run after each slice of it."""
    found, ends_s = [], time.monotonic() + SLICE_S
    for item in items:
        found.append(item)
        if time.monotonic() >= ends_s:
            await let_others_run()
            ends_s = time.monotonic() + SLICE_S
    return found
