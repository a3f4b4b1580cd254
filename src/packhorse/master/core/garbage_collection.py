"""Keeps Python's cycle collector from pausing the master for long.

By default, the collector runs when allocations outnumber frees. Under churn it therefore waits while young objects pile
up, and then takes hundreds of milliseconds. Here it runs on a timer instead. A full collection takes seconds in a large
cell and finds almost nothing. It runs after a quiet minute once memory has doubled, or after any minute once memory has
grown 16-fold.
"""

import asyncio
import gc
import sys
import time

_YOUNG_EVERY_S = 0.1
_OLD_EVERY_S = 60.0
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
