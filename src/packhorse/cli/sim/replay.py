"""Implements `sim replay`, which plays a trace whose tasks come and go."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from packhorse.cli.sim import experiments
from packhorse.cli.terminal import options
from packhorse.cli.terminal.chart import line_chart
from packhorse.cli.terminal.output import progress, show, show_json, show_table, span
from packhorse.files import SetupError
from packhorse.formats.trace import TimedTask, read_machines, read_timed_tasks
from packhorse.model.machine import MachineSpec
from packhorse.model.quantities import count
from packhorse.model.settings import Settings

if TYPE_CHECKING:
    from packhorse.sim.experiments.churn import Stay
    from packhorse.sim.experiments.machine_time import ReplaySummary

_POINTS = 300  # of each line in a chart
_JOBS_NAMED = 3


@click.command()
@experiments.machines
@click.option(
    "--tasks",
    required=True,
    type=options.FILE,
    help="Read the tasks from this CSV file. It has the columns that `sim pack` reads, the times arrives_s and "
    "leaves_s, and optionally job.",
)
@click.option(
    "--policy",
    "policies",
    type=options.POLICY,
    multiple=True,
    default=[Settings().policy],
    show_default=True,
    help="Place the tasks with this policy. Repeat the option to compare several.",
)
@click.option("--rebalance", is_flag=True, help="Move tasks to empty the machines that are not needed.")
@experiments.seed
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write each stay of a task on a machine to this CSV file, for the first policy. Its columns are task, "
    "machine, from_s and to_s.",
)
@experiments.chart(help="Save a chart of the machines in use in this .svg file.")
@options.as_json
def replay(
    machines: str,
    tasks: str,
    policies: tuple[Any, ...],
    rebalance: bool,
    seed: int,
    out: Path | None,
    chart: Path | None,
    as_json: bool,
) -> None:
    """Play a trace of tasks that come and go.

    The real control code places each task when it arrives, and drops a task that fits nowhere. The result says for how
    many hours the machines were in use.
    """
    from packhorse.sim.experiments.machine_time import machines_over_time, summarise

    cell, trace = read_machines(machines), read_timed_tasks(tasks)
    if out:
        experiments.check_out(out, machines, tasks)
    stays = _play(cell, trace, [Settings(policy=each) for each in dict.fromkeys(policies)], seed, rebalance)
    counts = {policy: machines_over_time(cell, trace, each) for policy, each in stays.items()}
    first = next(iter(stays))
    if out:
        rows = (
            (trace[each.task].task.name, each.machine, round(each.from_s), round(each.to_s)) for each in stays[first]
        )
        experiments.write_table(out, ("task", "machine", "from_s", "to_s"), rows)
    summaries = [summarise(policy, trace, stays[policy], counts[policy]) for policy in stays]
    if chart:
        lines = {policy: each.means(each.in_use, _POINTS) for policy, each in counts.items()}
        lines["volume bound"] = counts[first].means(counts[first].bound, _POINTS)
        chart.write_bytes(line_chart("Machines in use", summaries[0].hours, lines))
    if as_json:
        show_json(summaries)
    else:
        _show(summaries, len(cell))


def _play(
    machines: list[MachineSpec], trace: list[TimedTask], cases: list[Settings], seed: int, rebalance: bool
) -> "dict[str, list[Stay]]":
    """Return the stays by policy. This process plays the first policy, and shows its progress."""
    from packhorse.sim.experiments.churn import play
    from packhorse.sim.experiments.pack import SchedulerFailedError

    play_with = partial(play, machines, trace, seed=seed, rebalance=rebalance)
    try:
        with progress() as draw, ExitStack() as stack:
            others = (
                stack.enter_context(experiments.worker_pool(len(cases) - 1)).imap(play_with, cases[1:])
                if cases[1:]
                else ()
            )
            first = play_with(cases[0], on_progress=lambda arrived: draw("arrivals", arrived, len(trace)))
            return dict(zip((each.policy_name for each in cases), (first, *others), strict=True))
    except SchedulerFailedError as error:
        raise SetupError(str(error)) from None


def _show(summaries: "list[ReplaySummary]", machines: int) -> None:
    first = summaries[0]
    show(f"{count(first.tasks, 'task')} on {count(machines, 'machine')}, over {span(round(first.hours * 3600))}")
    show_table(
        ("policy", "machine-hours", "of the bound", "mean in use", "peak", "dropped", "moves"),
        (
            (
                each.policy,
                f"{each.machine_hours:,.1f}",
                f"{each.machine_hours / each.bound_machine_hours:.1%}" if each.bound_machine_hours else "-",
                f"{each.mean_machines:,.1f}",
                *(f"{number:,}" for number in (each.peak_machines, each.dropped)),
                f"{each.moves:,} ({each.moves / each.tasks:.1%})",
            )
            for each in summaries
        ),
    )
    for each in summaries:
        if worst := [f"{job} ({tasks:,})" for job, tasks in each.dropped_by_job.items()][:_JOBS_NAMED]:
            show(f"{each.policy} dropped most from: {', '.join(worst)}")
