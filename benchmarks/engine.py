"""Measures the placement engine without a database or network: at scale, and with each optimisation turned off."""

import argparse
import gc
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from benchmarks import rig, workloads
from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.controller import Controller
from packhorse.control.warmup import warm_up
from packhorse.formats.jobfile.reading import read_job_documents
from packhorse.master.core.garbage_collection import tune_collector
from packhorse.model import event as events
from packhorse.model.change import Counters, Snapshot
from packhorse.model.machine import MachineSpec
from packhorse.model.plan import Plan
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.scheduler.engine import Engine

_NOW = events.Now(0.0, 0.0)
_JOBS_AT_ONCE = 1000


@dataclass(frozen=True)
class Cost:
    tasks: int
    placed: int
    planning_s: float  # time in filtering, scoring and picking
    core_s: float  # CPU time in that and the rest of the pure core: admission, queue, mix, verifier, decisions, orders
    peak_mib: float

    def per_task_us(self, seconds: float) -> float:
        return seconds / self.tasks * 1e6


def place(machines: list[MachineSpec], jobs: list[workloads.Document], settings: Settings) -> Cost:
    policies, planning_s, plan = Policies(), 0.0, Engine.plan

    def timed_plan(engine: Engine, cell: Cell, job: JobState, tasks: list[int]) -> Plan:
        nonlocal planning_s
        started_s = time.perf_counter()  # reading the CPU clock is a system call, too slow for a short plan
        try:
            return plan(engine, cell, job, tasks)
        finally:
            planning_s += time.perf_counter() - started_s

    warm_up(settings, policies)
    Engine.plan = timed_plan  # type: ignore[method-assign, assignment]
    controller = Controller(Snapshot(counters=Counters(salt=1)), settings, policies, _NOW)
    for machine in machines:
        controller.handle(events.Connected(machine), _NOW)
    controller.step(_NOW)
    lots = [read_job_documents(jobs[at : at + _JOBS_AT_ONCE], policies) for at in range(0, len(jobs), _JOBS_AT_ONCE)]
    gc.collect()
    tune_collector()
    started_s = time.process_time()
    for specs in lots:
        controller.handle(events.Submit(specs), _NOW)
        while controller.busy:
            controller.step(_NOW)
    core_s = time.process_time() - started_s
    tasks, placed = sum(spec.replicas for specs in lots for spec in specs), controller.cell.counters.assignment
    return Cost(tasks, placed, planning_s, core_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def peer_work(scenario: str, machines: int, tasks: int) -> Cost:
    return place(workloads.uniform_machines(machines), workloads.peer_jobs(scenario, tasks), Settings())


def mixed_work(machines: int, tasks: int, switches: dict[str, Any]) -> Cost:
    return place(workloads.mixed_machines(machines), workloads.mixed_jobs(tasks), Settings(**switches))


def alone(measure: Callable[..., Cost], *arguments: object) -> Cost:
    """Run one case in a new process, so that the peak memory is that case's alone."""
    rig.wait_for_quiet(5)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


def median(costs: Iterable[Cost]) -> Cost:
    ordered = sorted(costs, key=lambda each: each.core_s)
    return ordered[len(ordered) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    cases: list[tuple[str, int, int, dict[str, Any]]] = [
        ("all on", 10_000, 300_000, {}),
        ("all on", 100_000, 300_000, {}),
        ("all on", 10_000, 30_000, {}),
        ("no equivalence classes", 10_000, 30_000, {"equivalence_classes": False}),
        ("no score cache", 10_000, 30_000, {"score_cache": False}),
        ("no sampling", 10_000, 30_000, {"sampling": False}),
        ("no sampling", 100_000, 30_000, {"sampling": False}),
        ("all on", 2000, 3000, {"equivalence_classes": False}),
        ("no score cache", 2000, 3000, {"equivalence_classes": False, "score_cache": False}),
    ]
    # Round after round, so that a slow spell of the machine falls on every case alike.
    rounds = [[alone(mixed_work, *case[1:]) for case in cases] for _ in range(asked.rounds)]
    rows = []
    for (name, machines, tasks, _), *costs in zip(cases, *rounds, strict=True):
        cost = median(costs)
        label = name + ", one task at a time" * (machines == 2000)
        figures = cost.core_s, cost.per_task_us(cost.core_s), cost.per_task_us(cost.planning_s), cost.peak_mib
        rows.append((label, f"{machines:,}", f"{cost.placed:,} of {tasks:,}", *map(rig.figure, figures)))
    print(rig.hardware())
    rig.print_table(("Speed-ups", "Machines", "Placed", "CPU s", "µs a task", "of which planning", "Peak MiB"), rows)


if __name__ == "__main__":
    main()
