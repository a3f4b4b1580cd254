"""Reads what a cgroup's processes use, under v1 or v2."""

import time

from packhorse.drivers.linux.cgroups import Cgroup
from packhorse.drivers.linux.counters import RunDelay, UsageCounters, contents, field

# If a group's CPU time and memory are unchanged, its other files are read only this often. They must still be read,
# because the kernel's statistics lag a little.
_STILL_S = 4.0


class CgroupGauge:
    """Reads the usage counters of one cgroup."""

    def __init__(self, group: Cgroup) -> None:
        self._group = group
        self._v1 = group.version == 1
        self._cpu_file = f"{group.paths['cpuacct']}/cpuacct.usage" if self._v1 else f"{group.directory}/cpu.stat"
        self._memory_file = f"{group.paths['memory']}/memory.{'usage_in_bytes' if self._v1 else 'current'}"
        self._pressure = group.paths.get("unified" if self._v1 else "memory")
        self._delay = RunDelay()
        self._last = UsageCounters()
        self._seen = (b"", b"")
        self._seen_s = 0.0

    @classmethod
    def of(cls, group: Cgroup | None) -> "CgroupGauge | None":
        """Return a gauge, or None unless the group counts both CPU time and memory. Under v2, all count CPU time."""
        counts = group and "memory" in group.paths and (group.version == 2 or "cpuacct" in group.paths)
        return cls(group) if group and counts else None

    def read(self) -> UsageCounters | None:
        """Return the counters, or None if the group has been removed."""
        try:
            seen, now_s = (contents(self._cpu_file), contents(self._memory_file)), time.monotonic()
            if seen != self._seen or now_s - self._seen_s > _STILL_S:
                self._last = self._read_in_full(*seen)
                self._seen = seen
                self._seen_s = now_s
        except (OSError, ValueError):
            return None
        return self._last

    def _read_in_full(self, cpu: bytes, memory: bytes) -> UsageCounters:
        paths = self._group.paths
        if self._v1:
            throttling = contents(f"{paths['cpu']}/cpu.stat") if "cpu" in paths else b""
            cpu_s, throttled_s = int(cpu) / 1e9, field(throttling, b"throttled_time") / 1e9
        else:
            cpu_s = field(cpu, b"usage_usec") / 1e6
            throttled_s = field(cpu, b"throttled_usec") / 1e6
        idle_cache = b"total_inactive_file" if self._v1 else b"inactive_file"
        memory_bytes = max(int(memory) - field(contents(f"{paths['memory']}/memory.stat"), idle_cache), 0)
        waited_s = None if self._v1 else self._stalled_s("cpu")
        if waited_s is None:
            # The run delay misses threads that began and ended between two readings, but the throttled time includes
            # them.
            delay_s = self._delay.since_last_s(self._group.threads())
            waited_s = self._last.waited_s + max(delay_s, throttled_s - self._last.throttled_s)
        stalls = self._stalled_s("memory") or 0.0, self._stalled_s("io") or 0.0
        return UsageCounters(memory_bytes, cpu_s, waited_s, throttled_s, *stalls)

    def _stalled_s(self, resource: str) -> float | None:
        """Return the total time for which some threads were stalled on the resource, or None if it is not tracked."""
        if self._pressure is None:
            return None
        try:
            some = contents(f"{self._pressure}/{resource}.pressure").partition(b"\n")[0]
        except OSError:
            return None
        return int(some.rpartition(b"total=")[2]) / 1e6
