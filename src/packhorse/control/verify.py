"""The verifier: checks a plan against the cell as it is now, whoever made the plan and whenever."""

import numpy as np
from msgspec import Struct

from packhorse.cell.cell import Cell
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.model.decision import Refusal
from packhorse.model.job import Kind
from packhorse.model.machine import Machine
from packhorse.model.plan import Placement, Plan
from packhorse.scheduler.filters import domain_rules, narrow
from packhorse.scheduler.reasons import refusal_text


class Conflict(Struct, frozen=True):
    placement: Placement
    reason: str


class Verdict(Struct, frozen=True):
    accepted: list[Placement]
    conflicts: list[Conflict]


def verify(cell: Cell, plan: Plan) -> Verdict:
    """The placements for one machine pass or fail together."""
    job = cell.jobs.get(plan.job)
    if job is None or job.job.version != plan.version or job.job.stopped:
        return Verdict([], [Conflict(each, "the job has changed") for each in plan.placements])
    by_machine: dict[str, list[Placement]] = {}
    faults: dict[str, str] = {}
    seen: set[int] = set()
    for placement in plan.placements:
        by_machine.setdefault(placement.machine, []).append(placement)
        if placement.task in seen or placement.task not in job.waiting:
            faults[placement.machine] = f"task {placement.task} is not waiting for a place"
        elif placement.machine not in cell.machines:
            faults[placement.machine] = "there is no such machine"
        seen.add(placement.task)
    faults |= _machine_faults(cell, job, {name: each for name, each in by_machine.items() if name not in faults})
    # These rules depend on the order, so dropping one machine's placements can put others in the wrong.
    while fault := _domain_fault(cell, job, [each for each in plan.placements if each.machine not in faults]):
        faults |= fault
    return Verdict(
        [each for each in plan.placements if each.machine not in faults],
        [Conflict(each, faults[each.machine]) for each in plan.placements if each.machine in faults],
    )


def _domain_fault(cell: Cell, job: JobState, placements: list[Placement]) -> dict[str, str]:
    for rule in domain_rules(cell, job) if job.spec.kind is not Kind.SYSTEM else ():
        for placement in placements:
            if not rule.admits(row := cell.machines[placement.machine].number):
                return {placement.machine: refusal_text(Refusal(rule.name, 1, rule.detail))}
            rule.add(row)
    return {}


def _machine_faults(cell: Cell, job: JobState, by_machine: dict[str, list[Placement]]) -> dict[str, str]:
    records = [cell.machines[name] for name in by_machine]
    machines = Machines.of(cell.columns, np.array([each.number for each in records], np.intp), job.need)
    faults = {}
    for position, (machine, room) in enumerate(zip(records, narrow(cell, job, machines)[0].tolist(), strict=True)):
        placements = by_machine[machine.name]
        if not room:
            fault = refusal_text(narrow(cell, job, machines[position : position + 1])[1][0])
        elif room < len(placements):
            fault = f"it has room for {room} of these {len(placements)} tasks"
        elif job.spec.kind is Kind.SYSTEM and any(each.task != machine.number for each in placements):
            fault = "a system task belongs on its own machine"
        else:
            fault = _device_fault(cell, job, machine, placements) or _port_fault(cell, job, machine, placements)
        if fault:
            faults[machine.name] = fault
    return faults


def _device_fault(cell: Cell, job: JobState, machine: Machine, placements: list[Placement]) -> str:
    need = job.need
    taken: dict[int, int] = {}
    for placement in placements:
        if not need.devices == len(placement.gpus) == len(set(placement.gpus)):
            return f"the task needs {need.devices} different devices"
        for device in placement.gpus:
            taken[device] = taken.get(device, 0) + need.share_of(machine.spec.gpu_memory_bytes)
    for device, share in taken.items():
        if not 0 <= device < machine.spec.gpus or share > cell.columns.gpu_free[machine.number, device]:
            return f"GPU {device} has no room"
    return ""


def _port_fault(cell: Cell, job: JobState, machine: Machine, placements: list[Placement]) -> str:
    wanted = job.spec.ports
    taken: set[int] = set()
    for placement in placements:
        if len(placement.ports) != len(wanted):
            return f"the task needs {len(wanted)} ports"
        for name, port in zip(sorted(wanted), placement.ports, strict=True):
            fixed = wanted[name].host
            if port != fixed if fixed else port not in machine.spec.port_range:
                return f"{port} cannot serve as the port {name}"
            if port in taken or port in cell.columns.ports_taken[machine.number]:
                return f"port {port} is taken"
            taken.add(port)
    return ""
