"""Decides which agent may act under a machine's name."""

from packhorse.cell.cell import Cell
from packhorse.control.transaction.context import RuleContext
from packhorse.model.access import Credential, machine_subject
from packhorse.model.event import Enrol, RefusedError
from packhorse.model.machine import MachineSpec, MachineState


def enrol(ctx: RuleContext, request: Enrol) -> None:
    """Accept a machine's credential. The join token alone cannot take over the name of a machine that is not lost."""
    subject, holder = machine_subject(request.machine), ctx.cell.holders.get(request.digest)
    if holder and holder.subject == subject:
        return
    if holder is not None:
        raise RefusedError("that credential belongs to another machine; give the agent a directory of its own")
    _check_vacant(ctx.cell, request.machine, "choose another with --name")
    ctx.log.record(Credential(subject=subject, digest=request.digest))


def check_claim(cell: Cell, spec: MachineSpec) -> None:
    """Refuse an agent that has the machine's credential but is another installation, unless the name is free.

    The credential alone proves too little, because it is copied along with a directory or a disk image.
    """
    known = cell.machines.get(spec.name)
    if known and (known.agentless or known.spec.installation not in ("", spec.installation)):
        _check_vacant(
            cell, spec.name, "this agent's directory is a copy of its own, so join with a new --dir and --name"
        )


def _check_vacant(cell: Cell, name: str, advice: str) -> None:
    """Raise RefusedError unless a new agent may take the name."""
    if name in cell.machines and cell.machines[name].agentless and not cell.machines[name].removed:
        raise RefusedError(f"{name} is a host that was registered without an agent; {advice}, or retire it first")
    if name in cell.machines and cell.machines[name].state is not MachineState.LOST:
        raise RefusedError(
            f"the cell already has a machine named {name}; {advice}, or try again when the old one counts as lost"
        )
    if any(cell.jobs[each.job].spec.at_most_once for each in cell.residents.get(name, {}).values()):
        raise RefusedError(
            f"the lost machine {name} may still be running at_most_once tasks; once it is surely off, "
            f"run `packhorse retire {name}`"
        )
