"""Asks the engine what a container uses, for a container whose cgroup the agent cannot see."""

import asyncio
import contextlib
import time

from packhorse.drivers.containers.engine import EngineClient, Json
from packhorse.drivers.linux.counters import UsageCounters

_EVERY_S, _STALE_S = 2.0, 60.0


class EngineGauge:
    """Polls the engine for one container's usage.

    Answers come at the engine's pace, so between answers the totals advance at the last known rates.
    """

    def __init__(self, engine: EngineClient, container: str, lock: asyncio.Lock) -> None:
        """All gauges of one engine share `lock`, so that only one of them asks at a time."""
        self._engine = engine
        self._container = container
        self._lock = lock
        self._answer: UsageCounters | None = None
        self._rates: tuple[float, float] | None = None  # of CPU time and of throttling
        self._answered_s = self._read_s = time.monotonic()
        self._cpu_s = self._throttled_s = 0.0

    def read(self) -> UsageCounters | None:
        now_s = time.monotonic()
        seconds, self._read_s = now_s - self._read_s, now_s
        if self._answer is None or self._rates is None or now_s - self._answered_s > _STALE_S:
            return None
        self._cpu_s += self._rates[0] * seconds
        self._throttled_s += self._rates[1] * seconds
        return UsageCounters(self._answer.memory_bytes, self._cpu_s, self._throttled_s, self._throttled_s)

    async def serve(self) -> None:
        query = {"stream": "false", "one-shot": "true"}
        while True:
            async with self._lock:
                began_s = time.monotonic()
                with contextlib.suppress(OSError, KeyError, TypeError):  # a container that has ended has no figures
                    path = f"/containers/{self._container}/stats"
                    self._take(_counters(await self._engine.call("GET", path, None, slow=False, **query)))
                # Resting with the lock held leaves the engine idle most of the time, however many containers there are.
                await asyncio.sleep(min(3 * (time.monotonic() - began_s), _EVERY_S))
            await asyncio.sleep(_EVERY_S)

    def _take(self, answer: UsageCounters) -> None:
        now_s = time.monotonic()
        if before := self._answer:
            seconds = now_s - self._answered_s
            cpu_s = answer.cpu_s - before.cpu_s
            throttled_s = answer.throttled_s - before.throttled_s
            self._rates = max(cpu_s, 0) / seconds, max(throttled_s, 0) / seconds
        self._answer, self._answered_s = answer, now_s


def _counters(stats: Json) -> UsageCounters:
    cpu, memory = stats["cpu_stats"], stats["memory_stats"]
    kinds = memory.get("stats") or {}
    idle_cache = kinds.get("total_inactive_file", kinds.get("inactive_file", 0))
    throttled_ns = (cpu.get("throttling_data") or {}).get("throttled_time", 0)
    return UsageCounters(
        max(memory["usage"] - idle_cache, 0), cpu["cpu_usage"]["total_usage"] / 1e9, throttled_s=throttled_ns / 1e9
    )
