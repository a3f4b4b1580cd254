"""Imports each file of a folder by itself, checks what `import` prints, and has the simulator place it.

The simulated machines are given the labels that the jobs' rules ask for.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.fuzz import samples_in
from packhorse.client import InvalidJobError, check_files, import_files
from packhorse.formats.scenario.reading import read_scenario
from packhorse.formats.schema.tidy_yaml import write_yaml
from packhorse.model.constraint import Constraint
from packhorse.model.machine import BUILT_IN_ATTRIBUTES
from packhorse.model.namespace import Grant
from packhorse.plugins import Policies
from packhorse.sim.world import World


def scenario_for(jobs: list[dict[str, Any]]) -> dict[str, Any]:
    tests = [Constraint.parse(each).any_of[0] for job in jobs for each in job.get("constraints", ())]
    labels = {key: "any" for job in jobs for key in job["spread"].get("max_skew") or ()}
    labels |= {each.key: each.values[0] for each in tests if each.op in ("==", "in")}
    facts = {key: labels.pop(key) for key in BUILT_IN_ATTRIBUTES if key in labels}
    machines = {"name": "m", "count": 12, "cpu": 32, "memory": "128Gi", "gpus": 8, "labels": labels} | facts
    namespaces = [{"name": each, "grants": list(Grant)} for each in {job["namespace"] for job in jobs} - {"default"}]
    # What a job waits for must have been submitted, and a scheduled one is run at once.
    runs = [job | {"schedule": None} for job in sorted(jobs, key=lambda job: len(job.get("after", ())))]
    events = [{"at": "0s", "run": each} for each in runs]
    return {"until": "2m", "machines": [machines], "namespaces": namespaces, "events": events}


def outcome(path: Path, scratch: Path) -> str:
    try:
        found = import_files(path)
    except InvalidJobError as error:
        return f"refused: {error.problems[0].message.partition(';')[0]}"
    with scratch.open("w") as file:
        write_yaml(found.jobs, file)
    scratch.write_text(json.dumps(scenario_for(jobs := check_files(scratch))))
    world = World(read_scenario(scratch, Policies()), Policies())
    world.run()
    placed = [each for each in world.cell.jobs.values() if each.live_count and not each.scheduling.waiting]
    return f"{'placed' if len(placed) == len(jobs) else 'NOT PLACED'}: jobs {len(jobs)}, notes {len(found.notes)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, results = parser.parse_args().folder, []
    with tempfile.TemporaryDirectory() as directory:
        for path in samples_in(folder):
            results.append(outcome(path, Path(directory, "scratch")))
            print(f"{path.relative_to(folder)}: {results[-1]}")
    print(f"{sum(each.startswith('placed') for each in results)} of {len(results)} convert and are placed")


if __name__ == "__main__":
    main()
