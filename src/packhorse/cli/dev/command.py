"""Implements `dev`, which runs a whole cell on this computer."""

import contextlib
import shlex
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from packhorse.cli.cell.machines import show_machines
from packhorse.cli.daemons.master import usage_arguments, usage_options
from packhorse.cli.dev.dev_cell import DevCell, missing_for_service_addresses
from packhorse.cli.jobs.files import report_notes, with_import_options
from packhorse.cli.jobs.status import show_job
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show
from packhorse.client import Client, ImportOptions, JobFiles, JobStatus, WaitTimeoutError, import_files
from packhorse.files import SetupError
from packhorse.formats.namespaces import write_namespace
from packhorse.model.namespace import unrestricted
from packhorse.wire.settings import state_directory

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WAIT_FOR_JOBS_S = 15.0


@click.command()
@click.argument("job_files", nargs=-1, type=click.Path())
@click.option(
    "--machines",
    type=click.IntRange(1, 100),
    default=3,
    show_default=True,
    metavar="N",
    help="Run this many agents.",
)
@click.option(
    "--dir",
    "directory",
    type=options.DIRECTORY,
    help="Keep the cell's state in this directory. The default is ~/.local/state/packhorse/dev.",
)
@click.option(
    "--temporary", is_flag=True, help="Keep the cell's state in a new directory, and delete that directory at exit."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65_535),
    metavar="PORT",
    help="Serve the API on this port. The default is 7420, or any free port if 7420 is taken.",
)
@click.option(
    "--service-addresses/--no-service-addresses",
    default=None,
    help="Let containers reach jobs as NAME:PORT. By default this is on if you are root and this computer has "
    "nftables and a container engine.",
)
@click.option(
    "--firewall/--no-firewall",
    default=True,
    help="Keep namespaces apart on the network. By default this is on if you are root and this computer has nftables.",
)
@usage_options
@with_import_options
def dev(
    job_files: tuple[str, ...],
    machines: int,
    directory: Path | None,
    temporary: bool,
    port: int | None,
    service_addresses: bool | None,
    firewall: bool,
    import_options: ImportOptions,
    **usage_values: Any,
) -> None:
    """Run a master and agents on this computer until Ctrl-C.

    The jobs in JOB_FILES, if you give any, are submitted when the cell is ready.
    """
    if temporary and directory:
        raise click.UsageError("give --dir or --temporary, not both")
    files = report_notes(import_files(*job_files, options=import_options))
    for number in _SIGNALS:
        signal.signal(number, _interrupt_once)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        if temporary:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="packhorse-dev-")), "cell")
        say("Starting a cell. The first start after installing compiles a few things, and takes longest.")
        if service_addresses is None:
            if lacks := missing_for_service_addresses(machines):
                say(f"Containers will not reach each other by name, for want of: {', '.join(lacks)}.")
            service_addresses = not lacks
        cell = DevCell(
            (directory or state_directory() / "dev").resolve(), service_addresses=service_addresses, firewall=firewall
        )
        if temporary:
            stack.callback(cell.erase)
        stack.enter_context(cell.running(machines, port, ["--shards=0", *usage_arguments(usage_values)]))
        _submit_and_show(cell, files)
        _watch_children(cell)
    say("\nThe cell has stopped, and so have its tasks.")


def _interrupt_once(*_: object) -> None:
    for number in _SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _submit_and_show(dev_cell: DevCell, files: JobFiles) -> None:
    """Submit the jobs, creating their namespaces. Then show the cell, a dashboard link and commands to try."""
    with Client.from_file(dev_cell.settings_file) as cell:
        named = {job["namespace"] for job in files.filled_in()}
        for name in sorted(named - {each.name for each in cell.namespaces()}):
            cell.create_namespace(name, write_namespace(unrestricted(name)))
        changes = cell.submit(*files.jobs, secrets=files.secrets) if files.jobs else []
        deadline_s = time.monotonic() + _WAIT_FOR_JOBS_S
        for change in changes:
            with contextlib.suppress(WaitTimeoutError):
                cell.wait(change.name, namespace=change.namespace, timeout_s=deadline_s - time.monotonic())
        say("The cell is up. Each agent offers this whole computer, so together they promise more than it has.\n")
        show_machines(cell.machines())
        jobs = [cell.status(each.name, namespace=each.namespace) for each in changes]
        link = cell.sign_in_link()
    for job in jobs:
        show()
        show_job(job)
    say(f"\nThe dashboard is at {link}\nThat link works once; `packhorse ui` prints another.")
    say("\nIn another terminal, try:")
    for command in _things_to_try(jobs):
        say(f"  {command}")
    say(f"Scripts can set PACKHORSE_CONFIG={dev_cell.settings_file}\nCtrl-C stops everything.")


def _things_to_try(jobs: list[JobStatus]) -> list[str]:
    program = (
        "packhorse" if shutil.which("packhorse") else shlex.quote(str(Path(sys.executable).with_name("packhorse")))
    )
    commands = [f"{program} status"]
    for job in jobs[:3]:
        where = "" if job.namespace == "default" else f" -n {job.namespace}"
        if job.kind == "service" and job.tasks:
            task = job.tasks[0]
            commands += [f"curl http://{task.address}:{task.ports['http']}"] if "http" in task.ports else []
            commands += [
                f"{program} why {job.name}/{task.index}{where}",
                f"{program} scale {job.name} 5{where}",
            ]
        else:
            commands += [f"{program} logs {job.name}{where}"]
    return commands if jobs else [f"{program} run JOB_FILE", *commands]


def _watch_children(cell: DevCell) -> None:
    """Block until interrupted. Report each agent that exits, and raise SetupError if the master exits."""
    reported: set[str] = set()
    while True:
        time.sleep(0.2)
        for name, child in cell.children.items():
            if name not in reported and child.poll() is not None:
                time.sleep(0.2)  # Ctrl-C reaches the children too, and may have reached them first
                if name == "master":
                    raise SetupError(f"the master has ended; see {cell.log_file(name)}")
                reported.add(name)
                say(f"The agent {name} has ended; see {cell.log_file(name)}")
