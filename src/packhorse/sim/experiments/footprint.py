"""Measures a captured cell as it is, and extracts the work that a repacked cell would have to hold."""

from msgspec import Struct, structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.need import WHOLE_DEVICE, Dimension
from packhorse.model.job import BUILT_IN_SCHEDULER, Job, Purchase
from packhorse.model.machine import Machine, MachineSpec, MachineState
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.model.sizing import Sizing
from packhorse.scheduler.stranding import stranded


class Capacity(Struct, frozen=True):
    """Total amounts of CPU, memory and GPU."""

    cpu_milli: int
    memory_bytes: int
    gpu_milli: int

    @classmethod
    def of(cls, machines: list[MachineSpec]) -> "Capacity":
        return cls(
            sum(each.cpu_milli for each in machines),
            sum(each.memory_bytes for each in machines),
            sum(each.gpus for each in machines) * WHOLE_GPU_MILLI,
        )


class Footprint(Struct, frozen=True, kw_only=True):
    """How many machines and how much room a cell uses today."""

    machines: int
    in_service: int  # ready, and neither cordoned nor draining
    in_use: int  # running more than system tasks
    tasks: int  # running or waiting, apart from system tasks
    waiting: int
    system_tasks: int
    capacity: Capacity
    requested: Capacity
    stranded: Capacity  # on the machines that are ready


def footprint(cell: Cell) -> Footprint:
    machines = [each for each in cell.machines.values() if not (each.removed or each.agentless)]
    active = [each for machine in machines for each in cell.residents[machine.name].values() if each.active]
    asked = [cell.jobs[each.job].specs[each.version].resources for each in active]
    work = [each for each in active if not cell.jobs[each.job].spec.kind.one_per_machine]
    wanted = [(job, _tasks(job)) for job in cell.jobs.values() if not job.spec.kind.one_per_machine]
    lost = stranded(cell, cell.columns.ready.nonzero()[0]).sum(axis=0).tolist()
    return Footprint(
        machines=len(machines),
        in_service=sum(map(is_in_service, machines)),
        in_use=len({each.machine for each in work}),
        tasks=sum(tasks for _, tasks in wanted),
        waiting=sum(max(tasks - job.active, 0) for job, tasks in wanted),
        system_tasks=len(active) - len(work),
        capacity=Capacity.of([each.spec for each in machines]),
        requested=Capacity(*(sum(getattr(each, name) for each in asked) for name in Capacity.__struct_fields__)),
        stranded=Capacity(
            round(lost[Dimension.CPU]), round(lost[Dimension.MEMORY]), round(lost[-1] * WHOLE_GPU_MILLI / WHOLE_DEVICE)
        ),
    )


def is_in_service(machine: Machine) -> bool:
    closed = machine.cordoned or machine.draining or machine.is_faulty
    return machine.state is MachineState.READY and not (closed or machine.agentless)


def work_of(cell: Cell) -> list[Job]:
    """Return each job at its present size, with no volume, booking or reserved room, and with preemption turned off."""
    return [_detached(job.job, tasks) for job in cell.jobs.values() if (tasks := _tasks(job))]


def _tasks(job: JobState) -> int:
    """Return how many tasks the job wants to have running now."""
    if job.job.stopped or job.job.awaiting or job.spec.placed_only:
        return 0
    left = job.spec.replicas - len(job.results)
    return min(left, job.spec.parallelism or left)


def _detached(job: Job, tasks: int) -> Job:
    spec = structs.replace(
        job.spec,
        replicas=tasks,
        parallelism=None,
        volumes={},
        purchase=Purchase.ON_DEMAND,
        sizing=Sizing.OBSERVED if job.spec.is_observed else Sizing.DECLARED,
        scheduler=BUILT_IN_SCHEDULER,
        preemption=structs.replace(job.spec.preemption, evict_others=False),
    )
    return structs.replace(job, spec=spec, skipped=(), avoided=(), booking=None, rollout=None)
