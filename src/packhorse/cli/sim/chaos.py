"""Implements `sim chaos`, which runs randomly generated scenarios and reports the seeds that fail."""

import json
import re
import sys
from typing import Any

import click

from packhorse.cli.sim.experiments import worker_pool
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import progress, say, show, show_json
from packhorse.model.quantities import count

_MOST_SEEDS = 1_000_000


def _seeds(text: str) -> range:
    if found := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text.strip()):
        seeds = range(int(found[1]), int(found[2] or found[1]) + 1)
        if 0 < len(seeds) <= _MOST_SEEDS:
            return seeds
    raise ValueError(f"write a seed, or the first and the last of up to {_MOST_SEEDS:,}, such as 1-100")


@click.command()
@click.option(
    "--seeds",
    type=options.Parsed("a-b", _seeds),
    default="1-20",
    show_default=True,
    help="Run one scenario for each seed in this range, or for a single seed.",
)
@click.option("--show", "showing", is_flag=True, help="Print the scenario of the first seed, and run nothing.")
@options.as_json
def chaos(seeds: range, showing: bool, as_json: bool) -> None:
    """Test Packhorse with random workloads and random faults.

    Each seed generates a scenario. At its end, every fault is healed and the cell must settle. If a seed fails, this
    command prints a scenario that fails in the same way under `sim run`, and exits with status 1.
    """
    from packhorse.sim.chaos import reproduction, try_seed
    from packhorse.sim.scenario_generator import generate_scenario

    if showing:
        show_json(generate_scenario(seeds[0])) if as_json else show(_as_yaml(generate_scenario(seeds[0])))
        return
    runs = []
    with progress() as draw, worker_pool(len(seeds)) as pool:
        for run in pool.imap(try_seed, seeds):
            runs.append(run)
            draw("seeds", len(runs), len(seeds))
            if run.fault:
                say(f"Seed {run.seed} failed at {run.at}: {run.fault}")
    failed = [each for each in runs if each.fault]
    scenario = reproduction(failed[0]) if failed else None
    attempts, takeovers = sum(each.attempts for each in runs), sum(each.takeovers - 1 for each in runs)
    if as_json:
        failures = [{"seed": each.seed, "at": each.at, "fault": each.fault} for each in failed]
        totals = {"seeds": len(seeds), "attempts": attempts, "takeovers": takeovers}
        show_json(totals | {"failures": failures, "scenario": scenario})
    elif scenario:
        say(f"{len(failed):,} of {count(len(seeds), 'seed')} failed. `packhorse sim run` plays this again:")
        show(f"# From seed {failed[0].seed}: {' '.join(failed[0].fault.split())}\n{_as_yaml(scenario)}")
    else:
        show(
            f"{count(len(seeds), 'seed')} passed, with {count(attempts, 'attempt')} and {count(takeovers, 'takeover')}."
        )
    sys.exit(bool(failed))


def _as_yaml(scenario: dict[str, Any]) -> str:
    """Format a scenario as YAML, with one line for each machine, namespace and event."""
    lines = []
    for key, value in scenario.items():
        if isinstance(value, list):
            lines += [f"{key}:", *(f"  - {json.dumps(each)}" for each in value)]
        else:
            lines.append(f"{key}: {value}")
    return "\n".join(lines)
