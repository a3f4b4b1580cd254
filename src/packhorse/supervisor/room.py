"""Whether an attempt can start while others are still on their way out."""

from collections.abc import Callable, Collection

from packhorse.model.attempt import Phase
from packhorse.model.machine import MachineSpec
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.sizing import CpuMemory
from packhorse.supervisor.duty import LocalAssignment

_AMOUNTS = ("disk_bytes", "network_bps")


def fits_beside(
    duty: LocalAssignment,
    launched: Collection[LocalAssignment],
    machine: MachineSpec,
    kept: Callable[[LocalAssignment], CpuMemory],
) -> bool:
    """The master has promised that the wanted tasks fit together, so only those that are leaving can clash."""
    leaving = [each.slot for each in launched if each.progress.phase is Phase.STOPPING]
    if not leaving:
        return True
    if any(set(slot.ports) & set(duty.slot.ports) or set(slot.gpus) & set(duty.slot.gpus) for slot in leaving):
        return False
    if duty.slot.volume and any(slot.volume == duty.slot.volume for slot in leaving):
        return False
    holdings = [[kept(each) for each in launched]]
    if duty.template.priority >= PRODUCTION_PRIORITY:
        holdings.append([each.template.charged for each in launched if each.template.priority >= PRODUCTION_PRIORITY])
    for held in holdings:
        cpu_milli, memory_bytes = map(sum, zip(duty.template.charged, *held, strict=True))
        if cpu_milli > machine.cpu_milli or memory_bytes > machine.memory_bytes:
            return False
    requests = [each.template.resources for each in (duty, *launched)]
    for name, _ in duty.template.resources.custom:
        if sum(dict(each.custom).get(name, 0) for each in requests) > machine.custom.get(name, 0):
            return False
    return all(sum(getattr(each, amount) for each in requests) <= getattr(machine, amount) for amount in _AMOUNTS)
