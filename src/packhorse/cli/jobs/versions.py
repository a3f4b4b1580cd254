"""`versions`, `rollback`, `promote` and `endpoints`."""

import click
import msgspec

from packhorse.cli.jobs.lifecycle import finish
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_json, show_table
from packhorse.client import Client, Endpoints, FieldChange
from packhorse.model.quantities import count

_wait = click.option("--wait", is_flag=True, help="Until the job is healthy.")


@click.command()
@options.job
@options.namespace
@options.as_json
def versions(job: str, namespace: str | None, as_json: bool) -> None:
    """Show JOB's versions, and what changed in each."""
    with Client.from_environment() as cell:
        found = cell.versions(job, namespace=namespace)
    if as_json:
        show_json(found)
        return
    for each in found:
        facts = ["failed"] * each.failed + ["on trial"] * each.on_trial + [count(each.tasks, "task")] * bool(each.tasks)
        if each.changes or facts or each in (found[0], found[-1]):
            show(f"version {each.version}" + f" ({', '.join(facts)})" * bool(facts))
        for change in each.changes:
            show(f"  {change_text(change)}")
        if facts and not each.changes and each != found[0]:
            show("  the same as the one before")


def change_text(change: FieldChange) -> str:
    return f"{change.field}: {_value(change.old)} -> {_value(change.new)}"


def _value(value: object) -> str:
    return "(none)" if value is None else msgspec.json.encode(value).decode()


@click.command()
@options.job
@click.option(
    "--to", type=click.IntRange(1, 2**31), metavar="VERSION", help="[default: the last that ran anything else]"
)
@_wait
@options.timeout
@options.namespace
@options.as_json
def rollback(job: str, to: int | None, wait: bool, timeout: float | None, namespace: str | None, as_json: bool) -> None:
    """Go back to an earlier version of JOB, at its present size. That makes a new version."""
    with Client.from_environment() as cell:
        finish(cell, cell.rollback(job, to, namespace=namespace), wait, timeout, as_json)


@click.command()
@options.job
@_wait
@options.timeout
@options.namespace
@options.as_json
def promote(job: str, wait: bool, timeout: float | None, namespace: str | None, as_json: bool) -> None:
    """Let JOB's update go past its canaries, or go on after it has halted."""
    with Client.from_environment() as cell:
        finish(cell, cell.promote(job, namespace=namespace), wait, timeout, as_json)


@click.command()
@options.job
@click.option("-w", "--watch", is_flag=True, help="Print them again at each change, until Ctrl-C.")
@options.namespace
@options.as_json
def endpoints(job: str, watch: bool, namespace: str | None, as_json: bool) -> None:
    """Show where JOB's healthy tasks can be reached."""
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
