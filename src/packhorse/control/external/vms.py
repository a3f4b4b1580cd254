"""Places virtual machines on hosts that have no agent. The operator's own VM manager runs them.

A group of VMs is a service. The VM manager's reports take the place of an agent's, and all other rules are the same as
for any service.
"""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.admission import job_requests
from packhorse.control.external.completion import completed
from packhorse.control.placement.verify import verify
from packhorse.control.rebalancing.mover import Mover
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import Assignment, Phase, StopCause
from packhorse.model.constraint import Constraint
from packhorse.model.event import NotFoundError, RefusedError, Stop
from packhorse.model.external import MigrateVm, RegisterHosts, ReleaseVm, ReportVm, VmNews
from packhorse.model.job import BUILT_IN_SCHEDULER, JobKey
from packhorse.model.machine import Machine, MachineState
from packhorse.model.move import Move
from packhorse.model.plan import Placement, Plan
from packhorse.model.viewer import SEES_ALL
from packhorse.scheduler.engine import Engine, explain
from packhorse.scheduler.reasons import funnel_text


def register(ctx: RuleContext, request: RegisterHosts) -> None:
    """Add or update hosts. Registering a lost host brings it back, and confirms that it runs no orphans."""
    machines = ctx.cell.machines
    for spec in request.hosts:
        if (known := machines.get(spec.name)) and not (known.agentless or known.removed):
            raise RefusedError(f"{spec.name} is a machine that has an agent; choose another name, or retire it first")
    for spec in request.hosts:
        known = machines.get(spec.name) or Machine(spec=spec, number=len(machines))
        back = {"state": MachineState.READY, "silent_for_s": 0.0, "removed": False, "agentless": True}
        ctx.updates.put_machine(structs.replace(known, spec=structs.replace(spec, drivers=()), **back))
        ctx.assignments.confirm_gone(spec.name, ctx.cell.orphans.get(spec.name, ()))


def group_of(cell: Cell, key: JobKey) -> JobState:
    if not (job := cell.job(key)).spec.vm:
        raise NotFoundError(f"{key} is a job, and no group of VMs")
    return job


def places_of(group: JobState, task: int) -> list[Assignment]:
    """Return the VM's live assignments, oldest first. A VM that is being migrated has two."""
    places = [each for each in group.of_task(task) if each.live]
    if not places and (group.job.stopped or not group.has_index(task)):
        raise NotFoundError(f"{group.key} has no VM {task}")
    return places


def has_room(cell: Cell, place: Assignment) -> bool:
    """Return whether every assignment that this one waits for has left its host."""
    return not (place.withheld or any(each in cell.residents[place.machine] for each in place.awaits))


def report(ctx: RuleContext, event: ReportVm) -> None:
    """Apply a report that a VM is running on a host, has migrated to it or has left it. A repeat changes nothing."""
    places = places_of(group_of(ctx.cell, event.job), event.task)
    here = next((each for each in places if each.machine == event.host), None)
    if event.news is VmNews.VACATED:
        if here:
            ctx.assignments.vacate(here, here.stop)
        return
    if here is None:
        where = " and ".join(each.machine for each in places) or "no host yet"
        raise RefusedError(
            f"{event.job}/{event.task} has a place on {where}, not on {event.host}; ask to migrate it first"
        )
    if not has_room(ctx.cell, here):
        raise RefusedError(f"{event.job}/{event.task} must wait for others to leave {event.host}; report those first")
    if here.progress.phase is not Phase.RUNNING:
        ctx.assignments.advance(here, structs.replace(here.progress, phase=Phase.RUNNING, healthy=True))
    for old in places[: places.index(here)] if event.news is VmNews.MIGRATED else ():
        drained = ctx.cell.machines[old.machine].draining
        ctx.assignments.vacate(old, old.stop or (StopCause.DRAINED if drained else StopCause.MIGRATED))


def release(ctx: RuleContext, request: ReleaseVm) -> None:
    """Remove one VM from its group, and free its room."""
    group = group_of(ctx.cell, request.job)
    places = places_of(group, request.task)
    if not group.job.stopped and group.has_index(request.task):
        job_requests.leave_out(ctx, group, request.task)
    for place in places:
        ctx.assignments.vacate(place, place.stop or StopCause.RELEASED)
    if not group.spec.replicas:  # a stopped job is eventually removed
        job_requests.stop(ctx, Stop(group.key))


def migrate(ctx: RuleContext, request: MigrateVm, engine: Engine, mover: Mover) -> None:
    """Give a VM a second place. It keeps the first until it is reported to have migrated."""
    cell, name = ctx.cell, f"{request.job}/{request.task}"
    places = places_of(group := group_of(cell, request.job), request.task)
    if len(places) != 1 or not (places[0].active and places[0].progress.healthy):
        raise RefusedError(f"{name} is not simply running; first do what its `action` says")
    if not group.spec.may_move:
        raise RefusedError(f"{name} may not be moved: it has movable: false, or an outside scheduler")
    old = places[0]
    target = cell.machine(request.to).name if request.to else _best_other_host(cell, group, old, engine)
    if target == old.machine:
        raise RefusedError(f"{name} is on {target} already")
    placements = completed(cell, group, [Placement(old.task, target)])
    plan = Plan(
        job=group.key,
        version=group.job.version,
        scheduler=BUILT_IN_SCHEDULER,
        policy="",
        placements=placements,
        replaces=old.id,
    )
    if conflicts := verify(cell, plan).conflicts:
        raise RefusedError(f"{name} cannot go to {target}: {conflicts[0].reason}")
    move = Move(group.key, old.task, old.id, old.machine, placements[0].machine, placements[0].gpus, None)
    mover.start(group, old, move, overlap=True)


def _best_other_host(cell: Cell, group: JobState, old: Assignment, engine: Engine) -> str:
    view, elsewhere = group.leaving(old), Constraint.parse(f"machine != {old.machine}")
    no_eviction = structs.replace(group.spec.preemption, evict_others=False)
    spec = structs.replace(group.spec, constraints=(*group.spec.constraints, elsewhere), preemption=no_eviction)
    view.job = structs.replace(group.job, spec=spec)
    if placements := engine.plan(cell, view, [old.task]).placements:
        return placements[0].machine
    funnel = structs.replace(explain(cell, view, old.task), obstacle=None)
    raise RefusedError(f"no other host will do for {group.key}/{old.task}, as {funnel_text(funnel, SEES_ALL)}")
