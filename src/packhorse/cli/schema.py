"""`schema`."""

import click

from packhorse.cli.output import show_json
from packhorse.formats.jobs import job_file_schema


@click.command()
def schema() -> None:
    """Print the JSON Schema of job files, with which an editor completes fields and marks mistakes."""
    show_json(job_file_schema())
