"""`machines`."""

import click

from packhorse.cli import options
from packhorse.cli.output import say, show, show_json, show_table
from packhorse.client import Client, MachineStatus
from packhorse.model.quantities import GIB, format_thousandths


@click.command()
@options.as_json
def machines(as_json: bool) -> None:
    """Show each machine, with what is free of what it offers."""
    with Client.from_environment() as cell:
        found = cell.machines()
    if as_json:
        show_json(found)
    elif found:
        show_machines(found)
    else:
        say("There are no machines. Start `packhorse agent` on one.")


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
    return (
        machine.name,
        machine.state,
        machine.zone,
        machine.rack,
        machine.tasks,
        f"{format_thousandths(free.cpu_milli)}/{format_thousandths(whole.cpu_milli)}",
        f"{free.memory_bytes / GIB:.1f}/{whole.memory_bytes / GIB:.1f}Gi",
        f"{free.disk_bytes / GIB:.0f}/{whole.disk_bytes / GIB:.0f}Gi" if whole.disk_bytes else "",
        gpu if whole.gpu_milli else "",
        "enforced" if machine.limits_enforced else "not enforced",
        " ".join(f"{key}={value}" for key, value in machine.labels.items()),
    )
