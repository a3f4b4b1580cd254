"""Keeps Python's cycle collector from stopping the master for long.

Left to itself it runs when allocations outnumber frees, so under churn it waits while young objects pile up, and then
takes hundreds of milliseconds. Here it runs by the clock. A full collection takes seconds in a large cell and finds
next to nothing, so it waits until memory has doubled, and then for a quiet minute if it can.
"""

import asyncio
import gc
import sys
import time

_YOUNG_EVERY_S, _OLD_EVERY_S = 0.1, 60.0
_QUIET_CORES = 0.3


def tune_collector() -> None:
    gc.freeze()
    gc.set_threshold(50_000, 2, 2**30)


async def collect_garbage() -> None:
    blocks = sys.getallocatedblocks()
    while True:
        cpu_s = time.process_time()
        for _ in range(int(_OLD_EVERY_S / _YOUNG_EVERY_S)):
            await asyncio.sleep(_YOUNG_EVERY_S)
            gc.collect(1)
        is_quiet = time.process_time() - cpu_s < _QUIET_CORES * _OLD_EVERY_S
        if sys.getallocatedblocks() > (2 if is_quiet else 16) * blocks:
            gc.collect()
            blocks = sys.getallocatedblocks()
