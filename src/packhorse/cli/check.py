"""`check`."""

import click

from packhorse.cli import importing, options
from packhorse.cli.output import show_json, show_yaml
from packhorse.client import ImportOptions, import_files


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.FILE)
@importing.options
@options.as_json
def check(files: tuple[str, ...], reading: ImportOptions, as_json: bool) -> None:
    """Validate job files without a cell, and print the jobs with their defaults filled in."""
    jobs = importing.told(import_files(*files, options=reading)).filled_in()
    (show_json if as_json else show_yaml)(jobs)
