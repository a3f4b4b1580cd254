"""Provides what the simulator's commands share: the options that name a trace, and a pool of worker processes."""

import multiprocessing
import os
import signal
from functools import partial
from multiprocessing.pool import Pool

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


def worker_pool(most: int) -> Pool:
    """Return a pool with a process for each core, up to `most` processes."""
    ignore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)  # the parent process stops the workers
    return multiprocessing.get_context("spawn").Pool(min(most, os.cpu_count() or 1), ignore_ctrl_c)
