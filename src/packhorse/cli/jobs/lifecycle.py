"""Implements `run`, `scale`, `restart`, `stop` and `remove`, and the waiting that `--wait` asks for."""

import contextlib
import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import click
from msgspec import structs

from packhorse.cli.jobs.files import report_notes, with_import_options
from packhorse.cli.jobs.one_off import run_command
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import progress, say, show, show_json
from packhorse.client import Client, ImportOptions, JobChange, JobSummary, SettingsError, UnavailableError, import_files
from packhorse.formats.jobfile.reading import SUFFIXES
from packhorse.formats.schema.scalars import CPU, GPU, SIZE
from packhorse.model.job import DEFAULT_NAMESPACE, MAX_REPLICAS, JobKey
from packhorse.model.quantities import parse_gpu


class _Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Save the words after `--`. Click drops that separator, which distinguishes a command from a file."""
        ctx.meta["after dashes"] = args[args.index("--") + 1 :] if "--" in args else []
        return super().parse_args(ctx, args)


@click.command(cls=_Run)
@click.argument("files", nargs=-1, required=True, type=options.FILE, metavar="FILES... | -- COMMAND...")
@click.option(
    "--image", metavar="IMAGE", help="Run COMMAND in this container image. By default it runs as a plain process."
)
@click.option("--cpu", type=options.CORES, help="Request this many cores for COMMAND.")
@click.option("--memory", type=options.SIZE, help="Request this much memory for COMMAND. The amount is also its limit.")
@click.option(
    "--gpu",
    type=options.Parsed("devices", parse_gpu),
    help="Request this many GPUs for COMMAND, or a share of one GPU, such as 0.5.",
)
@click.option(
    "--wait",
    is_flag=True,
    help="Wait until services are healthy and batch jobs have ended, and exit with status 1 if a job fails.",
)
@click.option(
    "--timeout",
    type=options.DURATION,
    help="Wait for at most this long, such as 5m. With FILES, this implies --wait. A COMMAND is stopped when the "
    "time is up. By default there is no limit.",
)
@click.option("--again", is_flag=True, help="Run the jobs again even if they have not changed.")
@options.default_namespace
@with_import_options
@options.as_json
def run(
    files: tuple[str, ...],
    image: str | None,
    cpu: int | None,
    memory: int | None,
    gpu: int | None,
    wait: bool,
    timeout: float | None,
    again: bool,
    namespace: str | None,
    import_options: ImportOptions,
    as_json: bool,
) -> None:
    """Submit or update the jobs in FILES, or run one COMMAND in the cell.

    FILES may be job files, files of Kubernetes, Compose, Nomad or ECS, folders of such files, or `-` for standard
    input. If any job is refused, no job is submitted.

    A COMMAND follows `--`, and runs as a batch job with one task. Packhorse prints the task's output as it arrives, and
    exits with the task's exit code.
    """
    requested = {"cpu": (CPU, cpu), "memory": (SIZE, memory), "gpu": (GPU, gpu)}
    resources = {name: shape.spell(amount) for name, (shape, amount) in requested.items() if amount is not None}
    command = click.get_current_context().meta["after dashes"]
    if image or resources or (command and not _is_job_file(command[0])):
        if list(files) != command or again or as_json:
            raise click.UsageError("a command goes after `--`, and takes no files, --again or --json")
        job = {"namespace": namespace, "image": image, "command": command, "resources": resources}
        sys.exit(run_command(job, timeout))
    if len(files) > 1 and shutil.which(files[0]) and not _is_job_file(files[0]):
        raise click.UsageError(f"{files[0]} is a program; a command goes after `--`: run -- {shlex.join(files)}")
    with client_for(files, import_options) as cell:
        found = report_notes(cell.load_files(*files, namespace=namespace, options=import_options))
        changes = cell.submit(*found.jobs, again=again, secrets=found.secrets)
        _report(changes, as_json)
        if (wait or timeout is not None) and not wait_for(cell, changes, timeout, include_scheduled=again):
            sys.exit(1)


def _is_job_file(word: str) -> bool:
    path = Path(word)
    is_data = path.is_dir() or (path.exists() and not os.access(path, os.X_OK))
    return word == "-" or is_data or path.suffix.lower() in SUFFIXES


def client_for(files: tuple[str, ...], import_options: ImportOptions) -> Client:
    """Connect to the cell. If no cell is configured and a file is also invalid, report the file's problem."""
    try:
        return Client.from_environment()
    except SettingsError:
        import_files(*files, options=import_options)
        raise


@click.command(context_settings={"ignore_unknown_options": True})  # so that -1 is refused as a number
@options.job
@click.argument("replicas", type=click.IntRange(0, MAX_REPLICAS))
@click.option(
    "--wait", is_flag=True, help="Wait until the job is healthy at its new size, and exit with status 1 if it fails."
)
@options.timeout
@options.namespace
@options.as_json
def scale(job: str, replicas: int, wait: bool, timeout: float | None, namespace: str | None, as_json: bool) -> None:
    """Change the number of tasks of JOB to REPLICAS.

    The tasks that remain are not restarted.
    """
    with Client.from_environment() as cell:
        report_change(cell, cell.scale(job, replicas, namespace=namespace), wait, timeout, as_json)


@click.command()
@options.job
@click.option(
    "--wait", is_flag=True, help="Wait until every new task is healthy, and exit with status 1 if the job fails."
)
@options.timeout
@options.namespace
@options.as_json
def restart(job: str, wait: bool, timeout: float | None, namespace: str | None, as_json: bool) -> None:
    """Replace the tasks of JOB in a rolling update.

    JOB is a service or a system job. The new tasks get the same images and the current values of the job's secrets.
    """
    with Client.from_environment() as cell:
        report_change(cell, cell.restart(job, namespace=namespace), wait, timeout, as_json)


@click.command()
@options.job
@click.option("--wait", is_flag=True, help="Wait until every task has ended.")
@options.timeout
@options.namespace
@options.as_json
def stop(job: str, wait: bool, timeout: float | None, namespace: str | None, as_json: bool) -> None:
    """Stop the tasks of JOB.

    Each task gets SIGTERM, and then SIGKILL when its grace period ends. The job's status and logs remain.
    """
    with Client.from_environment() as cell:
        report_change(cell, cell.stop(job, namespace=namespace), wait, timeout, as_json)


@click.command()
@options.job
@options.namespace
@options.as_json
def remove(job: str, namespace: str | None, as_json: bool) -> None:
    """Remove JOB from the cell.

    The job must have ended or been stopped.
    """
    with Client.from_environment() as cell:
        report_change(cell, cell.remove(job, namespace=namespace), False, None, as_json)


def report_change(cell: Client, change: JobChange, wait: bool, timeout_s: float | None, as_json: bool) -> None:
    """Print a change to a job. If asked to wait, wait for the job, and exit with status 1 if it fails."""
    if as_json:
        show_json(change)
    else:
        _report([change], as_json=False)
    if (wait or timeout_s is not None) and not wait_for(cell, [change], timeout_s):
        sys.exit(1)


def _report(changes: list[JobChange], as_json: bool) -> None:
    for change in changes:
        if change.warning:
            say(f"Warning for {JobKey(change.namespace, change.name)}: {change.warning}.")
    if as_json:
        show_json(changes)
        return
    for change in changes:
        show(f"{JobKey(change.namespace, change.name)}: {change.change} (version {change.version})")
        if change.note:
            say(f"  {change.note}")


def wait_for(
    cell: Client, changes: list[JobChange], timeout_s: float | None, *, include_scheduled: bool = True
) -> bool:
    """Show progress until each job has settled, and return whether all went well.

    Without `include_scheduled`, the runs of a scheduled job are ignored, because the change did not start one.
    """
    started_s = time.monotonic()
    all_ok = True
    for change in changes:
        left_s = None if timeout_s is None else timeout_s - (time.monotonic() - started_s)
        key = JobKey(change.namespace, change.name)
        job = _watch(cell, key, left_s, include_scheduled=include_scheduled)
        if job.next_run_at and not include_scheduled:
            say(
                f"{key}: scheduled" + f" (its latest run: {job.state})" * (job.state != "scheduled") + f"\n  {job.note}"
            )
            continue
        if change.change == "stopped":  # a job that had already failed keeps that result, but the stop succeeded
            say(f"{key}: {job.state} ({job.tally})")
            continue
        if job.rollout == "reverted" and job.version == change.version and not job.failing:
            job = structs.replace(job, rollout=None)  # the revert happened before this change
        all_ok &= not job.failed and job.state != "stopped"
        say(f"{JobKey(job.namespace, job.name)}: {_outcome(job)} ({job.tally})")
        if job.blocked or job.state == "scheduled" or job.rollout == "awaiting_promotion":
            say(f"  {job.note}")
        elif job.failed:
            where = "" if job.namespace == DEFAULT_NAMESPACE else f" -n {job.namespace}"
            say(
                f"  {job.note}\n  See its output with: packhorse logs {job.name}{where}"
                + " -p" * (job.rollout == "reverted")
            )
            if change.change == "unchanged" and job.ended:
                say("  That was an earlier run. To run it afresh, add --again.")
    return all_ok


def _outcome(job: JobSummary) -> str:
    if job.blocked:
        return "cannot start"
    if job.rollout and job.rollout != "rolling":
        return job.rollout.replace("_", " ")
    return "keeps failing" if job.failed and job.state != "failed" else job.state


def _watch(cell: Client, key: JobKey, timeout_s: float | None, *, include_scheduled: bool) -> JobSummary:
    if not include_scheduled:
        with contextlib.suppress(UnavailableError):  # `wait` below tolerates an outage
            if (job := cell.summary(key.name, namespace=key.namespace)).next_run_at or job.settled:
                return job
    last_line = ""
    last_line_s = time.monotonic()

    def report(job: JobSummary) -> None:
        nonlocal last_line, last_line_s
        line = f"{key}: {job.state} ({job.tally})" + (f"; {job.note}" if job.note else "")
        ended = sum(job.counts.get(state, 0) for state in ("succeeded", "failed", "stopped"))
        draw(line, ended if job.kind == "batch" else job.healthy + ended, sum(job.counts.values()))
        if not sys.stderr.isatty() and not job.settled and line != last_line and time.monotonic() - last_line_s > 1:
            last_line = line
            last_line_s = time.monotonic()
            say(line)

    with progress() as draw:
        return cell.wait(key.name, namespace=key.namespace, timeout_s=timeout_s, on_progress=report)
