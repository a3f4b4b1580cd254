"""Implements `sim compact`, which finds the fewest machines that hold a list of tasks."""

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import structs

from packhorse.cli.sim.experiments import chart, optional_machines, optional_tasks, seed, worker_pool
from packhorse.cli.terminal import options
from packhorse.cli.terminal.chart import Bar, bar_chart
from packhorse.cli.terminal.output import progress, say, show_json, show_table
from packhorse.files import SetupError
from packhorse.formats.trace import TraceTask, read_machines, read_tasks
from packhorse.model.machine import MachineSpec
from packhorse.model.settings import Settings

if TYPE_CHECKING:
    from packhorse.sim.experiments.pooling import Arrangement

_EXPERIMENTS = ("separate", "tenants", "split", "reclamation")
_POOLED = "one shared cell"
_SEEDS = 11

_Case = tuple[Settings, list[list[TraceTask]]]  # the settings, and the tasks of each cell in an arrangement


@click.command()
@optional_machines
@optional_tasks
@click.option(
    "--snapshot",
    type=options.FILE,
    metavar="FILE",
    help="Read the machines and tasks from a saved cell, or from the output of `kubectl get nodes,pods -A -o json`. "
    "This replaces --machines and --tasks.",
)
@click.option(
    "--policy",
    "policies",
    type=options.POLICY,
    multiple=True,
    help="Pack with this policy. Repeat the option to compare several. The default is hybrid and best-fit for a list "
    "of tasks, hybrid for an experiment, and the cell's own policy for a snapshot.",
)
@click.option(
    "--experiment",
    "experiments",
    type=click.Choice([*_EXPERIMENTS, "all"]),
    multiple=True,
    help="Run this experiment, which measures how many more machines are needed with less sharing. Repeat the option "
    "for several.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 101),
    metavar="N",
    help="Run this many trials of each policy or experiment. The default is 11, or fewer for a large snapshot.",
)
@seed
@click.option("--without-gpus", is_flag=True, help="Ignore GPUs, and count only CPU and memory.")
@chart(help="Save a bar chart in this .svg file.")
@options.as_json
def compact(
    machines: str | None,
    tasks: str | None,
    snapshot: str | None,
    policies: tuple[Any, ...],
    experiments: tuple[str, ...],
    seeds: int | None,
    seed: int,
    without_gpus: bool,
    chart: Path | None,
    as_json: bool,
) -> None:
    """Find the fewest machines that hold a workload.

    Give either --machines and --tasks, or --snapshot. The result compares policies, or with --experiment, ways of
    sharing machines.

    With a list of tasks, 0.2% of the tasks may stay pending. With a snapshot, every task that can be placed is placed.
    """
    if snapshot:
        if machines or tasks or experiments or without_gpus:
            raise click.UsageError("--snapshot goes with none of --machines, --tasks, --experiment and --without-gpus")
        from packhorse.cli.sim.compact_snapshot import compact_snapshot

        bars = compact_snapshot(snapshot, policies, seed, seeds, as_json)
        if chart:
            chart.write_bytes(bar_chart("Machines", bars))
        return
    if machines is None or tasks is None:
        missing = "'--machines'" if machines is None else "'--tasks'"
        raise click.MissingParameter("Or give --snapshot.", param_hint=missing, param_type="option")
    if experiments and len(policies) > 1:
        raise click.UsageError("an experiment takes one --policy")
    cell, workload = read_machines(machines), read_tasks(tasks, with_sharing=bool(experiments))
    if not workload:
        raise click.BadParameter("there are no tasks below the header", param_hint="--tasks")
    if without_gpus:
        cell = [structs.replace(each, gpus=0, gpu_model="") for each in cell]
        workload = [
            each._replace(resources=structs.replace(each.resources, gpu_milli=0, gpu_models=())) for each in workload
        ]
    settings = [Settings(policy=policy) for policy in policies or ("hybrid", "best-fit")]
    cases: dict[str, _Case] = {each.policy_name: (each, [workload]) for each in settings}
    if experiments:
        cases = {_POOLED: (settings[0], [workload])}
        cases |= {name: (settings[0], cells) for name, cells in _arrangements(experiments, workload)}
    results = _measure(cell, workload, cases, range(seed, seed + (seeds or _SEEDS)))
    bars = _show_pooling(results, as_json) if experiments else _show_policies(results, as_json)
    if chart:
        chart.write_bytes(bar_chart(f"Machines needed for {len(workload):,} tasks", bars))


def _arrangements(experiments: tuple[str, ...], workload: list[TraceTask]) -> "list[Arrangement]":
    from packhorse.sim.experiments.pooling import NotApplicableError, arrangements

    found = []
    for name in _EXPERIMENTS if "all" in experiments else dict.fromkeys(experiments):
        try:
            found += arrangements(name, workload)
        except NotApplicableError as error:
            if name in experiments:
                raise click.BadParameter(f"for the experiment {name}, {error}", param_hint="--tasks") from None
            say(f"The experiment {name} is left out: {error}.")
    return found


def _measure(
    machines: list[MachineSpec], workload: list[TraceTask], cases: dict[str, _Case], seeds: range
) -> dict[str, list[int]]:
    """Return, for each case, the number of machines needed with each seed, summed over the case's cells."""
    from packhorse.sim.experiments.compact import CompactionRun, NeverFitsError, check_can_fit, fewest_machines
    from packhorse.sim.experiments.pack import SchedulerFailedError

    runs = [
        (name, CompactionRun(machines, tasks, settings, seed))
        for name, (settings, cells) in cases.items()
        for seed in seeds
        for tasks in cells
    ]
    results = {name: [0] * len(seeds) for name in cases}
    try:
        for tasks in (workload, *(tasks for _, cells in cases.values() for tasks in cells if tasks is not workload)):
            check_can_fit(machines, tasks)
        with progress() as draw, worker_pool(len(runs)) as pool:
            draw("trials", 0, len(runs))
            found = pool.imap(fewest_machines, [run for _, run in runs])
            for done, ((name, run), needed) in enumerate(zip(runs, found, strict=True), 1):
                results[name][seeds.index(run.seed)] += needed
                draw("trials", done, len(runs))
    except (NeverFitsError, SchedulerFailedError) as error:
        raise SetupError(str(error)) from None
    return results


def _show_policies(results: dict[str, list[int]], as_json: bool) -> list[Bar]:
    medians = {policy: statistics.median_low(counts) for policy, counts in results.items()}
    baseline = "best-fit" if "best-fit" in medians else max(medians, key=medians.__getitem__)
    saved = {policy: round(100 * (1 - median / medians[baseline]), 2) for policy, median in medians.items()}
    if as_json:
        show_json(
            [
                {
                    "policy": name,
                    "machines": medians[name],
                    "trials": counts,
                    "saved_percent": saved[name],
                    "baseline": baseline,
                }
                for name, counts in results.items()
            ]
        )
    else:
        rows = ((name, medians[name], _range(counts), f"{saved[name]}%") for name, counts in results.items())
        show_table(("policy", "machines (median)", "range", f"fewer than {baseline}"), rows)
    return [Bar(name, median, f"{median:,}") for name, median in medians.items()]


def _show_pooling(results: dict[str, list[int]], as_json: bool) -> list[Bar]:
    medians = {name: statistics.median_low(counts) for name, counts in results.items()}
    extra = {name: round(100 * (median / medians[_POOLED] - 1), 2) for name, median in medians.items()}
    if as_json:
        show_json(
            [
                {"arrangement": name, "machines": medians[name], "trials": counts, "extra_percent": extra[name]}
                for name, counts in results.items()
            ]
        )
    else:
        rows = ((name, medians[name], _range(counts), f"{extra[name]}%") for name, counts in results.items())
        show_table(("arrangement", "machines (median)", "range", "extra"), rows)
    return [
        Bar(name, median, f"{median:,}" + f" ({extra[name]:+.1f}%)" * (name != _POOLED))
        for name, median in medians.items()
    ]


def _range(counts: list[int]) -> str:
    return f"{min(counts)}-{max(counts)}"
