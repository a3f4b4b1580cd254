"""`check`."""

import sys

import click
from ruamel.yaml import YAML

from packhorse.cli import options
from packhorse.cli.output import show_json
from packhorse.client import check_files


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.FILE)
@options.as_json
def check(files: tuple[str, ...], as_json: bool) -> None:
    """Validate job files without a cell, and print the jobs with their defaults filled in."""
    jobs = check_files(*files)
    if as_json:
        show_json(jobs)
        return
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style, yaml.width, yaml.sort_base_mapping_type_on_output = None, 110, False  # type: ignore[assignment]
    yaml.dump_all(jobs, sys.stdout)
