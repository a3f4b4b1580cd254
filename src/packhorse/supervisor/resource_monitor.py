"""Watches what a machine's attempts use: what to report, what to lend, and who gives way when the bet loses."""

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
_STEPS = 32  # of a charge, in which a reservation is told
_REPORT_EXCESS_FOR_S = 600.0  # after an eviction
_SOONEST_REPORT_S = 5.0
_MOST_UNSENT = 10_000


class ResourceMonitor:
    def __init__(self, machine: MachineSpec, assignments: Mapping[int, LocalAssignment]) -> None:
        self.metering = Metering()
        self._machine, self._assignments = machine, assignments
        self._meters: dict[int, Meter] = {}
        self._uses: list[Use] = []
        self._loans, self._loans_reported = Loans(machine.name), True
        self._reported_peaks: dict[int, int] = {}  # of memory
        self._now_s, self._reported_s, self._report_excess_until_s = 0.0, -math.inf, -math.inf

    @property
    def read_every_s(self) -> float:
        """Often, when memory could soon run out or the CPU is being rationed."""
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
        """Uses that find no link are dropped at the next report, and loans are told again on connecting."""
        uses, loans = self._uses, self._loans if everything or not self._loans_reported else None
        self._uses, self._loans_reported = [], True
        return uses, loans

    def kept(self, assignment: LocalAssignment) -> CpuMemory:
        """As the master has been told."""
        charged = assignment.template.charged
        return CpuMemory(*map(min, self._loans.reservations.get(assignment.id, charged), charged))

    def forget(self, assignment: LocalAssignment) -> None:
        """Its attempt is over. The next one starts with its whole charge."""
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
            self._reported_s, self._uses = now_s, [each for each in self._uses if each.final] + regular
            self._reported_peaks = {each.assignment: each.memory_bytes for each in regular}
        self._revise_loans(may_lend_more=due)

    def new_ceilings(self) -> list[tuple[LocalAssignment, int | None]]:
        attempts = [CpuDemand(assignment, meter.cpu_milli, meter.wanted_milli) for assignment, meter in self._metered()]
        found = ceilings(attempts, self._machine.cpu_milli)
        return [
            (assignment, found.get(assignment.id))
            for assignment, *_ in attempts
            if found.get(assignment.id) != assignment.cpu_ceiling_milli
        ]

    def victims(self, shortfall: HostShortfall) -> Iterator[ShortageVictim]:
        """The caller marks each as ousted before it takes the next."""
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
        """Each change costs the master a write, so only use beyond a reservation is told between reports."""
        reported, reservations, excess_bytes = self._loans.reservations, dict[int, tuple[int, int]](), 0
        for assignment, meter in self._metered():
            charged, before = assignment.template.charged, self.kept(assignment)
            excess_bytes += 0 if assignment.eviction_reason else max(meter.last.memory_bytes - charged.memory_bytes, 0)
            if may_lend_more or (assignment.id in reported and any(map(_exceeds, meter.use, before, charged))):
                before = CpuMemory(*map(_in_steps, meter.kept, before, charged))
            if before != charged:
                reservations[assignment.id] = before.cpu_milli, before.memory_bytes
        step_bytes = self._machine.memory_bytes // (8 * _STEPS) + 1
        # It stays wary for as long as the excess lasts.
        reports_excess = self._now_s < self._report_excess_until_s or self._loans.excess_bytes
        excess_bytes = -(-excess_bytes // step_bytes) * step_bytes if reports_excess else 0
        if not may_lend_more and excess_bytes:
            excess_bytes = max(excess_bytes, self._loans.excess_bytes)
        if (reservations, excess_bytes) != (reported, self._loans.excess_bytes):
            self._loans, self._loans_reported = Loans(self._machine.name, reservations, excess_bytes), False


def _own_memory(assignment: LocalAssignment, now_s: float) -> int:
    return max(assignment.template.resources.memory_bytes, assignment.settled_memory_bytes(now_s))


def _own_disk(assignment: LocalAssignment, offered_bytes: int) -> int:
    """Most jobs state none, and a few files must not put production ahead of batch work."""
    return assignment.template.resources.disk_bytes or offered_bytes // 20


def _exceeds(used: int, kept: int, charged: int) -> bool:
    return min(used, charged) > kept


def _in_steps(kept: int, reported: int, charged: int) -> int:
    """Rounded up. A fall of less than a step and a half is not worth telling."""
    step = charged / _STEPS
    return (
        reported
        if 0 <= reported - kept < 1.5 * step or not step
        else min(math.ceil(math.ceil(kept / step) * step), charged)
    )
