"""Provides what the simulator's commands share: the options that name a trace, its output, and worker processes."""

import csv
import multiprocessing
import os
import signal
from collections.abc import Iterable, Sequence
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path

import click

from packhorse.cli.terminal import options

_machines = partial(
    click.option,
    "--machines",
    type=options.FILE,
    help="Read the machines from this CSV file. Its columns are sn, cpu_milli and memory_mib, and optionally gpu and "
    "model.",
)
_tasks = partial(
    click.option,
    "--tasks",
    type=options.FILE,
    help="Read the tasks from this CSV file. Its columns are name, cpu_milli and memory_mib, and optionally num_gpu, "
    "gpu_milli and gpu_spec.",
)

machines, tasks = _machines(required=True), _tasks(required=True)
optional_machines, optional_tasks = _machines(), _tasks()
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=1,
    show_default=True,
    metavar="N",
    help="Use this seed for random choices. The same seed gives the same result.",
)


def _svg_file(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    if path and not (path.parent.is_dir() and path.suffix.lower() == ".svg"):
        raise click.BadParameter("name an .svg file in a directory that exists")
    return path


chart = partial(click.option, "--chart", type=click.Path(dir_okay=False, path_type=Path), callback=_svg_file)


def check_out(out: Path, *inputs: str) -> None:
    """Refuse an output that could not be written, or would replace an input, before any time is spent."""
    if not out.parent.is_dir() or (out.exists() and any(each != "-" and out.samefile(each) for each in inputs)):
        raise click.BadParameter(
            "name a file in a directory that exists, and not one of the inputs", param_hint="--out"
        )


def write_table(out: Path, header: Sequence[str], rows: Iterable[Sequence[str | int]]) -> None:
    """Write a CSV file. A name that starts like a formula is quoted, so that a spreadsheet does not evaluate it."""
    with out.open("w", newline="", encoding="utf-8") as file:
        texts = ([f"'{cell}" if str(cell).startswith(("=", "+", "-", "@")) else cell for cell in row] for row in rows)
        csv.writer(file, lineterminator="\n").writerows([header, *texts])


def worker_pool(most: int) -> Pool:
    """Return a pool with a process for each core, up to `most` processes."""
    ignore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)  # the parent process stops the workers
    return multiprocessing.get_context("spawn").Pool(min(most, os.cpu_count() or 1), ignore_ctrl_c)
