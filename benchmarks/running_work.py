"""Measures what updates, drains and failures cost the master's core and the tasks, under default settings."""

import argparse
import time
from collections.abc import Callable
from typing import Any

from benchmarks import rig
from benchmarks.workloads import Document
from packhorse.cell.job_state import JobState
from packhorse.control.controller import Controller
from packhorse.formats.scenario.reading import scenario_of
from packhorse.master.core.leader import GATHER_S
from packhorse.model.attempt import End
from packhorse.model.job import Kind
from packhorse.plugins import Policies
from packhorse.sim.world import World

_TASKS_PER_MACHINE = 10


def scenarios(tasks: int) -> dict[str, list[Document]]:
    """Return each scenario's events. A scenario has one job, and its disruption begins in the second minute."""
    machines = [f"m-{at}" for at in range(tasks // _TASKS_PER_MACHINE)]
    job = {"name": "work", "command": "good", "replicas": tasks, "resources": {"cpu": 1}}
    service, sweep = {"at": "0s", "run": job}, job | {"kind": "batch", "retries": 2}
    update = {"at": "1m", "run": job | {"env": {"VERSION": "2"}}}
    return {
        "A rolling update": [service, update],
        "A release that crashes after 20 s": [
            service,
            {"at": "1m", "run": job | {"command": "bad"}, "behave": {"runtime": "20s", "exit_code": 1}},
        ],
        "A tenth of the machines drained in an update": [
            service,
            update,
            {"at": "2m", "drain": machines[::10]},
        ],
        "A batch job that a twentieth of the machines fail": [
            {"at": "1m", "run": sweep, "behave": {"runtime": "1m", "fails_on": machines[::20]}}
        ],
        "A batch job that fails everywhere": [{"at": "1m", "run": sweep, "behave": {"runtime": "2s", "exit_code": 1}}],
    }


class CoreTime:
    """Counts the CPU time within the controller, and so leaves out the simulated machines and the invariants."""

    def __init__(self) -> None:
        self.seconds = 0.0
        for name in ("handle", "step"):
            setattr(Controller, name, self._timed(getattr(Controller, name)))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started_s = time.process_time()
            try:
                return method(*arguments)
            finally:
                self.seconds += time.process_time() - started_s

        return timed


def play(events: list[Document], tasks: int, *, gathering: bool = True) -> JobState:
    """With `gathering`, steps are as far apart as a busy leader's. Without it, each report gets a step of its own."""
    events = [{"at": "0s", "network": {"commit": f"{GATHER_S}s"}}, *events] if gathering else events
    machines = [{"name": "m", "count": tasks // _TASKS_PER_MACHINE, "cpu": 16, "memory": "64Gi"}]
    document = {"until": "15m", "machines": machines, "events": events}
    world = World(scenario_of(document, Policies()), Policies())
    world.run()
    (job,) = world.cell.jobs.values()
    return job


def good_tasks(job: JobState) -> int:
    if job.spec.kind is Kind.BATCH:
        return sum(end is End.SUCCEEDED for end in job.results.values())
    return sum(each.progress.healthy and job.specs[each.version].command == "good" for each in job.live())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1000)
    tasks, core, rows = parser.parse_args().tasks, CoreTime(), []
    play(scenarios(20)["A rolling update"], 20)  # so that nothing is compiled on the clock
    for name, events in scenarios(tasks).items():
        costs, good = [], tasks
        for gathering in (True, False):
            core.seconds = 0
            good = min(good, good_tasks(play(events, tasks, gathering=gathering)))
            costs.append(rig.figure(core.seconds / tasks * 1e3))
        rows.append((name, f"{good:,} of {tasks:,}", *costs))
    print(rig.hardware())
    rig.print_table(("Scenario", "Tasks that end well", "Core's CPU, ms a task", "With a step for each report"), rows)


if __name__ == "__main__":
    main()
