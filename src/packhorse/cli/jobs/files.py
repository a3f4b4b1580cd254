"""`check`, `import` and `schema`, and the options of every command that reads job files."""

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


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """They reach the command as one argument, `reading`."""

    @click.option("--var", multiple=True, type=Parsed("name=value", _assignment), help="For Compose and Nomad files.")
    @click.option("--profile", multiple=True, metavar="NAME", help="Turn a Compose profile on.")
    @click.option("--all-gpus", type=click.IntRange(1, MAX_GPUS), metavar="N", help="What Compose's `all` stands for.")
    @click.option(
        "--mhz-per-core",
        type=click.IntRange(100, 100_000),
        metavar="N",
        help=f"For Nomad's CPU.  [default: {USUAL_MHZ_PER_CORE}]",
    )
    @click.option("--partial", is_flag=True, help="Leave out what is refused, and go on with the rest.")
    @functools.wraps(command)
    def gathered(var: tuple[tuple[str, str], ...], profile: tuple[str, ...], **given: Any) -> None:
        plain = {name: given.pop(name) for name in ("all_gpus", "mhz_per_core", "partial")}
        command(reading=ImportOptions(variables=dict(var), profiles=profile, **plain), **given)

    return gathered


def told(files: JobFiles) -> JobFiles:
    for each in files.notes:
        say(str(each))
    return files


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=FILE)
@click.option("-n", "--namespace", metavar="NAME", help="The namespace of jobs that name none.")
@reading_options
@as_json
def import_(files: tuple[str, ...], namespace: str | None, reading: ImportOptions, as_json: bool) -> None:
    """Print the files of Kubernetes, Compose, Swarm, Nomad or ECS as Packhorse jobs. FILES may be folders, or `-`.

    What is not carried over, what is assumed and what the jobs need goes to standard error. No secret is printed.
    """
    (show_json if as_json else show_yaml)(told(import_files(*files, namespace=namespace, options=reading)).jobs)


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.FILE)
@reading_options
@options.as_json
def check(files: tuple[str, ...], reading: ImportOptions, as_json: bool) -> None:
    """Validate job files without a cell, and print the jobs with their defaults filled in."""
    jobs = told(import_files(*files, options=reading)).filled_in()
    (show_json if as_json else show_yaml)(jobs)


@click.command()
def schema() -> None:
    """Print the JSON Schema of job files, with which an editor completes fields and marks mistakes."""
    show_json(job_file_schema())
