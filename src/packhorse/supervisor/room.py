"""Whether an attempt can start while others are still on their way out."""

from collections.abc import Collection

from packhorse.model.attempt import Phase
from packhorse.model.machine import MachineSpec
from packhorse.supervisor.duty import Duty


def fits_beside(duty: Duty, launched: Collection[Duty], machine: MachineSpec) -> bool:
    """The master has promised that the wanted tasks fit together, so only those that are leaving can clash."""
    leaving = [each.slot for each in launched if each.progress.phase is Phase.STOPPING]
    if not leaving:
        return True
    if any(set(slot.ports) & set(duty.slot.ports) or set(slot.gpus) & set(duty.slot.gpus) for slot in leaving):
        return False
    requests = [each.template.resources for each in (duty, *launched)]
    return (
        sum(each.cpu_milli for each in requests) <= machine.cpu_milli
        and sum(each.memory_bytes for each in requests) <= machine.memory_bytes
        and sum(each.disk_bytes for each in requests) <= machine.disk_bytes
    )
