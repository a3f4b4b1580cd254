"""Tracks what a machine's attempts use, and decides what to report, what to lend, and what to throttle or evict."""

import math
from collections.abc import Iterable, Iterator, Mapping

from msgspec import structs

from packhorse.model.machine import MachineSpec
from packhorse.model.sizing import CpuMemory
from packhorse.model.usage import Loans, Metering, Use
from packhorse.supervisor.local_assignment import LocalAssignment
from packhorse.supervisor.meter import Meter, Reading
from packhorse.supervisor.shortage import HostShortfall, ResourceUse, ShortageVictim, evictions
from packhorse.supervisor.throttle import CpuDemand, ceilings

_CALM_EVERY_S, _TIGHT_EVERY_S = 5.0, 0.5
_STEPS = 32  # a reservation is reported in steps of this fraction of the charge
_REPORT_EXCESS_FOR_S = 600.0  # after an eviction, use above the charges is reported for at least this long
_SOONEST_REPORT_S = 5.0
_MOST_UNSENT = 10_000


class ResourceMonitor:
    """The meters of one machine's attempts, and the uses and loans that are waiting to be reported."""

    def __init__(self, machine: MachineSpec, assignments: Mapping[int, LocalAssignment]) -> None:
        self.metering = Metering()
        self._machine = machine
        self._assignments = assignments
        self._meters: dict[int, Meter] = {}
        self._uses: list[Use] = []
        self._loans = Loans(machine.name)
        self._loans_reported = True
        self._reported_peaks: dict[int, int] = {}  # each attempt's peak memory in the last report
        self._now_s = 0.0
        self._reported_s = -math.inf
        self._report_excess_until_s = -math.inf

    @property
    def read_every_s(self) -> float:
        """The interval between readings. It is short when memory could soon run out or CPU ceilings are in force."""
        tight = 2 * sum(each.last.memory_bytes for each in self._meters.values()) > self._machine.memory_bytes
        tight |= any(self._assignments[each].cpu_ceiling_milli for each in self._meters)
        return min(_TIGHT_EVERY_S if tight else _CALM_EVERY_S, self.metering.report_every_s / 2)

    @property
    def report_due_s(self) -> float:
        return self._reported_s + self.metering.report_every_s

    @property
    def lends(self) -> bool:
        return bool(self._loans.reservations)

    @property
    def has_news(self) -> bool:
        return bool(self._uses) or not self._loans_reported

    def take_news(self, *, everything: bool = False) -> tuple[list[Use], Loans | None]:
        """Return the unreported uses, and the loans if they have changed or `everything` is set.

        Uses that are not taken before the next report are dropped, except for an attempt's final use.
        """
        uses, loans = self._uses, self._loans if everything or not self._loans_reported else None
        self._uses, self._loans_reported = [], True
        return uses, loans

    def kept(self, assignment: LocalAssignment) -> CpuMemory:
        """Return the assignment's reservation, as it is reported to the master."""
        charged = assignment.template.charged
        return CpuMemory(*map(min, self._loans.reservations.get(assignment.id, charged), charged))

    def forget(self, assignment: LocalAssignment) -> None:
        """Drop the meter of an attempt that has ended. The next attempt starts with its whole charge reserved."""
        self._reported_peaks.pop(assignment.id, None)
        if (meter := self._meters.pop(assignment.id, None)) and (use := meter.report()):
            self._uses = [*self._uses[-_MOST_UNSENT:], structs.replace(use, final=True)]
        if assignment.id in self._loans.reservations or self._loans.excess_bytes:
            self._revise_loans(may_lend_more=False)

    def take(self, readings: Iterable[Reading], now_s: float) -> None:
        self._now_s, outgrown = now_s, False
        for reading in readings:
            assignment = self._assignments.get(reading.id)
            if assignment is None or not assignment.launched or assignment.progress.attempt != reading.attempt:
                continue
            if meter := self._meters.get(assignment.id):
                meter.read(assignment, reading, now_s, self.metering.lend_after_s)
            else:
                self._meters[assignment.id] = Meter(assignment, reading, now_s)
            if charge := assignment.template.charge:
                outgrown |= reading.memory_bytes > max(
                    charge.memory_bytes, self._reported_peaks.get(assignment.id, 0) * 1.1
                )
        if due := now_s >= self.report_due_s or (outgrown and now_s >= self._reported_s + _SOONEST_REPORT_S):
            regular = [*filter(None, (each.report() for each in self._meters.values()))]
            self._reported_s = now_s
            self._uses = [each for each in self._uses if each.final] + regular
            self._reported_peaks = {each.assignment: each.memory_bytes for each in regular}
        self._revise_loans(may_lend_more=due)

    def new_ceilings(self) -> list[tuple[LocalAssignment, int | None]]:
        """Return the assignments whose CPU ceiling should change, each with its new ceiling."""
        attempts = [CpuDemand(assignment, meter.cpu_milli, meter.wanted_milli) for assignment, meter in self._metered()]
        found = ceilings(attempts, self._machine.cpu_milli)
        return [
            (assignment, found.get(assignment.id))
            for assignment, *_ in attempts
            if found.get(assignment.id) != assignment.cpu_ceiling_milli
        ]

    def victims(self, shortfall: HostShortfall) -> Iterator[ShortageVictim]:
        """Yield the attempts to evict. The caller must set each one's `eviction_reason` before it takes the next."""
        memory = [
            ResourceUse(assignment, meter.last.memory_bytes, _own_memory(assignment, self._now_s))
            for assignment, meter in self._metered()
        ]
        for victim in evictions("memory", memory, self._machine.memory_bytes, shortfall.memory_bytes):
            yield victim
            self._report_excess_until_s = self._now_s + _REPORT_EXCESS_FOR_S
            self._revise_loans(may_lend_more=False)
        if offered := self._machine.disk_bytes:
            disk = [
                ResourceUse(assignment, meter.last.disk_bytes, _own_disk(assignment, offered))
                for assignment, meter in self._metered()
            ]
            yield from evictions("disk", disk, offered, shortfall.disk_bytes)

    def _metered(self) -> Iterator[tuple[LocalAssignment, Meter]]:
        return ((self._assignments[each], meter) for each, meter in self._meters.items())

    def _revise_loans(self, *, may_lend_more: bool) -> None:
        """Update the reservations to report.

        Each change costs the master a write, so between regular reports a reservation changes only if use exceeds it.
        """
        reported = self._loans.reservations
        reservations = dict[int, tuple[int, int]]()
        excess_bytes = 0
        for assignment, meter in self._metered():
            charged, before = assignment.template.charged, self.kept(assignment)
            excess_bytes += 0 if assignment.eviction_reason else max(meter.last.memory_bytes - charged.memory_bytes, 0)
            if may_lend_more or (assignment.id in reported and any(map(_exceeds, meter.use, before, charged))):
                before = CpuMemory(*map(_in_steps, meter.kept, before, charged))
            if before != charged:
                reservations[assignment.id] = before.cpu_milli, before.memory_bytes
        step_bytes = self._machine.memory_bytes // (8 * _STEPS) + 1
        # Once excess use has been reported, it is reported until it ends.
        reports_excess = self._now_s < self._report_excess_until_s or self._loans.excess_bytes
        excess_bytes = -(-excess_bytes // step_bytes) * step_bytes if reports_excess else 0
        if not may_lend_more and excess_bytes:
            excess_bytes = max(excess_bytes, self._loans.excess_bytes)
        if (reservations, excess_bytes) != (reported, self._loans.excess_bytes):
            self._loans = Loans(self._machine.name, reservations, excess_bytes)
            self._loans_reported = False


def _own_memory(assignment: LocalAssignment, now_s: float) -> int:
    return max(assignment.template.resources.memory_bytes, assignment.settled_memory_bytes(now_s))


def _own_disk(assignment: LocalAssignment, offered_bytes: int) -> int:
    """Return the disk that an attempt may use without counting as over its share.

    Most jobs request no disk. The default share keeps a few files from getting production evicted before batch work.
    """
    return assignment.template.resources.disk_bytes or offered_bytes // 20


def _exceeds(used: int, kept: int, charged: int) -> bool:
    return min(used, charged) > kept


def _in_steps(kept: int, reported: int, charged: int) -> int:
    """Round a reservation up to a step. A fall of less than one and a half steps is not worth reporting."""
    step = charged / _STEPS
    return (
        reported
        if 0 <= reported - kept < 1.5 * step or not step
        else min(math.ceil(math.ceil(kept / step) * step), charged)
    )
