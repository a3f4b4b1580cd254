"""Implements `plan`, and prints the jobs of a forecast for `plan` and `what-if`."""

from collections import Counter

import click

from packhorse.cli.jobs.files import report_notes, with_import_options
from packhorse.cli.jobs.lifecycle import client_for
from packhorse.cli.jobs.versions import change_text
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_json
from packhorse.client import Forecast, ImportOptions, JobForecast, PlannedTask
from packhorse.model.job import JobKey
from packhorse.model.quantities import count

_SHOWN = 20  # the most placements, and the most stops, that are listed for one job


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.FILE)
@click.option(
    "--again", is_flag=True, help="Show what would happen if the jobs ran again even though they have not changed."
)
@options.default_namespace
@with_import_options
@options.as_json
def plan(
    files: tuple[str, ...], again: bool, namespace: str | None, import_options: ImportOptions, as_json: bool
) -> None:
    """Show what `packhorse run FILES` would change, place and evict, without changing anything.

    FILES may be job files, files of Kubernetes, Compose, Nomad or ECS, folders of such files, or `-` for standard
    input.
    """
    with client_for(files, import_options) as cell:
        found = report_notes(cell.load_files(*files, namespace=namespace, options=import_options))
        forecast = cell.plan(*found.jobs, again=again, secrets=found.secrets)
    (show_json if as_json else show_jobs)(forecast)
    warn_if_cut_short(forecast)
    if not as_json:
        say("Nothing has been changed. `packhorse run` does that.")


def warn_if_cut_short(forecast: Forecast) -> None:
    if not forecast.complete:
        say("This was cut short, and shows how things stood then. `what-if --snapshot` has no limit of time.")


def show_jobs(forecast: Forecast) -> None:
    for job in forecast.jobs:
        _show_job(job)
    if (others := forecast.others).preempted or others.placed:
        show(f"other namespaces: {count(others.preempted, 'task')} preempted, {others.placed:,} placed")


def _show_job(job: JobForecast) -> None:
    show(
        f"{JobKey(job.namespace, job.name)}: " + (f"{job.change} (version {job.version})" if job.change else "affected")
    )
    for change in job.differences:
        show(f"  {change_text(change)}")
    for stop in job.stopped[:_SHOWN]:
        show(f"  - {job.name}/{stop.task} leaves {stop.machine}: {stop.reason}")
    for reason, tasks in Counter(each.reason for each in job.stopped[_SHOWN:]).items():
        show(f"  - and {tasks:,} more: {reason}")
    for task in job.placed[:_SHOWN]:
        show(f"  + {job.name}/{task.task} on {_place_text(task)}")
    if rest := job.placed[_SHOWN:]:
        show(f"  + and {len(rest):,} more, on {count(len({each.machine for each in rest}), 'machine')}; see --json")
    if job.unlisted:
        show(f"  and {job.unlisted:,} more placements and stops, too many to list")
    if job.note:
        counts = {"pending": job.pending, "down": job.down}
        held_up = ", ".join(f"{count(tasks, 'task')} {state}" for state, tasks in counts.items() if tasks)
        show(f"  ! {held_up}: {job.note}" if held_up else f"  ! {job.note}")


def _place_text(task: PlannedTask) -> str:
    gpus = [f"GPU {'|'.join(map(str, task.gpus))}"] if task.gpus else []
    return ", ".join([task.machine, *gpus, *(f"{name}={port}" for name, port in task.ports.items())])
