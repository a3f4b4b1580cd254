"""Implements `machines`, `drain`, `cordon`, `abandon`, `retire` and `taint`."""

import sys
from itertools import chain

import click

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import cores, say, show, show_change, show_json, show_table, size
from packhorse.client import Amounts, Client, MachineStatus, Size, poll
from packhorse.model.names import some
from packhorse.model.quantities import GIB, format_thousandths
from packhorse.model.taint import Taint

_LINES_AT_ONCE = 10
_POLL_S = 0.5
_names = click.argument("names", metavar="MACHINE...", nargs=-1, required=True)


@click.command()
@options.as_json
def machines(as_json: bool) -> None:
    """Show each machine, with its free, lent, used and stranded resources.

    Stranded resources are free, but the cell's usual tasks could not use them.
    """
    with Client.from_environment() as cell:
        found = cell.machines()
    if as_json:
        show_json(found)
    elif found:
        show_machines(found)
    else:
        say("There are no machines. Start `packhorse agent` on one.")


@click.command()
@_names
@click.option(
    "--deadline",
    type=options.DURATION,
    help="Stop the remaining tasks after this long, even if their jobs do not allow it. By default there is no "
    "deadline.",
)
@click.option("--undo", is_flag=True, help="End the drain, so that the machines take tasks again.")
@click.option("--wait", is_flag=True, help="Wait until only system tasks are left on the machines.")
@options.timeout
@options.as_json
def drain(
    names: tuple[str, ...], deadline: float | None, undo: bool, wait: bool, timeout: float | None, as_json: bool
) -> None:
    """Move the services off each MACHINE, and place no new tasks there.

    A task's replacement starts before the task stops. Batch tasks finish where they are.
    """
    if undo and deadline is not None:
        raise click.UsageError("--undo takes no --deadline")
    with Client.from_environment() as cell:
        found = cell.drain(*names, undo=undo, deadline_s=deadline)
        if wait or timeout is not None:
            found = _wait_for_drain(cell, found, timeout)
    (show_json if as_json else show_machines)(found)
    if (wait or timeout is not None) and _blockers(found):
        sys.exit(1)


def _wait_for_drain(cell: Client, found: list[MachineStatus], timeout_s: float | None) -> list[MachineStatus]:
    """Report what holds up the drain until it ends or the time is up, and return the machines' latest status."""
    names = [machine.name for machine in found]
    announced = set[str]()
    for latest in chain([found], poll(lambda: cell.machines(*names), every_s=_POLL_S, timeout_s=timeout_s)):
        if not (lines := _blockers(latest)):
            break
        new = [line for line in lines if line not in announced]
        for line in new[:_LINES_AT_ONCE]:
            say(line)
        if len(new) > _LINES_AT_ONCE:
            waiting = sum(bool(machine.drain_waits_for) for machine in latest)
            say(f"and more; {waiting:,} of {len(names):,} machines still have tasks")
        announced = set(lines).difference(new[_LINES_AT_ONCE:])
    return latest


def _blockers(found: list[MachineStatus]) -> list[str]:
    return [f"{machine.name} waits for {line}" for machine in found for line in machine.drain_waits_for]


@click.command()
@_names
@click.option("--undo", is_flag=True, help="Remove the cordon, so that the machines take tasks again.")
@options.as_json
def cordon(names: tuple[str, ...], undo: bool, as_json: bool) -> None:
    """Place no new tasks on each MACHINE.

    The tasks that already run there stay.
    """
    with Client.from_environment() as cell:
        (show_json if as_json else show_machines)(cell.cordon(*names, undo=undo))


@click.command()
@_names
@options.as_json
def abandon(names: tuple[str, ...], as_json: bool) -> None:
    """Mark each silent MACHINE as lost now, so that its tasks are replaced.

    The tasks of `at_most_once` jobs are not replaced until you run `packhorse retire`.
    """
    with Client.from_environment() as cell:
        (show_json if as_json else show_machines)(cell.abandon(*names))


@click.command()
@click.argument("machine")
@options.as_json
def retire(machine: str, as_json: bool) -> None:
    """Remove a drained or lost MACHINE from the cell.

    The machine's agent exits. Run `packhorse agent --stop-tasks` on the machine to end its system tasks.
    """
    with Client.from_environment() as cell:
        cell.remove_machine(machine)
    show_change(machine, "removed", as_json)


@click.command()
@click.argument("machine")
@click.argument("taints", metavar="[KEY[=VALUE][:EFFECT]]...", nargs=-1, type=options.TAINT)
@click.option(
    "--remove",
    multiple=True,
    type=options.TAINT,
    metavar="KEY",
    help="Remove the taint that has this key. Repeat the option for several.",
)
@options.as_json
def taint(machine: str, taints: tuple[Taint, ...], remove: tuple[Taint, ...], as_json: bool) -> None:
    """Add taints to MACHINE, or remove them.

    A taint is written KEY[=VALUE][:EFFECT]. EFFECT applies to jobs that do not tolerate the taint. With `avoid`, they
    use the machine only if no other fits. With `block`, which is the default, they get no new tasks there. With
    `evict`, their running tasks are also stopped and placed again.
    """
    with Client.from_environment() as cell:
        found = cell.taint(machine, *map(str, taints), remove=[each.key for each in remove])
    if as_json:
        show_json(found)
    else:
        show_machines([found])


def show_machines(found: list[MachineStatus]) -> None:
    """Print a table of machines, followed by what holds up their drains and by their warnings."""
    headings = (
        "machine",
        "state",
        "zone",
        "rack",
        "tasks",
        "free cpu",
        "free memory",
        "free disk",
        "free gpu",
        "free for production",
        "lent",
        "used",
        "stranded",
        "limits",
        "isolation",
        "agent",
        "labels",
    )
    # If nothing is lent, production has the same free room as the other bands, so its column is left out.
    lends = any(each.lent not in (None, Size(0, 0)) for each in found)
    show_table(headings, (_row(each, lends=lends) for each in found))
    for line in _blockers(found):
        show(line)
    warned: dict[str, list[str]] = {}
    for machine in found:
        for warning in machine.warnings:
            warned.setdefault(warning, []).append(machine.name)
    for warning, names in warned.items():
        show(f"{some(names)}: {warning}")


def _row(machine: MachineStatus, *, lends: bool) -> tuple[object, ...]:
    free = machine.free
    capacity = machine.capacity
    gpu = f"{format_thousandths(free.gpu_milli)}/{format_thousandths(capacity.gpu_milli)} {machine.gpu_model}"
    notes = [f"{key}={value}" for key, value in machine.labels.items()] + [f"!{each}" for each in machine.taints]
    notes += [f"{name}({count} free)" for name, count in machine.custom_free.items()]
    notes += [f"only for {machine.dedicated_to}"] if machine.dedicated_to else []
    return (
        machine.name,
        machine.state
        + (", draining" if machine.drain_waits_for else ", drained") * machine.draining
        + ", cordoned" * machine.cordoned
        + ", faulty" * bool(machine.faults),
        machine.zone,
        machine.rack,
        machine.tasks,
        f"{format_thousandths(free.cpu_milli)}/{format_thousandths(capacity.cpu_milli)}",
        f"{free.memory_bytes / GIB:.1f}/{capacity.memory_bytes / GIB:.1f}Gi",
        f"{free.disk_bytes / GIB:.0f}/{capacity.disk_bytes / GIB:.0f}Gi" if capacity.disk_bytes else "",
        gpu if capacity.gpu_milli else "",
        _sized(machine.free_for_production) if lends else "",
        *(_sized(each) if each != Size(0, 0) else "" for each in (machine.lent, machine.used)),
        _stranded(machine.stranded),
        "enforced" if machine.limits_enforced else "not enforced",
        "enforced" if machine.isolated else "not enforced",
        (machine.agent_version or "unknown") if machine.agent_protocol else "",
        " ".join(notes),
    )


def _sized(amounts: Size | None) -> str:
    return f"{cores(amounts.cpu_milli)} cpu, {size(amounts.memory_bytes)}" if amounts else ""


def _stranded(amounts: Amounts) -> str:
    parts = (amounts.cpu_milli / 1000, " cpu"), (amounts.memory_bytes / GIB, "Gi"), (amounts.gpu_milli / 1000, " gpu")
    return ", ".join(f"{amount:.1f}{unit}" for amount, unit in parts if amount >= 0.05) or "none"
