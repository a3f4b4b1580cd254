"""Implements `what-if` and `snapshot`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from packhorse.cli.jobs.files import report_notes
from packhorse.cli.jobs.plan import show_jobs, warn_if_cut_short
from packhorse.cli.terminal import options, output
from packhorse.cli.terminal.output import show, show_json, show_table
from packhorse.client import Client, Forecast, JobName, Packing, Shopping, WhatIf, import_files
from packhorse.files import write_private
from packhorse.formats.jobfile.placement import policy_shape
from packhorse.formats.scenario.machines import read_machine_list
from packhorse.formats.schema.text import STANDARD_INPUT
from packhorse.model.job import DEFAULT_NAMESPACE, JobKey
from packhorse.model.quantities import count, format_size, format_thousandths
from packhorse.wire.api import MAX_ADDED_MACHINES

_PATH = click.Path(dir_okay=False, readable=False, path_type=Path)
_Documents = list[dict[str, Any]]


@click.command("what-if")
@click.option(
    "--lose",
    multiple=True,
    metavar="WHICH",
    help="Simulate the loss of these machines. Give a machine's name, or a constraint such as 'rack == r1'.",
)
@click.option(
    "--drain",
    multiple=True,
    metavar="WHICH",
    help="Simulate a drain of these machines. Give a machine's name, or a constraint such as 'rack == r1'.",
)
@click.option(
    "--add",
    multiple=True,
    metavar="MACHINES",
    help="Simulate adding machines. Give a YAML or JSON file, or a mapping such as '{name: n, count: 4, cpu: 8, "
    "memory: 32Gi}'.",
)
@click.option(
    "--policy",
    type=options.POLICY,
    help="Place tasks with this policy, and compare how it and the cell's policy would pack the cell.",
)
@click.option("--run", multiple=True, type=options.FILE, metavar="FILE", help="Simulate running the jobs in this file.")
@click.option(
    "--fit",
    multiple=True,
    type=options.FILE,
    metavar="FILE",
    help="Count how many more tasks would fit, for each job in this file.",
)
@click.option(
    "--fit-job", multiple=True, metavar="JOB", help="Count how many more tasks would fit, for this job of the cell."
)
@click.option("--buy", is_flag=True, help="Find the fewest new machines that would make room for all pending tasks.")
@click.option(
    "--shape",
    multiple=True,
    metavar="MACHINES",
    help="Consider buying this kind of machine, written as for --add but without a count. This implies --buy. The "
    "default is the cell's most common kinds.",
)
@click.option(
    "--snapshot",
    type=options.FILE,
    metavar="FILE",
    help="Use a saved cell, or the output of `kubectl get nodes,pods -A -o json`, instead of the live cell.",
)
@options.default_namespace
@options.as_json
def what_if(
    lose: tuple[str, ...],
    drain: tuple[str, ...],
    add: tuple[str, ...],
    policy: Any,
    run: tuple[str, ...],
    fit: tuple[str, ...],
    fit_job: tuple[str, ...],
    buy: bool,
    shape: tuple[str, ...],
    snapshot: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Simulate changes on a copy of the cell, and show the result.

    The real cell does not change. You can combine the options, and repeat those that name machines or jobs.
    """
    if not (lose or drain or add or policy or run or fit or fit_job or buy or shape or snapshot):
        raise click.UsageError("ask something with --lose, --drain, --add, --policy, --run, --fit, --fit-job or --buy")
    if snapshot == STANDARD_INPUT and STANDARD_INPUT in (*add, *run, *fit, *shape):
        raise click.UsageError("only one file can come from standard input")
    question = WhatIf(
        lose=list(lose),
        drain=list(drain),
        add=_machines(add),
        policy=policy and policy_shape(()).write(policy),
        buy=_machines(shape) if buy or shape else None,
    )

    def with_jobs(read: Callable[[tuple[str, ...]], _Documents], default_namespace: str) -> WhatIf:
        names = [JobName(namespace or default_namespace, each) for each in fit_job]
        return structs.replace(question, run=read(run), fit=read(fit), fit_jobs=names)

    if snapshot:
        from packhorse.cli.cell import offline

        forecast = offline.answer(snapshot, with_jobs(lambda files: _jobs(files, namespace), DEFAULT_NAMESPACE))
    else:
        with Client.from_environment() as cell:
            asked = with_jobs(
                lambda files: report_notes(cell.load_files(*files, namespace=namespace)).jobs, cell.default_namespace
            )
            forecast = cell.what_if(asked)
    (show_json if as_json else _show)(forecast)
    warn_if_cut_short(forecast)


@click.command()
@click.argument("file", type=_PATH)
@options.as_json
def snapshot(file: Path, as_json: bool) -> None:
    """Save the cell's state to FILE, for `what-if --snapshot`.

    The file holds no secrets or tokens. It also leaves out jobs' commands, and the contents of their variables and
    files.
    """
    with Client.from_environment() as cell:
        content = cell.snapshot()
    try:
        write_private(file, content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None  # name FILE, not the temporary file
    if as_json:
        show_json({"file": str(file), "size_bytes": len(content)})
    else:
        show(f"{file}: saved ({len(content):,} bytes)")


def _machines(sources: tuple[str, ...]) -> _Documents:
    return [each for source in sources for each in read_machine_list(source, MAX_ADDED_MACHINES)]


def _jobs(files: tuple[str, ...], namespace: str | None) -> _Documents:
    return report_notes(import_files(*files, namespace=namespace)).jobs


def _show(forecast: Forecast) -> None:
    if forecast.lost:
        show(f"lost: {count(len(forecast.lost), 'machine')}")
    if forecast.draining:
        show(f"draining: {count(len(forecast.draining), 'machine')}")
    show_jobs(forecast)
    for machine, tasks in forecast.draining.items():
        if tasks:
            show(f"{machine} would still have {count(tasks, 'task')}")
    show(f"pending tasks: {forecast.pending_before or 0:,} -> {forecast.pending_after or 0:,}")
    for room in forecast.fit:
        show(f"{JobKey(room.namespace, room.name)}: room for {room.tasks:,} more; then {room.limit}")
    if forecast.buy:
        _show_purchases(forecast.buy)
    if forecast.packings:
        headings = ("placed", "machines used", "pending", "idle gpus", "stranded cpu", "stranded memory")
        show_table(headings, map(_packing_row, forecast.packings))


def _packing_row(packing: Packing) -> tuple[object, ...]:
    how = f"afresh by {packing.policy}" if packing.policy else "as it stands"
    cpu, memory = output.cores(packing.stranded.cpu_milli), output.size(packing.stranded.memory_bytes)
    return how, packing.machines_used, packing.pending, packing.idle_gpus or None, cpu, memory


def _show_purchases(shopping: Shopping) -> None:
    for kind in shopping.machines:
        facts = [f"{format_thousandths(kind.cpu_milli)} CPU", format_size(kind.memory_bytes)]
        facts += [f"{kind.gpus} {kind.gpu_model or 'GPU'}"] * bool(kind.gpus) + [f"zone {kind.zone}"] * bool(kind.zone)
        show(f"buy {kind.count:,} of {kind.shape} ({', '.join(facts)})")
    if not shopping.machines:
        show("buy nothing")
    for job in shopping.unhelped:
        show(f"{JobKey(job.namespace, job.name)} would still have {count(job.pending, 'task')} pending: {job.note}")
