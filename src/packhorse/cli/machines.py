"""`machines`, `drain` and `taint`."""

import click

from packhorse.cli import options
from packhorse.cli.output import say, show, show_json, show_table
from packhorse.client import Amounts, Client, MachineStatus
from packhorse.model.quantities import GIB, format_thousandths
from packhorse.model.taint import Taint


@click.command()
@options.as_json
def machines(as_json: bool) -> None:
    """Show each machine, with what is free, and how much of that the workload could not use."""
    with Client.from_environment() as cell:
        found = cell.machines()
    if as_json:
        show_json(found)
    elif found:
        show_machines(found)
    else:
        say("There are no machines. Start `packhorse agent` on one.")


@click.command()
@click.argument("names", metavar="MACHINE...", nargs=-1, required=True)
@click.option("--undo", is_flag=True, help="Let them take tasks again.")
@options.as_json
def drain(names: tuple[str, ...], undo: bool, as_json: bool) -> None:
    """Give machines no new task, and move their services away, replacement first. Batch tasks finish in place."""
    with Client.from_environment() as cell:
        found = cell.drain(*names, undo=undo)
    (show_json if as_json else show_machines)(found)


@click.command()
@click.argument("machine")
@click.argument("taints", metavar="[KEY[=VALUE][:EFFECT]]...", nargs=-1, type=options.TAINT)
@click.option("--remove", multiple=True, type=options.TAINT, metavar="KEY", help="Take a taint away.")
@options.as_json
def taint(machine: str, taints: tuple[Taint, ...], remove: tuple[Taint, ...], as_json: bool) -> None:
    """Taint MACHINE. The effect on jobs that do not tolerate it is avoid, block (the default) or evict."""
    with Client.from_environment() as cell:
        found = cell.taint(machine, *map(str, taints), remove=[each.key for each in remove])
    if as_json:
        show_json(found)
    else:
        show_machines([found])


def show_machines(found: list[MachineStatus]) -> None:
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
        "stranded",
        "limits",
        "labels",
    )
    show_table(headings, map(_row, found))
    warned: dict[str, list[str]] = {}
    for machine in found:
        for warning in machine.warnings:
            warned.setdefault(warning, []).append(machine.name)
    for warning, names in warned.items():
        show(f"{', '.join(names[:3])}{f' and {len(names) - 3:,} more' if len(names) > 3 else ''}: {warning}")


def _row(machine: MachineStatus) -> tuple[object, ...]:
    free, whole = machine.free, machine.capacity
    gpu = f"{format_thousandths(free.gpu_milli)}/{format_thousandths(whole.gpu_milli)} {machine.gpu_model}"
    notes = [f"{key}={value}" for key, value in machine.labels.items()] + [f"!{each}" for each in machine.taints]
    notes += [f"{name}({count} free)" for name, count in machine.custom_free.items()]
    notes += [f"only for {machine.dedicated_to}"] if machine.dedicated_to else []
    return (
        machine.name,
        machine.state + ", draining" * machine.draining,
        machine.zone,
        machine.rack,
        machine.tasks,
        f"{format_thousandths(free.cpu_milli)}/{format_thousandths(whole.cpu_milli)}",
        f"{free.memory_bytes / GIB:.1f}/{whole.memory_bytes / GIB:.1f}Gi",
        f"{free.disk_bytes / GIB:.0f}/{whole.disk_bytes / GIB:.0f}Gi" if whole.disk_bytes else "",
        gpu if whole.gpu_milli else "",
        _stranded(machine.stranded),
        "enforced" if machine.limits_enforced else "not enforced",
        " ".join(notes),
    )


def _stranded(amounts: Amounts) -> str:
    parts = (amounts.cpu_milli / 1000, " cpu"), (amounts.memory_bytes / GIB, "Gi"), (amounts.gpu_milli / 1000, " gpu")
    return ", ".join(f"{amount:.1f}{unit}" for amount, unit in parts if amount >= 0.05) or "none"
