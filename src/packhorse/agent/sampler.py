"""Takes usage readings of every attempt, at the interval that the resource monitor asks for."""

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

_TICK_S = 0.5  # the host is checked this often, because that is cheap and a shortfall cannot wait
_REST = 10  # after a round, rest for this multiple of its CPU time, which grows with the tasks' threads


class Sampler:
    """The loop that gives the supervisor the attempts' readings and the host's shortfall."""

    def __init__(
        self, supervisor: Supervisor, attempts: Mapping[int, Attempt], disk: DiskWatch, step: Callable[[], None]
    ) -> None:
        self._supervisor = supervisor
        self._attempts = attempts
        self._disk = disk
        self._step = step
        self._memory = MemoryHeadroom()

    async def serve(self) -> None:
        monitor = self._supervisor.monitor
        read_s = -math.inf
        rest_s = 0.0
        while True:
            await asyncio.sleep(max(min(monitor.read_every_s, _TICK_S), rest_s))
            now_s = time.monotonic()
            began_s = time.thread_time()
            rest_s = 0.0
            shortfall = HostShortfall(self._memory.shortfall_bytes(), self._disk.shortfall_bytes())
            every_s = monitor.read_every_s
            if any(shortfall) or every_s <= _TICK_S or now_s - read_s >= every_s:
                self._supervisor.measure(list(self._readings()), read_s := now_s, shortfall)
                rest_s = _REST * (time.thread_time() - began_s)
                self._step()

    def _readings(self) -> Iterator[Reading]:
        for assignment_id, attempt in self._attempts.items():
            with background.contained("measuring a task"):
                if reading := attempt.read(self._disk.held_bytes(assignment_id)):
                    yield reading
