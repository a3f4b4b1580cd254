"""The verifier, which checks a plan against the cell as it is now.

Every plan passes through here before a task is assigned, whether the built-in scheduler, an outside scheduler or
rebalancing made it. So a scheduler may work from an old copy of the cell, or be wrong, and still cannot overfill a
machine or get round a priority or a budget. The verifier changes nothing, and it does not judge whether a placement is
a good one.

It checks, in this order:
- that the plan is for the right version, and places no more tasks than may start;
- that the job may preempt each victim;
- that each task is waiting, and that its machine passes the filters and has the room, devices and ports;
- that the job's rules about domains, such as its spread, still hold.

Each `_*_fault` function returns the reason for a refusal, and an empty value if there is none.
"""

from collections.abc import Collection
from itertools import pairwise

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.model.decision import Refusal
from packhorse.model.machine import Machine
from packhorse.model.plan import Conflict, Placement, Plan, PlanVerdict
from packhorse.model.viewer import SEES_ALL
from packhorse.scheduler.affinity import in_conflict
from packhorse.scheduler.allowance import PreemptionAllowance
from packhorse.scheduler.claims import usable
from packhorse.scheduler.filters import domain_rules, narrow
from packhorse.scheduler.reasons import refusal_text
from packhorse.scheduler.rebalance.tentative_cell import is_movable


def verify(cell: Cell, plan: Plan) -> PlanVerdict:
    """Split a plan into accepted placements and conflicts.

    The placements on one machine pass or fail together. A gang's plan, and a plan that preempts or waits for other
    tasks, passes or fails as a whole.
    """
    job = cell.jobs.get(plan.job)
    if job is None or not is_up_to_date(job, plan):
        return PlanVerdict([], [Conflict(each, "the job has changed") for each in plan.placements])
    if plan.replaces is not None and (job := _replacing(cell, job, plan, plan.replaces)) is None:
        return PlanVerdict([], [Conflict(each, "the task cannot be replaced so") for each in plan.placements])
    job = job.as_seen_by(plan.placements[0].task) if plan.placements else job
    preempts = any(each.victims or each.awaits for each in plan.placements)
    if fault := _count_fault(job, plan) or (_victim_fault(cell, job, plan) if preempts else ""):
        return PlanVerdict([], [Conflict(each, fault) for each in plan.placements])
    leaving = (each for placement in plan.placements for each in (*placement.victims, *placement.awaits))
    gone = cell.occupants.these(leaving) if preempts else None
    by_machine: dict[str, list[Placement]] = {}
    faults: dict[str, str] = {}
    seen: set[int] = set()
    for placement in plan.placements:
        by_machine.setdefault(placement.machine, []).append(placement)
        if placement.task in seen or placement.task not in job.scheduling.waiting:
            faults[placement.machine] = f"task {placement.task} is not waiting for a place"
        elif placement.machine not in cell.machines:
            faults[placement.machine] = "there is no such machine"
        seen.add(placement.task)
    faults |= _machine_faults(cell, job, {name: each for name, each in by_machine.items() if name not in faults}, gone)
    if preempts and cell.external.place(job.spec) and not faults:
        faults |= _early_start_faults(cell, job, by_machine)
    # These rules depend on the order, so dropping one machine's placements can make others invalid.
    while broken := _domain_fault(cell, job, [each for each in plan.placements if each.machine not in faults]):
        faults |= broken
    if faults and (preempts or job.spec.gang):
        first = next(iter(faults))
        faults = dict.fromkeys(by_machine, f"on {first}, {faults[first]}") | faults
    return PlanVerdict(
        [each for each in plan.placements if each.machine not in faults],
        [Conflict(each, faults[each.machine]) for each in plan.placements if each.machine in faults],
    )


def is_up_to_date(job: JobState, plan: Plan) -> bool:
    """Return whether the plan is for the version that its tasks should get now, and the job is not stopped."""
    good = job.job.rollout.fallback if job.job.rollout and job.scheduling.on_fallback else None
    wanted = {good if each.task in job.scheduling.on_fallback else job.job.version for each in plan.placements}
    return not job.job.stopped and wanted <= {plan.version} and plan.version in (good, job.job.version)


def _replacing(cell: Cell, job: JobState, plan: Plan, assignment_id: int) -> JobState | None:
    """Return a view of the job for a retry, a move or an update in place, or None if that is not allowed."""
    if (old := job.assignments.get(assignment_id)) is None or len(plan.placements) != 1:
        return None
    if job.awaits_retry(old):
        return job.leaving(old)
    if plan.placements[0].machine != old.machine:
        return (
            (job.using_headroom() if plan.uses_headroom else job).leaving(old) if is_movable(cell, job, old) else None
        )
    return job.in_place_of(old) if job.may_swap(old) and plan.placements[0].awaits == (old.id,) else None


def _count_fault(job: JobState, plan: Plan) -> str:
    if job.spec.gang and len(plan.placements) not in (0, job.spec.replicas):
        return "a gang is placed whole or not at all"
    if (
        job.volumes
        and not job.spec.kind.one_per_machine
        and len(plan.placements) > 1
        and any(job.volume(each.task) for each in plan.placements)
    ):
        return "a task that has a volume is placed by a plan of its own"
    capped = plan.replaces is None and (job.job.awaiting or job.spec.parallelism)
    return f"only {job.placeable} of its tasks may start now" if capped and len(plan.placements) > job.placeable else ""


def _victim_fault(cell: Cell, job: JobState, plan: Plan) -> str:
    occupants, allowance, evicted = cell.occupants, PreemptionAllowance(cell, job.spec), set[int]()
    for placement in plan.placements:
        if not all(each in occupants.place_of for each in (*placement.victims, *placement.awaits)):
            return "a task that it would preempt or wait for has ended"
        places, named = [occupants.place_of[each] for each in placement.victims], set(placement.victims)
        victims, tiers = list(map(occupants.at, places)), list(map(occupants.tier_at, places))
        if len(named) < len(victims) or named & evicted or any(victim.stop for _, victim in victims):
            return "a victim is already leaving"
        gangs = {owner.key: owner for (owner, _), tier in zip(victims, tiers, strict=True) if tier.evicts > 1}
        if any(each.active and each.id not in named for gang in gangs.values() for each in gang.live()):
            return "a gang is preempted whole or not at all"
        machine = cell.machines.get(placement.machine)
        rivals = in_conflict(cell, job, machine.number) if machine else []
        in_the_way = {
            victim.job if victim.job in gangs else victim.id
            for _, victim in victims
            if victim.machine == placement.machine or victim.id in rivals
        }
        if any(victim.job not in in_the_way and victim.id not in in_the_way for _, victim in victims):
            return "a victim is not on the machine"
        if not allowance.admits(tiers):
            return "priorities, a budget or an error rate do not allow its victims"
        allowance.spend(tiers)
        evicted |= named
        going = evicted | {plan.replaces}
        if not all(each in going or occupants.at(occupants.place_of[each])[1].stop for each in placement.awaits):
            return "it counts on the room of a task that is not leaving"
        if not all(each in cell.residents.get(placement.machine, ()) or each in rivals for each in placement.awaits):
            return "it waits for a task on another machine"
        if not set(rivals) <= set(placement.awaits):
            return "an anti-affinity keeps it from a task that is not leaving"
    return ""


def _early_start_faults(cell: Cell, job: JobState, by_machine: dict[str, list[Placement]]) -> dict[str, str]:
    """Check that no task needs the room of a later placement's victims.

    A task starts as soon as the tasks that it waits for have left, and later victims may still be running then.
    """
    for name, placements in by_machine.items():
        for count, (placement, following) in enumerate(pairwise(placements), 1):
            if placement.awaits != following.awaits:
                gone = cell.occupants.these(placement.awaits)
                if _machine_faults(cell, job, {name: placements[:count]}, gone):
                    return {
                        name: f"task {placement.task} needs the room of a later placement's victims; name them earlier"
                    }
    return {}


def _domain_fault(cell: Cell, job: JobState, placements: list[Placement]) -> dict[str, str]:
    for rule in domain_rules(cell, job) if not job.spec.kind.one_per_machine else ():
        for placement in placements:
            if not rule.admits(row := cell.machines[placement.machine].number):
                return {placement.machine: refusal_text(Refusal(rule.name, 1, rule.detail), SEES_ALL)}
            rule.add(row)
    return {}


def _machine_faults(
    cell: Cell, job: JobState, by_machine: dict[str, list[Placement]], gone: Mask | None
) -> dict[str, str]:
    """Return why each machine cannot take its placements. `gone` marks the tasks that will have left."""
    records = [cell.machines[name] for name in by_machine]
    machines = Machines.of(cell.columns, np.array([each.number for each in records], np.intp), job.need)
    machines = machines if gone is None else cell.occupants.vacated(machines, gone, job.need)
    gpu_free = usable(cell, job, machines, gone).gpu_free if job.need.devices else machines.gpu_free
    everything = (each for placements in by_machine.values() for each in placements)
    is_plain = not (job.need.devices or job.spec.ports or any(each.gpus or each.ports for each in everything))
    faults = {}
    for position, (machine, room) in enumerate(
        zip(records, narrow(cell, job, machines, gone)[0].tolist(), strict=True)
    ):
        placements = by_machine[machine.name]
        if not room:
            fault = refusal_text(narrow(cell, job, machines[position : position + 1], gone)[1][0], SEES_ALL)
        elif room < len(placements):
            fault = f"it has room for {room} of these {len(placements)} tasks"
        elif job.spec.kind.one_per_machine and any(each.task != machine.number for each in placements):
            fault = "a system task belongs on its own machine"
        elif is_plain:
            continue
        else:
            fault = _device_fault(job, machine, gpu_free, position, placements) or _port_fault(
                cell, job, machine, placements
            )
        if fault:
            faults[machine.name] = fault
    return faults


def _device_fault(job: JobState, machine: Machine, gpu_free: Ints, position: int, placements: list[Placement]) -> str:
    need = job.need
    taken: dict[int, int] = {}
    for placement in placements:
        if not need.devices == len(placement.gpus) == len(set(placement.gpus)):
            return f"the task needs {need.devices} different devices"
        for device in placement.gpus:
            taken[device] = taken.get(device, 0) + need.share_of(machine.spec.gpu_memory_bytes)
    for device, share in taken.items():
        if not 0 <= device < machine.spec.gpus or share > gpu_free[position, device]:
            return f"GPU {device} has no room"
    return ""


def _port_fault(cell: Cell, job: JobState, machine: Machine, placements: list[Placement]) -> str:
    wanted = job.spec.ports
    taken: set[int] = set()
    held: Collection[int] = cell.columns.ports_taken[machine.number]
    if wanted and (leaving := {cell.occupants.place_of[each] for placement in placements for each in placement.awaits}):
        held = cell.occupants.ports_kept(machine.number, leaving)
    for placement in placements:
        if len(placement.ports) != len(wanted):
            return f"the task needs {len(wanted)} ports"
        for name, port in zip(sorted(wanted), placement.ports, strict=True):
            fixed = wanted[name].host
            if port != fixed if fixed else port not in machine.spec.port_range:
                return f"{port} cannot serve as the port {name}"
            if port in taken or port in held:
                return f"port {port} is taken"
            taken.add(port)
    return ""
