"""The invariants of placement. Most are computed naively from the records, independently of the cell's columns."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.charge import can_move, charge_of
from packhorse.cell.job_state import JobState
from packhorse.cell.need import FIRM, WHOLE_DEVICE, Dimension
from packhorse.control.placement.placing import batches_of
from packhorse.model.attempt import Assignment
from packhorse.model.job import Kind, Purchase, Resources
from packhorse.model.machine import Machine, MachineSpec, MachineState
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.rules import Mode
from packhorse.model.taint import Effect
from packhorse.model.usage import Loans
from packhorse.scheduler.engine import Engine, explain
from packhorse.scheduler.filters import equivalence_class
from packhorse.scheduler.static_filters import eligible

_AMOUNTS = ("disk_bytes", "network_bps")
_CPU = (Dimension.CPU, Dimension.FIRM_CPU)


class BrokenInvariantError(Exception):
    """An invariant does not hold. The message says which."""


def require(holds: object, what: str) -> None:
    if not holds:
        raise BrokenInvariantError(what)


def check_fit(machine: MachineSpec, requests: list[Resources], amounts: Iterable[str] = _AMOUNTS) -> None:
    for amount in amounts:
        used = sum(getattr(each, amount) for each in requests)
        require(used <= getattr(machine, amount), f"{machine.name} is over its {amount}")


def _holders(cell: Cell, name: str) -> list[Assignment]:
    """Return the assignments that hold room on a machine. A leaving task whose room was given away does not count."""
    everyone = cell.residents[name].values()
    awaited = {leaving for each in everyone for leaving in each.awaits}
    return [each for each in everyone if each.active or (each.id not in awaited and not each.awaits)]


def _left(cell: Cell, name: str, tasks: Iterable[Assignment]) -> list[int]:
    """Return the CPU and memory that these tasks leave free: first by their reservations, then by firm charges."""
    spec, loans = cell.machines[name].spec, cell.loans.get(name, Loans(name))
    margin, firm_margin = (cell.margins.of(cell.machines[name].number, task) for task in _CPU)
    left = [
        spec.cpu_milli - margin,
        spec.memory_bytes - loans.excess_bytes,
        spec.cpu_milli - firm_margin,
        spec.memory_bytes,
    ]
    for task in tasks:
        job = cell.jobs[task.job]
        charge = charge_of(job.job, job.specs[task.version], task.version)
        if task.lease and task.lease.idle and (terms := job.specs[task.version].slots):
            charge = charge._replace(cpu_milli=math.ceil(charge.cpu_milli * terms.busy_percent / 100))
        kept = map(min, charge, loans.reservations.get(task.id, charge))
        firm = (
            charge
            if job.spec.priority >= PRODUCTION_PRIORITY
            else (0, 0 if can_move(job.job, job.specs[task.version]) else charge.memory_bytes)
        )
        left = [room - taken for room, taken in zip(left, (*kept, *firm), strict=True)]
    return left


def residents(cell: Cell) -> Iterator[Assignment]:
    return (each for on_machine in cell.residents.values() for each in on_machine.values())


def is_external(cell: Cell, assignment: Assignment) -> bool:
    """Return whether an external scheduler or a lease request made the assignment, outside the master's own steps."""
    return bool(assignment.lease) or cell.external.place(cell.jobs[assignment.job].spec)


def check_new(cell: Cell, assignment: Assignment, machine: Machine) -> None:
    """Check an assignment that has just been made.

    `machine` is the machine's record at that moment, because a later event in the same commit may change it.
    """
    require(
        machine.state is MachineState.READY and not (machine.draining or machine.cordoned or machine.is_faulty),
        f"{assignment.job}/{assignment.task} on {machine.name}: it takes no tasks",
    )
    check_placement(cell, assignment)
    check_neighbours(cell, assignment)
    check_room(cell, assignment)


def check_room(cell: Cell, assignment: Assignment) -> None:
    """Check that a new assignment has room. This holds only when it is made, since use can grow afterwards."""
    job = cell.jobs[assignment.job]
    holders = [each for each in _holders(cell, assignment.machine) if each.id <= assignment.id]
    if any(each.id in assignment.awaits for each in job.of_task(assignment.task)):  # it may be an update in place
        return
    left = _left(cell, assignment.machine, holders)
    for each in holders if job.spec.purchase is Purchase.RESERVED else ():
        above = cell.jobs[each.job].needs[each.version].above_request or (0, 0)
        left = [room + grown for room, grown in zip(left, (*above, *above), strict=True)]
    require(min(left[:2]) >= 0, f"{assignment.machine} is over its CPU or memory")
    left[2:] = (left[2:] + cell.columns.shared(np.array([cell.row(assignment)]))[0]).tolist()
    needs_firm_room = job.spec.priority >= PRODUCTION_PRIORITY and not job.needs[assignment.version].fits_by_peak
    require(
        min(left[2:]) >= 0 or not needs_firm_room, f"{assignment.job} relies on room that {assignment.machine} lends"
    )


def check_move(cell: Cell, assignment: Assignment) -> None:
    """Check that a move by rebalancing was allowed, and stays within the job's surge or unavailability limit."""
    job = cell.jobs[assignment.job]
    spec, copies = job.spec, Counter(each.task for each in job.live() if not cell.given_up(each))
    require(not (spec.stateful or spec.volumes or spec.gang), f"{job.key} was moved, though it cannot be")
    require(spec.movable or spec.kind is Kind.SERVICE, f"{job.key} was moved, though it cannot resume")
    update, tasks = spec.update, spec.replicas
    allowed = max(update.unavailable(tasks) or 0, 1) if assignment.withheld else update.surge(tasks)
    require(sum(each > 1 for each in copies.values()) <= allowed, f"{job.key} is moved beyond its allowance")


def check_machine(cell: Cell, name: str) -> None:
    """Check that nothing on a machine is given out twice, and that the columns match the records."""
    machine, everyone, holders = cell.machines[name], cell.residents[name].values(), _holders(cell, name)
    spec, requests = machine.spec, [cell.jobs[each.job].specs[each.version].resources for each in holders]
    check_fit(spec, requests)
    held = [cell.jobs[each.job].specs[each.version].resources for each in everyone]
    free = [getattr(spec, amount) - sum(getattr(each, amount) for each in held) for amount in _AMOUNTS]
    cpu, memory, *firm = _left(cell, name, everyone)
    shown = cell.columns.free[machine.number].tolist()
    shown = shown[: Dimension.PORTS] + shown[FIRM]
    require(shown == [cpu, memory, *free, *firm], f"the columns are wrong about {name}")
    work = sum(not cell.jobs[each.job].specs[each.version].kind.one_per_machine for each in everyone)
    require(cell.columns.tasks[machine.number] == work, f"the columns are wrong about how many tasks {name} has")
    loans = cell.loans.get(name, Loans(name)).reservations
    charges = {each.id: cell.jobs[each.job].needs[each.version].charge for each in everyone if each.id in loans}
    lent = [sum(max(charge[at] - loans[each][at], 0) for each, charge in charges.items()) for at in (0, 1)]
    require(cell.columns.lent[machine.number].tolist() == lent, f"the columns are wrong about what {name} lends")
    ports = [port for each in holders for port in each.ports]
    require(len(ports) == len(set(ports)), f"a port of {name} is given out twice")
    shares, custom = Counter[int](), Counter[str]()
    for assignment, asked in zip(holders, requests, strict=True):
        by_memory = asked.gpu_memory_bytes * WHOLE_DEVICE / (spec.gpu_memory_bytes or 1)
        shares.update(dict.fromkeys(assignment.gpus, int(max(min(asked.gpu_milli * 1000, WHOLE_DEVICE), by_memory))))
        custom.update(dict(asked.custom))
    require(
        all(device < spec.gpus and share <= WHOLE_DEVICE for device, share in shares.items()),
        f"a GPU of {name} is overfull",
    )
    require(custom <= Counter(spec.custom), f"{name} is over a custom resource")


def _in_its_version(cell: Cell, assignment: Assignment) -> JobState:
    job = cell.jobs[assignment.job]
    return job.fallback() if assignment.version in job.approved else job


def _is_returning(job: JobState, assignment: Assignment) -> bool:
    """Return whether the task is going back to a volume that an earlier assignment created."""
    return (volume := job.volume(assignment.task)) is not None and volume.id != assignment.id


def check_placement(cell: Cell, assignment: Assignment) -> None:
    """Check a new assignment against its job's hard rules about machines."""
    job, machine = _in_its_version(cell, assignment), cell.machines[assignment.machine]
    spec, attributes = job.specs[assignment.version], machine.spec.attributes()
    where = f"{job.key}/{assignment.task} on {machine.name}"
    require(machine.spec.dedicated_to in ("", spec.namespace), f"{where}: it is another namespace's")
    require(machine.bound_to in ("", spec.namespace) or spec.placed_only, f"{where}: it serves another namespace")
    for constraint in spec.constraints:
        require(
            any(test.passes(attributes.get(test.key)) for test in constraint.any_of), f"{where} breaks {constraint}"
        )
    for taint in machine.all_taints:
        require(taint.effect is Effect.AVOID or taint.tolerated_by(spec.tolerations), f"{where} ignores {taint}")
    volume = job.volume(assignment.task)
    require(not spec.volumes or (volume and volume.machine == machine.name), f"{where} is away from its volume")
    if spec.max_per_machine and not _is_returning(job, assignment):
        there = [each for each in cell.residents[machine.name].values() if each.job == job.key and each.active]
        staying = sum(each.version in job.current and each.moving_since is None for each in there)
        require(staying <= spec.max_per_machine, f"{where} is one too many")
    serving = [each for each in job.of_task(assignment.task) if each.active and each.version in job.current]
    movable = [each for each in serving if not cell.machines[each.machine].draining and each.moving_since is None]
    # The copy that it replaces on a lost machine may not be stopped until the master's next step.
    movable = [each for each in movable if not cell.given_up(each)]
    require(len(movable) <= 1, f"{where} is placed twice")


def check_neighbours(cell: Cell, assignment: Assignment) -> None:
    """Check a new assignment against its job's hard rules about other tasks: spread, together and anti-affinity."""
    job, where = _in_its_version(cell, assignment), f"{assignment.job}/{assignment.task} on {assignment.machine}"
    spec = job.spec if assignment.version == job.job.version else job.specs[assignment.version]

    def domain(each: Assignment, key: str) -> object:
        facts = cell.machines[each.machine].spec.attributes()
        return facts.get(key) and (facts[key], facts.get("zone") if key == "rack" else None)

    def counts(each: Assignment) -> bool:
        machine = cell.machines[each.machine]
        return (
            each.active
            and each.moving_since is None
            and each.version in job.current
            and machine.state is not MachineState.LOST
            and not machine.draining
        )

    if spec.spread.host is Mode.REQUIRE and spec.replicas > 1 and not _is_returning(job, assignment):
        there = sum(each.job == job.key and counts(each) for each in cell.residents[assignment.machine].values())
        require((there - 1) * eligible(cell, job).sum() < spec.replicas, f"{where} breaks host spread")
    if spec.together.mode is Mode.REQUIRE and not _is_returning(job, assignment):
        earlier = {
            domain(each, spec.together.within) for each in job.live() if counts(each) and each.id < assignment.id
        }
        require(not earlier or domain(assignment, spec.together.within) in earlier, f"{where} is apart from the rest")
    for rule in (rule for rule in spec.anti_affinity if rule.weight is None and domain(assignment, rule.within)):
        for other in (
            other for other in cell.jobs.values() if other.key != job.key and other.key.namespace == spec.namespace
        ):
            for each in other.live():
                present = cell.machines[each.machine].state is not MachineState.LOST
                present &= not any(a.withheld and b.id in a.awaits for a, b in ((assignment, each), (each, assignment)))
                near = present and domain(each, rule.within) == domain(assignment, rule.within)
                require(not (near and rule.selects(other.specs[each.version].labels)), f"{where} is beside {other.key}")


def check_no_waiting_job_fits(cell: Cell) -> None:
    """Check, when the master is idle, that no waiting job fits. A missed wake-up would leave it parked for ever."""
    for job in (
        job for job in cell.jobs.values() if job.scheduling.waiting and not (job.placeable or job.job.awaiting)
    ):
        running = sum(not cell.given_up(each) or bool(job.volume(each.task)) for each in job.live())
        require(running >= (job.spec.parallelism or math.inf), f"{job.key} is held below its parallelism")
    for job in _first_of_each_class(cell):
        require(not would_fit(cell, job), f"{job.key} waits, but would fit")


def would_fit(cell: Cell, job: JobState) -> bool:
    """Return whether a waiting task of the job fits in free room. The answer for a gang is always False."""
    each_alone = job.spec.kind.one_per_machine or job.volumes
    tasks = job.scheduling.waiting if each_alone else [next(iter(group)) for group in job.waiting_by_version() if group]
    funnels = (explain(cell, job, task) for task in tasks)
    return not job.spec.gang and any(sum(each.removed for each in it.refusals) < it.examined for it in funnels)


def check_no_plan_is_left(cell: Cell, engine: Engine) -> None:
    """Check that no waiting job could be placed, even as a gang or by preempting. This is slow, so it runs seldom."""
    for job in _first_of_each_class(cell):
        placements = engine.plan(cell, job, next(batches_of(job, len(job.scheduling.waiting)))).placements
        # A plan that only waits for leaving tasks is no fault, because the job is woken when their room is free.
        placeable = any(each.victims for each in placements) or (
            placements and not any(each.awaits for each in placements)
        )
        require(not placeable, f"{job.key} waits, but could be placed")


def _first_of_each_class(cell: Cell) -> list[JobState]:
    ours = (job for job in cell.jobs.values() if not cell.external.place(job.spec))
    waiting = (job for job in ours if job.placeable and "error" not in job.scheduling.causes.values())
    latest_first = sorted(waiting, key=lambda job: -job.job.arrival)
    return list({equivalence_class(job): job for job in latest_first}.values())
