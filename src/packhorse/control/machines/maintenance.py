"""Applies an operator's requests about machines: drains, cordons, taints and removal."""

from msgspec import structs

from packhorse.control.transaction.context import RuleContext
from packhorse.model.access import machine_subject
from packhorse.model.attempt import StopCause
from packhorse.model.change import CredentialRevoked
from packhorse.model.event import Cordon, Drain, RefusedError, Retaint
from packhorse.model.machine import MAX_LABELS, MachineState


class Drains:
    """Starts and ends drains, and enforces their deadlines. Until then, the reconcilers move the tasks."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._timed = {name: None for name, machine in ctx.cell.machines.items() if machine.drain_by is not None}

    def drain(self, request: Drain) -> None:
        cell = self._ctx.cell
        drain_by = cell.now_s + request.deadline_s if request.draining and request.deadline_s is not None else None
        for machine in [cell.machine(name) for name in request.machines]:
            self._ctx.updates.put_machine(structs.replace(machine, draining=request.draining, drain_by=drain_by))
            self._timed[machine.name] = None
        self.tick()

    def tick(self) -> None:
        """Stop all but the system tasks on each machine whose deadline has come, whatever their jobs' allowance."""
        cell = self._ctx.cell
        for name in list(self._timed):
            if (drain_by := cell.machines[name].drain_by) is None or drain_by <= cell.now_s:
                del self._timed[name]
                for assignment in list(cell.residents[name].values()) if drain_by is not None else ():
                    if assignment.active and not cell.jobs[assignment.job].spec.kind.one_per_machine:
                        self._ctx.assignments.stop(assignment, StopCause.DRAIN_DEADLINE)
                        self._ctx.wakeups.revisit(assignment.job)


def cordon(ctx: RuleContext, request: Cordon) -> None:
    for machine in [ctx.cell.machine(name) for name in request.machines]:
        ctx.updates.put_machine(structs.replace(machine, cordoned=request.cordoned))


def retaint(ctx: RuleContext, request: Retaint) -> None:
    machine = ctx.cell.machine(request.machine)
    for taint in machine.spec.taints:
        if taint.key in request.remove_keys:
            raise RefusedError(f"the agent of {machine.name} declares {taint}; restart it without that --taint")
    taints = {each.key: each for each in (*machine.taints, *request.add) if each.key not in request.remove_keys}
    if len(taints) > MAX_LABELS:
        raise RefusedError(f"a machine has at most {MAX_LABELS} taints")
    ctx.updates.put_machine(structs.replace(machine, taints=tuple(taints.values())))


def remove(ctx: RuleContext, name: str) -> None:
    """Retire a machine. It keeps its row, since system tasks are numbered by row, and reuses it if the name returns."""
    cell, machine = ctx.cell, ctx.cell.machine(name)
    work = sum(not cell.jobs[each.job].spec.kind.one_per_machine for each in cell.residents[name].values())
    if work and machine.state is not MachineState.LOST:
        raise RefusedError(f"{name} still has tasks; drain it first, or wait until it counts as lost")
    clean = {"draining": False, "drain_by": None, "cordoned": False, "taints": (), "flapping": False}
    ctx.updates.put_machine(structs.replace(machine, state=MachineState.LOST, removed=True, quarantine=None, **clean))
    for assignment in list(cell.residents[name].values()):
        ctx.assignments.stop(assignment, assignment.stop or StopCause.MACHINE_LOST)
    ctx.assignments.confirm_gone(name, cell.orphans.get(name, ()))
    if machine_subject(name) in cell.credentials:
        ctx.log.record(CredentialRevoked(machine_subject(name)))
