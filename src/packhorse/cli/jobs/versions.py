"""Implements `versions`, `rollback`, `promote` and `endpoints`."""

import click
import msgspec

from packhorse.cli.jobs.lifecycle import report_change
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_json, show_table
from packhorse.client import Client, Endpoints, FieldChange
from packhorse.model.quantities import count

_wait = click.option("--wait", is_flag=True, help="Wait until the job is healthy, and exit with status 1 if it fails.")


@click.command()
@options.job
@options.namespace
@options.as_json
def versions(job: str, namespace: str | None, as_json: bool) -> None:
    """Show the versions of JOB, and what changed in each."""
    with Client.from_environment() as cell:
        found = cell.versions(job, namespace=namespace)
    if as_json:
        show_json(found)
        return
    for entry in found:
        facts = (
            ["failed"] * entry.failed + ["on trial"] * entry.on_trial + [count(entry.tasks, "task")] * bool(entry.tasks)
        )
        if entry.changes or facts or entry in (found[0], found[-1]):
            show(f"version {entry.version}" + f" ({', '.join(facts)})" * bool(facts))
        for change in entry.changes:
            show(f"  {change_text(change)}")
        if facts and not entry.changes and entry != found[0]:
            show("  the same as the one before")


def change_text(change: FieldChange) -> str:
    return f"{change.field}: {_value(change.old)} -> {_value(change.new)}"


def _value(value: object) -> str:
    return "(none)" if value is None else msgspec.json.encode(value).decode()


@click.command()
@options.job
@click.option(
    "--to",
    type=click.IntRange(1, 2**31),
    metavar="VERSION",
    help="Go back to this version. During an update, the default is the version that the update started from. "
    "Otherwise it is the latest version that ran something different and did not fail.",
)
@_wait
@options.timeout
@options.namespace
@options.as_json
def rollback(job: str, to: int | None, wait: bool, timeout: float | None, namespace: str | None, as_json: bool) -> None:
    """Go back to an earlier version of JOB.

    The earlier version is copied into a new version. The job keeps its current number of replicas, unless it is a gang.
    """
    with Client.from_environment() as cell:
        report_change(cell, cell.rollback(job, to, namespace=namespace), wait, timeout, as_json)


@click.command()
@options.job
@_wait
@options.timeout
@options.namespace
@options.as_json
def promote(job: str, wait: bool, timeout: float | None, namespace: str | None, as_json: bool) -> None:
    """Let the update of JOB continue past its canaries, or resume an update that has halted."""
    with Client.from_environment() as cell:
        report_change(cell, cell.promote(job, namespace=namespace), wait, timeout, as_json)


@click.command()
@options.job
@click.option("-w", "--watch", is_flag=True, help="Print the endpoints again whenever they change, until Ctrl-C.")
@options.namespace
@options.as_json
def endpoints(job: str, watch: bool, namespace: str | None, as_json: bool) -> None:
    """Show the addresses and ports at which the healthy tasks of JOB can be reached."""
    with Client.from_environment() as cell:
        for found in (
            cell.watch_endpoints(job, namespace=namespace) if watch else [cell.endpoints(job, namespace=namespace)]
        ):
            (show_json if as_json else _show)(found)


def _show(found: Endpoints) -> None:
    if not found.endpoints:
        say(f"{found.name} has no healthy task; see `packhorse status {found.name}`")
        return
    show_table(
        ("task", "version", "machine", "zone", "ports"),
        (
            (each.task, each.version, each.machine, each.zone, " ".join(f"{p}={each.target(p)}" for p in each.ports))
            for each in found.endpoints
        ),
    )
