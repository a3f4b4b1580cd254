"""Defines the options and argument types that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from packhorse.formats.jobfile.placement import parse_policy
from packhorse.model import quantities
from packhorse.model.taint import Taint
from packhorse.plugins import Policies


class Parsed(click.ParamType[Any]):
    """A parameter type that converts text with a function. The function raises ValueError to reject it."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _job_and_task(text: str) -> tuple[str, int | None]:
    name, slash, task = text.partition("/")
    if slash and not (task.isascii() and task.isdigit() and len(task) < 7):
        raise ValueError(f"write JOB or JOB/TASK, such as {name}/0; -n picks the namespace")
    return name, int(task) if slash else None


CORES = Parsed("cores", quantities.parse_cpu)
SIZE = Parsed("size", quantities.parse_size)
RATE = Parsed("rate", quantities.parse_bandwidth)
DURATION = Parsed("duration", quantities.parse_duration)
POLICY = Parsed("policy", lambda text: parse_policy(text, Policies()))
TAINT = Parsed("key[=value][:effect]", Taint.parse)
JOB_AND_TASK = Parsed("job[/task]", _job_and_task)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(allow_dash=True, readable=False)  # the code that reads the file gives better errors

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
part = click.option(
    "--part",
    default="main",
    metavar="NAME",
    show_default=True,
    help="Select this init step or sidecar of the task. The task's main program is named `main`.",
)
namespace = click.option(
    "-n",
    "--namespace",
    help="Work in this namespace. The default is the namespace in client.toml, or else `default`.",
    metavar="NAME",
)

default_namespace = click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    help="Put jobs that name no namespace in this one. The default is the namespace in client.toml, or else `default`.",
)
listed_namespace = click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    help="List only this namespace, or look for JOB in it. By default, a list covers every namespace that your token "
    "can see, and JOB is in the namespace that client.toml names, or else in `default`.",
)


def complete_job(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    """Complete a job's name in the shell. If the cell cannot be reached, offer nothing."""
    from packhorse.client import Client, PackhorseError

    try:
        with Client.from_environment() as cell:
            jobs = cell.jobs(namespace=ctx.params.get("namespace") or cell.default_namespace)
    except PackhorseError:
        return []
    return [job.name for job in jobs if job.name.startswith(incomplete)]


job = click.argument("job", shell_complete=complete_job)
timeout = click.option(
    "--timeout",
    type=DURATION,
    help="Wait for at most this long, such as 5m. This implies --wait. By default there is no limit.",
)
