"""Describes a decision's task and location. Jobs and machines change, so each decision keeps its own copy."""

from functools import lru_cache

from packhorse.cell.need import WHOLE_DEVICE, Need
from packhorse.model.constraint import Constraint
from packhorse.model.decision import Demand, Site
from packhorse.model.job import JobSpec, Resources
from packhorse.model.machine import MachineSpec
from packhorse.model.quantities import WHOLE_GPU_MILLI

_MOST_CHARACTERS = 1000  # of a text, since every task's decision repeats it
_site = lru_cache(256)(Site)


def demand_of(spec: JobSpec, need: Need, machine: MachineSpec | None) -> Demand:
    """Return what a task requests, what it is charged, and its constraints as text."""
    gpu_milli = spec.resources.gpu_milli
    if need.device_memory_bytes and machine:  # convert GPU memory into a share of this machine's devices
        gpu_milli = need.devices * need.share_of(machine.gpu_memory_bytes) * WHOLE_GPU_MILLI // WHOLE_DEVICE
    return _demand(spec.resources, need, gpu_milli, spec.constraints)


@lru_cache(256)
def _demand(asked: Resources, need: Need, gpu_milli: int, constraints: tuple[Constraint, ...]) -> Demand:
    return Demand(
        asked.cpu_milli,
        asked.memory_bytes,
        asked.disk_bytes,
        asked.gpu_milli,
        need.amounts[0],
        need.amounts[1],
        gpu_milli,
        _cut("; ".join(map(str, constraints))),
    )


def site_of(machine: MachineSpec) -> Site:
    return _site(machine.region or None, machine.zone or None, machine.physical_host or None)


@lru_cache(256)
def site_wanted(constraints: tuple[Constraint, ...]) -> Site:
    """Return the regions and zones to which the constraints restrict a job."""

    def only(key: str) -> str | None:
        lists = [
            {value for test in each.any_of for value in test.values}
            for each in constraints
            if all(test.key == key and test.op in ("==", "in") for test in each.any_of)
        ]
        return _cut(",".join(sorted(set.intersection(*lists)))) if lists else None

    return Site(only("region"), only("zone"))


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"
