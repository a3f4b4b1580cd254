"""The options of the commands that read a trace."""

from functools import partial

import click

from packhorse.cli import options

_machines = partial(click.option, "--machines", type=options.FILE, help="CSV: sn, cpu_milli, memory_mib[, gpu, model]")
_tasks = partial(
    click.option, "--tasks", type=options.FILE, help="CSV: name, cpu_milli, memory_mib[, num_gpu, gpu_milli, gpu_spec]"
)

machines, tasks = _machines(required=True), _tasks(required=True)
optional_machines, optional_tasks = _machines(), _tasks()
seed = click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=1, show_default=True, metavar="N")
