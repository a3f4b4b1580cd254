"""Defines the usage counters that the kernel or an engine keeps for processes, and adds them up."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class RunDelay:
    """Measures how long threads have waited for a CPU.

    The kernel counts for each thread and forgets a thread that ends, so only each thread's increase is added up.
    """

    def __init__(self) -> None:
        self._last_ns: dict[int, int] = {}

    def since_last_s(self, threads: Iterable[int]) -> float:
        before = self._last_ns
        self._last_ns = {}
        grown_ns = 0
        for thread in threads:
            try:
                now_ns = self._last_ns[thread] = int(contents(f"/proc/{thread}/schedstat").split()[1])
            except OSError:
                continue
            then_ns = before.get(thread, 0)
            grown_ns += now_ns - then_ns if now_ns >= then_ns else now_ns  # its id was reused
        return grown_ns / 1e9


_CHUNK_BYTES = 16_384


class UsageCounters(NamedTuple):
    """What some processes use. `memory_bytes` is the working set. The rest are totals, useful only as differences."""

    memory_bytes: int = 0
    cpu_s: float = 0.0
    waited_s: float = 0.0
    throttled_s: float = 0.0
    memory_stalled_s: float = 0.0
    io_stalled_s: float = 0.0


class CounterSum:
    """Sums the counters of parts that come and go.

    Each part counts from when it is first seen, so the totals do not jump when a restarted agent finds a part again.
    """

    def __init__(self) -> None:
        self._last: dict[str, UsageCounters] = {}
        self._totals = list(UsageCounters()[1:])

    def add(self, parts: Mapping[str, UsageCounters]) -> UsageCounters:
        for name, now in parts.items():
            before, self._last[name] = self._last.get(name, now), now
            times = zip(self._totals, before[1:], now[1:], strict=True)
            self._totals = [total + max(new - old, 0) for total, old, new in times]
        return UsageCounters(sum(each.memory_bytes for each in parts.values()), *self._totals)


def contents(path: str) -> bytes:
    """Read a kernel file. Thousands are read each second, and `open` would take several times as long."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.read(descriptor, _CHUNK_BYTES)
        while more := os.read(descriptor, _CHUNK_BYTES):
            data += more
        return data
    finally:
        os.close(descriptor)


def field(text: bytes, name: bytes) -> int:
    """Return the value from the line `NAME VALUE`, or 0 if there is none. Kernels omit what they do not count."""
    rest = (b"\n" + text).partition(b"\n" + name + b" ")[2]
    return int(rest.partition(b"\n")[0] or 0)
