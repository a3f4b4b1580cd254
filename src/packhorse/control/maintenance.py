"""What an operator says about machines: drains and taints."""

from msgspec import structs

from packhorse.control.journal import Journal
from packhorse.model.event import Drain, RefusedError, Retaint
from packhorse.model.machine import MAX_LABELS


def drain(journal: Journal, request: Drain) -> None:
    for machine in [journal.cell.machine(name) for name in request.machines]:
        journal.put_machine(structs.replace(machine, draining=request.draining))


def retaint(journal: Journal, request: Retaint) -> None:
    machine = journal.cell.machine(request.machine)
    for taint in machine.spec.taints:
        if taint.key in request.remove_keys:
            raise RefusedError(f"the agent of {machine.name} declares {taint}; restart it without that --taint")
    taints = {each.key: each for each in (*machine.taints, *request.add) if each.key not in request.remove_keys}
    if len(taints) > MAX_LABELS:
        raise RefusedError(f"a machine has at most {MAX_LABELS} taints")
    journal.put_machine(structs.replace(machine, taints=tuple(taints.values())))
