"""`sim`."""

import csv
from pathlib import Path

import click

from packhorse.cli import options
from packhorse.cli.output import progress, show, show_json
from packhorse.files import SetupError
from packhorse.formats.trace import read_machines, read_tasks
from packhorse.model.settings import Settings
from packhorse.plugins import Policies

_machines = click.option(
    "--machines", required=True, type=options.FILE, help="CSV: sn, cpu_milli, memory_mib[, gpu, model]"
)
_tasks = click.option(
    "--tasks",
    required=True,
    type=options.FILE,
    help="CSV: name, cpu_milli, memory_mib[, num_gpu, gpu_milli, gpu_spec]",
)
_seed = click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=1, show_default=True, metavar="N")


@click.group()
def sim() -> None:
    """Run the production scheduler on machines that do not exist."""


@sim.command()
@_machines
@_tasks
@click.option("--policy", type=options.POLICY, default=Settings().policy, show_default=True)
@_seed
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="CSV: task, machine, gpus")
@options.as_json
def pack(machines: str, tasks: str, policy: str, seed: int, out: Path, as_json: bool) -> None:
    """Place tasks one by one, in file order. None leaves, and one that fits nowhere is dropped."""
    from packhorse.sim.pack import Packing, SchedulerFailedError

    cell, arrivals = read_machines(machines), read_tasks(tasks)
    if not out.parent.is_dir() or (
        out.exists() and any(each != "-" and out.samefile(each) for each in (machines, tasks))
    ):
        raise click.BadParameter(
            "name a file in a directory that exists, and not one of the inputs", param_hint="--out"
        )
    packing, rows = Packing(cell, Settings(policy=policy), Policies(), seed), []
    with progress() as draw:
        for done, task in enumerate(arrivals, 1):
            try:
                machine, gpus = packing.place(task.resources) or ("", ())
            except SchedulerFailedError as error:
                raise SetupError(f"the policy {policy} failed on {task.name}: {error}") from None
            rows.append((_as_text(task.name), _as_text(machine), "|".join(map(str, gpus))))
            draw("placing", done, len(arrivals))
    with out.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([("task", "machine", "gpus"), *rows])
    summary = packing.summary()
    if as_json:
        show_json(summary)
        return
    show(
        f"{policy} placed {summary.placed:,} of {summary.tasks:,} tasks "
        f"on {summary.machines_used:,} of {summary.machines:,} machines."
    )
    show("Allocated: " + ", ".join(f"{name} {percent}%" for name, percent in summary.allocated_percent.items()))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
