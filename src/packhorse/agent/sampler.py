"""Takes readings of every attempt, at the pace that the steward asks for."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping

from packhorse import background
from packhorse.agent.disk_watch import DiskWatch
from packhorse.agent.headroom import MemoryHeadroom
from packhorse.drivers.attempt import Attempt
from packhorse.supervisor.meter import Reading
from packhorse.supervisor.shortage import HostShortfall
from packhorse.supervisor.supervisor import Supervisor

_TICK_S = 0.5  # the host itself is cheap to look at, and its lack must not wait for a calm machine's next reading
_REST = 10  # times the CPU that a round took, which grows with the tasks' threads


class Sampler:
    def __init__(
        self, supervisor: Supervisor, attempts: Mapping[int, Attempt], disk: DiskWatch, step: Callable[[], None]
    ) -> None:
        self._supervisor, self._attempts, self._disk, self._step = supervisor, attempts, disk, step
        self._memory = MemoryHeadroom()

    async def serve(self) -> None:
        monitor, read_s, rest_s = self._supervisor.monitor, -math.inf, 0.0
        while True:
            await asyncio.sleep(max(min(monitor.read_every_s, _TICK_S), rest_s))
            now_s, began_s, rest_s = time.monotonic(), time.thread_time(), 0.0
            shortfall = HostShortfall(self._memory.shortfall_bytes(), self._disk.shortfall_bytes())
            every_s = monitor.read_every_s
            if any(shortfall) or every_s <= _TICK_S or now_s - read_s >= every_s:
                self._supervisor.measure(list(self._readings()), read_s := now_s, shortfall)
                rest_s = _REST * (time.thread_time() - began_s)
                self._step()

    def _readings(self) -> Iterator[Reading]:
        for each, attempt in self._attempts.items():
            with background.contained("measuring a task"):
                if reading := attempt.read(self._disk.held_bytes(each)):
                    yield reading
