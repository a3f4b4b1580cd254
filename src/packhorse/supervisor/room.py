"""Decides whether an attempt can start while other attempts are still stopping."""

from collections.abc import Callable, Collection

from packhorse.model.attempt import Phase
from packhorse.model.machine import MachineSpec
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.sizing import CpuMemory
from packhorse.supervisor.local_assignment import LocalAssignment

_AMOUNTS = ("disk_bytes", "network_bps")


def fits_beside(
    assignment: LocalAssignment,
    launched: Collection[LocalAssignment],
    machine: MachineSpec,
    kept: Callable[[LocalAssignment], CpuMemory],
) -> bool:
    """Return whether the assignment fits beside the launched ones.

    The master guarantees that the wanted tasks fit together, so only attempts that are stopping can be in the way.
    """
    leaving = [each.info for each in launched if each.progress.phase is Phase.STOPPING]
    if not leaving:
        return True
    if any(
        set(info.ports) & set(assignment.info.ports) or set(info.gpus) & set(assignment.info.gpus) for info in leaving
    ):
        return False
    if assignment.info.volume and any(info.volume == assignment.info.volume for info in leaving):
        return False
    totals = [[kept(each) for each in launched]]
    if assignment.template.priority >= PRODUCTION_PRIORITY and not assignment.template.shares_memory:
        totals.append([each.template.charged for each in launched if each.template.priority >= PRODUCTION_PRIORITY])
    for held in totals:
        cpu_milli, memory_bytes = map(sum, zip(assignment.template.charged, *held, strict=True))
        if cpu_milli > machine.cpu_milli or memory_bytes > machine.memory_bytes:
            return False
    requests = [each.template.resources for each in (assignment, *launched)]
    for name, _ in assignment.template.resources.custom:
        if sum(dict(each.custom).get(name, 0) for each in requests) > machine.custom.get(name, 0):
            return False
    return all(sum(getattr(each, amount) for each in requests) <= getattr(machine, amount) for amount in _AMOUNTS)
