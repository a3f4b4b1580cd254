"""Implements `backup` and `restore`, which work on a master's database directly."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from packhorse.cli.daemons.master import database_option
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_json
from packhorse.files import SetupError
from packhorse.model.quantities import count

if TYPE_CHECKING:
    from packhorse.store.backup import BackupContents


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--dir",
    "directory",
    required=True,
    type=options.DIRECTORY,
    help="Back up the cell of the master that uses this directory.",
)
@database_option
@click.option(
    "--without-key",
    is_flag=True,
    help="Leave secrets.key out of the backup. You must then keep a copy of the key elsewhere.",
)
@options.as_json
def backup(file: Path, directory: Path, database: Path | str | None, without_key: bool, as_json: bool) -> None:
    """Back up the whole cell to FILE, while the cell runs.

    FILE must not exist yet. Run this command on a master's machine.
    """
    if file.exists():
        raise SetupError(f"{file} exists already; choose another name")
    if not file.parent.is_dir():
        raise SetupError(f"there is no directory {file.parent}")
    from packhorse.master.ha.backups import back_up

    _report(f"{file} holds", back_up(directory, database, file, with_key=not without_key), as_json)
    if not without_key:
        say("It also holds the cell's key, which opens its secrets and tokens. Keep it private.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--dir",
    "directory",
    required=True,
    type=options.DIRECTORY,
    help="Prepare this directory for the new master. The cell's key is restored into it.",
)
@database_option
@options.as_json
def restore(file: Path, directory: Path, database: Path | str | None, as_json: bool) -> None:
    """Restore a cell from the backup FILE into an empty SQLite or PostgreSQL database.

    Stop the cell's old masters first.
    """
    from packhorse.master.ha.backups import restore

    _report("Restored", restore(directory, database, file), as_json)
    say("Start a master with the same --dir and --database. Agents will stop any task that is newer than the backup.")


def _report(lead: str, contents: "BackupContents", as_json: bool) -> None:
    if as_json:
        show_json(contents._asdict())
    else:
        counts = count(contents.jobs, "job"), count(contents.machines, "machine"), count(contents.decisions, "decision")
        show(f"{lead} {', '.join(counts)}, as of revision {contents.revision:,}.")
