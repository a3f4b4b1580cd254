"""Implements `check`, `import` and `schema`, and the options of every command that reads job files."""

import functools
from collections.abc import Callable
from typing import Any

import click

from packhorse.cli.terminal import options
from packhorse.cli.terminal.options import FILE, Parsed, as_json
from packhorse.cli.terminal.output import say, show_json, show_yaml
from packhorse.client import ImportOptions, JobFiles, import_files
from packhorse.formats.foreign.importing.report import USUAL_MHZ_PER_CORE
from packhorse.formats.jobfile.reading import job_file_schema
from packhorse.model.machine import MAX_GPUS


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError("write NAME=VALUE")
    return name, value


def with_import_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for imported files to a command, which receives them as one argument, `import_options`."""

    @click.option(
        "--var",
        multiple=True,
        type=Parsed("name=value", _assignment),
        help="Set a variable that Compose or Nomad files use. Repeat the option for several.",
    )
    @click.option(
        "--profile",
        multiple=True,
        metavar="NAME",
        help="Enable this profile of a Compose file. Repeat the option for several.",
    )
    @click.option(
        "--all-gpus",
        type=click.IntRange(1, MAX_GPUS),
        metavar="N",
        help="Request this many GPUs where a Compose file asks for `all`. By default such a service is refused.",
    )
    @click.option(
        "--mhz-per-core",
        type=click.IntRange(100, 100_000),
        metavar="N",
        help=f"Count this many MHz as one core in Nomad files. The default is {USUAL_MHZ_PER_CORE}.",
    )
    @click.option(
        "--partial",
        is_flag=True,
        help="Leave out the imported jobs that Packhorse refuses, and continue with the rest.",
    )
    @functools.wraps(command)
    def with_options(var: tuple[tuple[str, str], ...], profile: tuple[str, ...], **given: Any) -> None:
        plain = {name: given.pop(name) for name in ("all_gpus", "mhz_per_core", "partial")}
        command(import_options=ImportOptions(variables=dict(var), profiles=profile, **plain), **given)

    return with_options


def report_notes(files: JobFiles) -> JobFiles:
    """Print the import notes to standard error, and return `files`."""
    for note in files.notes:
        say(str(note))
    return files


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=FILE)
@click.option("-n", "--namespace", metavar="NAME", help="Put jobs that name no namespace in this one.")
@with_import_options
@as_json
def import_(files: tuple[str, ...], namespace: str | None, import_options: ImportOptions, as_json: bool) -> None:
    """Convert files of Kubernetes, Compose, Swarm, Nomad or ECS to Packhorse jobs, and print the jobs.

    FILES may be files, folders, or `-` for standard input. Notes go to standard error. They say what was not converted,
    what was assumed and what the jobs need. No secret is printed.
    """
    jobs = report_notes(import_files(*files, namespace=namespace, options=import_options)).jobs
    (show_json if as_json else show_yaml)(jobs)


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.FILE)
@with_import_options
@options.as_json
def check(files: tuple[str, ...], import_options: ImportOptions, as_json: bool) -> None:
    """Validate job files without a cell, and print the jobs with their defaults filled in.

    FILES may be files, folders, or `-` for standard input.
    """
    jobs = report_notes(import_files(*files, options=import_options)).filled_in()
    (show_json if as_json else show_yaml)(jobs)


@click.command()
def schema() -> None:
    """Print the JSON Schema of job files.

    An editor can use the schema to complete fields and to mark mistakes.
    """
    show_json(job_file_schema())
