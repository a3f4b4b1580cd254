"""Lets other callers in between the slices of a long piece of work."""

import asyncio
import time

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
