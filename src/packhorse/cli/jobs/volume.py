"""Implements `volume` and its subcommands."""

import sys

import click

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show_change, show_json, show_table
from packhorse.client import Client, VolumeStatus


@click.group()
def volume() -> None:
    """List, release, attach or delete the volumes in which tasks keep data."""


_id = click.argument("volume_id", metavar="ID", type=click.IntRange(1, 2**63 - 1))
_target = click.argument("target", metavar="JOB[/TASK]", type=options.JOB_AND_TASK, shell_complete=options.complete_job)
_yes = click.option("--yes", is_flag=True, help="Do not ask for confirmation.")


@volume.command("list")
@click.option("--all", "everywhere", is_flag=True, help="List the volumes of every namespace that your token can see.")
@options.namespace
@options.as_json
def list_(everywhere: bool, namespace: str | None, as_json: bool) -> None:
    """List volumes, with their tasks and machines.

    The list includes volumes that belong to no task and are kept for a limited time.
    """
    with Client.from_environment() as cell:
        found = cell.volumes(namespace=namespace, everywhere=everywhere)
    if as_json:
        show_json(found)
    elif found:
        headings = "namespace", "task", "volumes", "machine", "state", "in use", "id", "kept until"
        show_table(headings, (_row(each, with_namespace=everywhere) for each in found))
    else:
        say("There are no volumes.")


def _row(status: VolumeStatus, *, with_namespace: bool) -> tuple[object, ...]:
    machine = status.machine if status.machine_state == "ready" else f"{status.machine} ({status.machine_state})"
    kept_until = f"{status.kept_until.astimezone():%Y-%m-%d %H:%M}" if status.kept_until else ""
    task = f"{status.job}/{status.task}"
    names = ",".join(status.names)
    in_use = "yes" if status.in_use else "no"
    return status.namespace * with_namespace, task, names, machine, status.state, in_use, status.id, kept_until


@volume.command()
@_target
@_yes
@options.namespace
@options.as_json
def release(target: tuple[str, int | None], yes: bool, namespace: str | None, as_json: bool) -> None:
    """Detach a task's volumes, so that it can start on any machine.

    Give JOB/TASK for one task, or JOB for all of a job's tasks. Each task must be stopped, or its machine must be lost.
    The task then starts with empty volumes.

    The old data is kept until the time that `volume list` shows, and `volume attach` gives it back.
    """
    name, task = target
    what = name if task is None else f"{name}/{task}"
    _confirm(f"lets {what} start with empty volumes, and deletes its data later", yes=yes)
    with Client.from_environment() as cell:
        cell.release_volumes(name, task, namespace=namespace)
    show_change(what, "released", as_json)


@volume.command()
@_id
@_target
@options.namespace
@options.as_json
def attach(volume_id: int, target: tuple[str, int | None], namespace: str | None, as_json: bool) -> None:
    """Attach a released or unclaimed volume to a task.

    ID is the volume's number in `volume list`. JOB/TASK is a task that is not running, and JOB alone means task 0. The
    job may be one that you have not submitted yet. Any volume that the task already has is released.
    """
    name, task = target
    with Client.from_environment() as cell:
        cell.attach_volume(volume_id, name, task or 0, namespace=namespace)
        awaits_job = any(
            each.id == volume_id and each.state != "attached" for each in cell.volumes(namespace=namespace)
        )
    show_change(str(volume_id), "attached", as_json)
    if awaits_job:
        say(f"There is no job {name} yet. It gets the volume if it is submitted while that is still kept.")


@volume.command()
@_id
@_yes
@options.namespace
@options.as_json
def delete(volume_id: int, yes: bool, namespace: str | None, as_json: bool) -> None:
    """Delete the data of a released or unclaimed volume now.

    ID is the volume's number in `volume list`.
    """
    _confirm(f"deletes the data of the volume {volume_id} for good", yes=yes)
    with Client.from_environment() as cell:
        cell.delete_volume(volume_id, namespace=namespace)
    show_change(str(volume_id), "deleted", as_json)


def _confirm(effect: str, *, yes: bool) -> None:
    if not yes and not sys.stdin.isatty():
        raise click.UsageError(f"this {effect}; add --yes")
    if not yes:
        click.confirm(f"This {effect}. Go on?", abort=True, err=True)
