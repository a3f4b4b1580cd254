"""Turns a driver's readings of one attempt into rates, reports and a reservation."""

import math

from msgspec import Struct

from packhorse.model.quantities import MIB
from packhorse.model.sizing import CpuMemory
from packhorse.model.usage import Use
from packhorse.supervisor.local_assignment import LocalAssignment

_MARGIN = 1.15
_LEAST_KEPT = CpuMemory(10, 8 * MIB)
_LONGEST_GAP_S = 3600.0  # readings further apart say nothing of the time between


class Reading(Struct, frozen=True, gc=False):
    """One attempt at one moment. The times are totals, which may start again from less."""

    id: int
    attempt: int
    cpu_s: float
    memory_bytes: int  # its working set: all but the file cache that is not in use
    disk_bytes: int = 0  # what would be freed if it went
    waited_s: float = 0.0  # ready to run, and not running
    throttled_s: float = 0.0
    memory_stalled_s: float = 0.0
    io_stalled_s: float = 0.0


def settled_reservation(use: CpuMemory, charge: CpuMemory) -> CpuMemory:
    """What an attempt keeps in the end, if its use stays as it is."""
    amounts = zip(use, _LEAST_KEPT, charge, strict=True)
    return CpuMemory(*(min(math.ceil(used * _MARGIN) + least, charged) for used, least, charged in amounts))


class Meter:
    def __init__(self, assignment: LocalAssignment, first: Reading, now_s: float) -> None:
        self.last, self._read_s = first, now_s
        self.cpu_milli = self.wanted_milli = 0.0  # between the last two readings
        self._kept: list[float] = [*assignment.template.charged]
        self._sums = [0.0] * 6  # since the last report: the time, then the rest of a Use, each times the time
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
        # It falls towards the need by 1/e in twice the time that it first waits, and rises to it at once.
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
        """Since the last."""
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
        # A task on a crowded machine uses less than it needs, and must not be sized by that. But many threads that
        # wait may all be after one short turn, so waiting counts for no more than a core, or as much again as it got.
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
