"""Turns a driver's readings of one attempt into rates, usage reports and a reservation."""

import math

from msgspec import Struct

from packhorse.model.quantities import MIB
from packhorse.model.sizing import CpuMemory
from packhorse.model.usage import Use
from packhorse.supervisor.local_assignment import LocalAssignment

_MARGIN = 1.15
_LEAST_KEPT = CpuMemory(10, 8 * MIB)
_LONGEST_GAP_S = 3600.0  # readings that are further apart than this give no usable rate


class Reading(Struct, frozen=True, gc=False):
    """What one attempt has used, at one moment. The times are cumulative, and may be reset to a lower value."""

    id: int
    attempt: int
    cpu_s: float
    memory_bytes: int  # the working set: all memory except inactive file cache
    disk_bytes: int = 0  # what would be freed if the attempt were removed
    waited_s: float = 0.0  # time spent runnable but not running
    throttled_s: float = 0.0
    memory_stalled_s: float = 0.0
    io_stalled_s: float = 0.0


def settled_reservation(use: CpuMemory, charge: CpuMemory) -> CpuMemory:
    """Return the reservation that an attempt converges to if its use stays the same."""
    amounts = zip(use, _LEAST_KEPT, charge, strict=True)
    return CpuMemory(*(min(math.ceil(used * _MARGIN) + least, charged) for used, least, charged in amounts))


class Meter:
    """Tracks one attempt's use and its reservation, which is the part of its charge that is not lent to other tasks."""

    def __init__(self, assignment: LocalAssignment, first: Reading, now_s: float) -> None:
        self.last = first
        self._read_s = now_s
        self.cpu_milli = self.wanted_milli = 0.0  # between the last two readings
        self._kept: list[float] = [*assignment.template.charged]
        # Sums since the last report: seconds, CPU used and CPU wanted (each times seconds), and the seconds throttled,
        # stalled on memory and stalled on I/O.
        self._sums = [0.0] * 6
        self._peak_bytes = first.memory_bytes

    def read(self, assignment: LocalAssignment, reading: Reading, now_s: float, lend_after_s: float | None) -> None:
        before, seconds = self.last, now_s - self._read_s
        self.last, self._read_s = reading, now_s
        self._peak_bytes = max(self._peak_bytes, reading.memory_bytes)
        if 0 < seconds <= _LONGEST_GAP_S:
            self._take_rates(assignment, before, seconds)
        age_s = 0.0 if assignment.started_s is None else now_s - assignment.started_s
        if lend_after_s is None or age_s <= lend_after_s:
            self._kept = [*assignment.template.charged]
            return
        # The reservation rises to the need at once. It decays towards the need with a time constant of twice
        # `lend_after_s`.
        left = math.exp(-min(seconds, age_s - lend_after_s) / (2 * lend_after_s))
        charge = assignment.template.charged
        for at, (need, charged) in enumerate(zip(settled_reservation(self.use, charge), charge, strict=True)):
            self._kept[at] = need + max(min(self._kept[at], charged) - need, 0) * left

    @property
    def use(self) -> CpuMemory:
        return CpuMemory(round(self.wanted_milli), self.last.memory_bytes)

    @property
    def kept(self) -> CpuMemory:
        return CpuMemory(*map(math.ceil, self._kept))

    def report(self) -> Use | None:
        """Return the use since the last report, or None if no time has been measured since then."""
        (seconds, cpu, wanted, *stalls), peak_bytes = self._sums, self._peak_bytes
        if not seconds:
            return None
        self._sums, self._peak_bytes = [0.0] * 6, self.last.memory_bytes
        throttled, memory, io = (round(min(each / seconds, 1), 4) for each in stalls)
        means = round(cpu / seconds), round(wanted / seconds)
        return Use(
            self.last.id, min(seconds, _LONGEST_GAP_S), *means, peak_bytes, self.last.disk_bytes, throttled, memory, io
        )

    def _take_rates(self, assignment: LocalAssignment, before: Reading, seconds: float) -> None:
        now = self.last
        self.cpu_milli = 1000 * max(now.cpu_s - before.cpu_s, 0) / seconds
        # A task on a crowded machine gets less CPU than it needs, so its waiting time counts as demand. But many
        # waiting threads may each want only a short turn, so waiting counts for at most one core or the task's actual
        # use, whichever is more.
        waiting_milli = min(1000 * max(now.waited_s - before.waited_s, 0) / seconds, max(self.cpu_milli, 1000))
        self.wanted_milli = min(self.cpu_milli + waiting_milli, assignment.template.limits.cpu_milli or math.inf)
        added = (
            seconds,
            self.cpu_milli * seconds,
            self.wanted_milli * seconds,
            max(now.throttled_s - before.throttled_s, 0),
            max(now.memory_stalled_s - before.memory_stalled_s, 0),
            max(now.io_stalled_s - before.io_stalled_s, 0),
        )
        self._sums = [total + each for total, each in zip(self._sums, added, strict=True)]
