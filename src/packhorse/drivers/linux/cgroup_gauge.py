"""Reads what a cgroup's processes use, under v1 or v2."""

import time

from packhorse.drivers.linux.cgroups import Cgroup
from packhorse.drivers.linux.counters import RunDelay, UsageCounters, contents, field

# A group that has neither run nor grown is read no further for this long. The kernel's own statistics lag a little.
_STILL_S = 4.0


class CgroupGauge:
    def __init__(self, group: Cgroup) -> None:
        self._group, self._v1 = group, group.version == 1
        self._cpu_file = f"{group.paths['cpuacct']}/cpuacct.usage" if self._v1 else f"{group.directory}/cpu.stat"
        self._memory_file = f"{group.paths['memory']}/memory.{'usage_in_bytes' if self._v1 else 'current'}"
        self._pressure = group.paths.get("unified" if self._v1 else "memory")
        self._delay, self._last = RunDelay(), UsageCounters()
        self._seen, self._seen_s = (b"", b""), 0.0

    @classmethod
    def of(cls, group: Cgroup | None) -> "CgroupGauge | None":
        """None if the group does not count both CPU time and memory. Under v2, every group counts CPU time."""
        counts = group and "memory" in group.paths and (group.version == 2 or "cpuacct" in group.paths)
        return cls(group) if group and counts else None

    def read(self) -> UsageCounters | None:
        """None once the group has gone."""
        try:
            seen, now_s = (contents(self._cpu_file), contents(self._memory_file)), time.monotonic()
            if seen != self._seen or now_s - self._seen_s > _STILL_S:
                self._last, self._seen, self._seen_s = self._read_in_full(*seen), seen, now_s
        except (OSError, ValueError):
            return None
        return self._last

    def _read_in_full(self, cpu: bytes, memory: bytes) -> UsageCounters:
        paths = self._group.paths
        if self._v1:
            throttling = contents(f"{paths['cpu']}/cpu.stat") if "cpu" in paths else b""
            cpu_s, throttled_s = int(cpu) / 1e9, field(throttling, b"throttled_time") / 1e9
        else:
            cpu_s, throttled_s = field(cpu, b"usage_usec") / 1e6, field(cpu, b"throttled_usec") / 1e6
        idle_cache = b"total_inactive_file" if self._v1 else b"inactive_file"
        memory_bytes = max(int(memory) - field(contents(f"{paths['memory']}/memory.stat"), idle_cache), 0)
        waited_s = None if self._v1 else self._stalled_s("cpu")
        if waited_s is None:
            # Threads that came and went between two readings are missed, but not the throttling that they met.
            delay_s = self._delay.since_last_s(self._group.threads())
            waited_s = self._last.waited_s + max(delay_s, throttled_s - self._last.throttled_s)
        stalls = self._stalled_s("memory") or 0.0, self._stalled_s("io") or 0.0
        return UsageCounters(memory_bytes, cpu_s, waited_s, throttled_s, *stalls)

    def _stalled_s(self, resource: str) -> float | None:
        """For how long some of its threads were. None if the kernel does not keep track."""
        if self._pressure is None:
            return None
        try:
            some = contents(f"{self._pressure}/{resource}.pressure").partition(b"\n")[0]
        except OSError:
            return None
        return int(some.rpartition(b"total=")[2]) / 1e6
