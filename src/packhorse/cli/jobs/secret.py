"""Implements `secret` and its subcommands."""

import sys
from typing import BinaryIO

import click

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show_change, show_json, show_table
from packhorse.client import Client
from packhorse.model.names import some
from packhorse.model.secret import MAX_SECRET_BYTES


@click.group()
def secret() -> None:
    """Store passwords and keys for the jobs of a namespace."""


@secret.command("set")
@click.argument("name")
@click.option("-f", "--file", type=click.File("rb"), help="Read the value from this file, byte for byte.")
@click.option("--restart", is_flag=True, help="Restart the services and system jobs that still run with the old value.")
@options.namespace
@options.as_json
def set_(name: str, file: BinaryIO | None, restart: bool, namespace: str | None, as_json: bool) -> None:
    """Create the secret NAME, or replace its value.

    The value comes from --file, from a prompt, or from standard input. One final line ending is removed from standard
    input.
    """
    if file:
        value = file.read(MAX_SECRET_BYTES + 1)
    elif sys.stdin.isatty():
        value = click.prompt("Value", hide_input=True, err=True).encode()
    elif not (value := sys.stdin.buffer.read(MAX_SECRET_BYTES + 3).removesuffix(b"\n").removesuffix(b"\r")):
        raise click.UsageError("standard input is empty; pipe the value in, or give --file")
    with Client.from_environment() as cell:
        cell.set_secret(name, value, namespace=namespace)
        show_change(name, "set", as_json)
        outdated = next((each.outdated for each in cell.secrets(namespace=namespace) if each.name == name), {})
        for job, tasks in outdated.items():
            _handle_outdated_tasks(cell, job, tasks, namespace, restart=restart)


def _handle_outdated_tasks(cell: Client, job: str, tasks: list[int], namespace: str | None, *, restart: bool) -> None:
    """Restart a job whose tasks have a secret's old value, or tell the user about those tasks."""
    holders = f"Still running with the old value: {some([f'{job}/{task}' for task in tasks])}."
    if cell.summary(job, namespace=namespace).kind == "batch":
        say(f"{holders} Tasks that start from now on get the new one.")
    elif restart:
        say(f"{job} is restarting, as version {cell.restart(job, namespace=namespace).version}.")
    else:
        say(f"{holders} Replace them with: packhorse restart {job}" + f" -n {namespace}" * bool(namespace))


@secret.command("list")
@options.namespace
@options.as_json
def list_(namespace: str | None, as_json: bool) -> None:
    """List the secrets' names, and the jobs that use each."""
    with Client.from_environment() as cell:
        found = cell.secrets(namespace=namespace)
    if as_json:
        show_json(found)
    elif found:
        rows = (
            (each.name, f"{each.set_at.astimezone():%Y-%m-%d %H:%M}", ",".join(each.used_by), ",".join(each.outdated))
            for each in found
        )
        show_table(("secret", "set at", "used by", "old value in"), rows)
    else:
        say("There are no secrets. Make one with `packhorse secret set NAME`.")


@secret.command()
@click.argument("name")
@options.namespace
@options.as_json
def remove(name: str, namespace: str | None, as_json: bool) -> None:
    """Remove the secret NAME, if no job uses it."""
    with Client.from_environment() as cell:
        cell.remove_secret(name, namespace=namespace)
    show_change(name, "removed", as_json)
