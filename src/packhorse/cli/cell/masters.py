"""Implements `masters`, which lists a cell's masters."""

import click

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import show_json, show_table
from packhorse.client import Client


@click.command()
@options.as_json
def masters(as_json: bool) -> None:
    """Show each master, its role, and the revision of the cell that it has in memory."""
    with Client.from_environment() as cell:
        found = cell.cell().masters
    if as_json:
        show_json(found)
    else:
        rows = ((each.url, each.role, each.version, "" if each.revision is None else each.revision) for each in found)
        show_table(("master", "role", "version", "revision"), rows)
