"""Measures how few machines hold a recorded workload, and how often they are overloaded afterwards.

The real estimator learns each job from the first days, and the real scheduler places the jobs one by one. The remaining
days judge the result. In a *fixed* cell nothing moves. A *moving* cell has the default settings: its controller hears
of each interval's use at the end of that interval, and a task that it moves is on its new machine from the next.
"""

import argparse
import json
import multiprocessing
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from benchmarks import rig
from benchmarks.workloads import Document
from packhorse.control.controller import Controller
from packhorse.formats.jobfile.reading import read_job_documents
from packhorse.model.attempt import Assignment, End, Phase
from packhorse.model.change import Counters, Snapshot
from packhorse.model.decision import Decision, Outcome
from packhorse.model.event import Connected, Event, Now, Seed, StatusReported, Submit, Tick, UsageReported
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.machine import MachineSpec
from packhorse.model.order import Report
from packhorse.model.quantities import GIB, MIB
from packhorse.model.settings import Settings
from packhorse.model.sizing import DAY_S, CpuMemory
from packhorse.model.usage import INTERVAL_S, INTERVALS_A_DAY, Loans, Sample, UsageDay, Use
from packhorse.plugins import Policies
from packhorse.supervisor.meter import settled_reservation

Floats = NDArray[np.float64]
Requests = Callable[[Floats], Floats] | None  # from the days to learn from; None leaves it to observed sizing

_UNIT = np.array((1000, GIB))  # a unit of the trace is taken as a core, and as a GiB
_FIRST_DAY = 20_000
_NAME = re.compile(r"(.+)_([0-9]+)(?:\.\w+)?")
_TICKS_AN_INTERVAL = 10
_SETTLING_INTERVALS = 6  # the jobs arrive this long before the judged days begin
_DECLARED: dict[str, Requests] = {
    "Declared at its peaks": lambda past: past.max(axis=1),
    "Declared at p95 of CPU and peak memory": lambda past: np.stack(
        (np.percentile(past[..., 0], 95, axis=1), past[..., 1].max(axis=1)), axis=1
    ),
    "Declared at p95 of both": lambda past: np.percentile(past, 95, axis=1),
}


class Result(NamedTuple):
    pending: int  # the most jobs that had no machine in any judged interval
    cpu_percent: float  # the share of the intervals of machines in use that were overloaded
    memory_percent: float
    moves: int


class Experiment(NamedTuple):
    """A trace, and how it is played."""

    trace: Path
    learn_days: int
    size: float  # of a machine, in the trace's units
    cpu_goal_percent: float


def _files(source: Path) -> Iterator[tuple[str, bytes]]:
    if source.is_dir():
        yield from ((each.name, each.read_bytes()) for each in source.rglob("*") if each.is_file())
        return
    with tarfile.open(source) as archive:
        for member in archive:
            if file := archive.extractfile(member):
                yield Path(member.name).name, file.read()


def read_trace(source: Path) -> Floats:
    """Return CPU and memory use as (jobs, intervals, 2), for the jobs that have data for every day."""
    jobs: defaultdict[str, dict[int, Floats]] = defaultdict(dict)
    for name, text in _files(source):
        if match := _NAME.fullmatch(name):
            jobs[match[1]][int(match[2])] = np.array(text.replace(b",", b" ").split(), float).reshape(
                INTERVALS_A_DAY, 2
            )
    most = max(map(len, jobs.values()))
    whole = (days for _, days in sorted(jobs.items()) if len(days) == most)
    return np.array([np.concatenate([days[day] for day in sorted(days)]) for days in whole])


class Workload:
    """A trace, and the history that the estimator has made of its first days."""

    def __init__(self, experiment: Experiment) -> None:
        self.trace = read_trace(experiment.trace)
        self.first_judged = experiment.learn_days * INTERVALS_A_DAY
        if not 0 < self.first_judged < self.trace.shape[1]:
            raise SystemExit(f"--learn must be from 1 to {self.trace.shape[1] // INTERVALS_A_DAY - 1} for this trace")
        self.past = self.trace[:, : self.first_judged]
        self.amounts = (self.trace * _UNIT).round().astype(np.int64)
        self._size, self.policies = experiment.size, Policies()

    @cached_property
    def history(self) -> list[UsageDay]:
        now = Now(_time_s(self.first_judged), 0.0)
        learner = Controller(Snapshot(counters=Counters(salt=0)), Settings(), self.policies, now)
        for job, rows in enumerate(self.amounts[:, : self.first_judged]):
            samples = [Sample(_time_s(number), INTERVAL_S, *row) for number, row in enumerate(rows.tolist(), 1)]
            learner.handle(Seed(JobKey("default", f"j{job}"), samples), now)
        return [day for days in learner.cell.history.values() for day in days.values()]

    @cached_property
    def reservations(self) -> NDArray[np.int64]:
        """What an agent would keep for each job in each interval. It forgets a high use after a quarter of an hour."""
        found: NDArray[np.int64] = np.zeros_like(self.amounts)
        first = self.first_judged - _SETTLING_INTERVALS - 1
        lately = np.max([np.roll(self.amounts, back, axis=1) for back in range(3)], axis=0)
        unlimited = CpuMemory(10**9, 2**50)
        for job, rows in enumerate(lately[:, first:]):
            found[job, first:] = [settled_reservation(use, unlimited) for use in rows.tolist()]
        return found

    def specs(self, requests: Requests) -> list[JobSpec]:
        """Build the jobs. Those with declared requests use best fit, which packs them tightest here."""
        documents: list[Document] = [{"name": f"j{job}", "command": "x"} for job in range(len(self.trace))]
        if requests:
            asked = np.ceil(requests(self.past).clip(0.01, self._size) * (1000, GIB / MIB)).astype(int).tolist()
            for each, (cpu, mib) in zip(documents, asked, strict=True):
                each.update(sizing="declared", policy="best-fit", resources={"cpu": f"{cpu}m", "memory": f"{mib}Mi"})
        return read_job_documents(documents, self.policies)


_workload = cache(Workload)  # each process reads the trace once


class Trial:
    """One cell, whose machines do at once what the controller tells them."""

    def __init__(self, experiment: Experiment, machines: int, *, moving: bool) -> None:
        self._workload, self._size, self._moving = _workload(experiment), experiment.size, moving
        settings = Settings(cpu_goal_percent=experiment.cpu_goal_percent, lost_after_s=np.inf)
        settings = settings if moving else structs.replace(settings, rebalance_every_s=None)
        self._now, self._moves = self._at(self._workload.first_judged - _SETTLING_INTERVALS), 0
        snapshot = Snapshot(counters=Counters(salt=0), usage=self._workload.history)
        self._controller = Controller(snapshot, settings, self._workload.policies, self._now)
        self._cell = self._controller.cell
        self._numbers: dict[JobKey, int] = {}
        cpu_milli, memory_bytes = (int(self._size * each) for each in _UNIT)
        for number in range(machines):
            self._tell(Connected(MachineSpec(name=f"m{number}", cpu_milli=cpu_milli, memory_bytes=memory_bytes)))

    def play(self, requests: Requests, seed: int | None) -> Result:
        """Submit the jobs, in the trace's order or shuffled by `seed`, and play the remaining days."""
        workload, specs = self._workload, self._workload.specs(requests)
        first, self._numbers = workload.first_judged, {spec.key: number for number, spec in enumerate(specs)}
        for number in range(len(specs)) if seed is None else np.random.default_rng(seed).permutation(len(specs)):
            self._tell(Submit([specs[number]]))
            for each in self._cell.jobs[specs[number].key].live():
                self._tell(UsageReported(each.machine, loans=self._loans(each.machine, first - 1)))
        for interval in range(first - _SETTLING_INTERVALS, first) if self._moving else ():
            self._tick_through(interval)
        short, in_use, pending, homes = np.zeros(2), 0, 0, self._homes()
        for interval in range(first, workload.trace.shape[1]):
            loads = np.zeros((len(self._cell.machines) + 1, 2))  # the last row takes the jobs that wait
            np.add.at(loads, homes, workload.trace[:, interval])
            short += (loads[:-1] > self._size).sum(axis=0)
            in_use += int(np.count_nonzero(self._cell.columns.tasks))
            pending = max(pending, int(np.count_nonzero(homes < 0)))
            if self._moving:
                self._report(interval)
                self._tick_through(interval + 1)
                homes = self._homes()
        cpu_percent, memory_percent = (100 * short / max(in_use, 1)).tolist()
        return Result(pending, cpu_percent, memory_percent, self._moves)

    def _homes(self) -> NDArray[np.intp]:
        """Return the row of each job's machine, or -1 if it has none."""
        homes = np.full(len(self._numbers), -1)
        for name, residents in self._cell.residents.items():
            homes[[self._numbers[each.job] for each in residents.values()]] = self._cell.machines[name].number
        return homes

    def _report(self, interval: int) -> None:
        self._now, amounts = self._at(interval + 1, -1), self._workload.amounts[:, interval].tolist()
        for name, residents in self._cell.residents.items():
            used = ((each.id, *amounts[self._numbers[each.job]]) for each in residents.values())
            uses = [Use(each, INTERVAL_S, cpu, cpu, memory) for each, cpu, memory in used]
            self._controller.handle(UsageReported(name, uses, self._loans(name, interval)), self._now)

    def _loans(self, machine: str, interval: int) -> Loans:
        tasks = self._cell.residents[machine]
        kept = self._workload.reservations[[self._numbers[each.job] for each in tasks.values()], interval]
        return Loans(machine, dict(zip(tasks, map(tuple, kept.tolist()), strict=True)))

    def _tick_through(self, interval: int) -> None:
        """Let the controller act in the first seconds of an interval."""
        for second in range(_TICKS_AN_INTERVAL):
            self._now = self._at(interval, second)
            self._tell(Tick())

    def _at(self, interval: int, seconds: float = 0.0) -> Now:
        return Now(_time_s(interval) + seconds, _time_s(interval) + seconds)

    def _tell(self, event: Event[object]) -> None:
        controller = self._controller
        controller.handle(event, self._now)
        while controller.busy:
            for change in controller.step(self._now).batch.changes:
                if type(change) is Decision:
                    self._moves += change.outcome is Outcome.MIGRATED
                elif type(change) is Assignment and change.live and (change.stop or not change.progress.healthy):
                    running = structs.replace(change.progress, phase=Phase.RUNNING, healthy=True)
                    report = Report(change.id, change.progress.ended(End.STOPPED) if change.stop else running)
                    controller.handle(StatusReported(change.machine, [report]), self._now)


def _time_s(interval: int) -> float:
    return float(_FIRST_DAY * DAY_S + interval * INTERVAL_S)


def play(experiment: Experiment, machines: int, way: str, seed: int | None) -> Result:
    return Trial(experiment, machines, moving=way == "moving").play(_DECLARED.get(way), seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a folder or tar of files JOB_DAY, of 288 rows of CPU and memory each")
    parser.add_argument("--size", type=float, default=220, help="a machine's size, in the trace's units")
    parser.add_argument("--learn", type=int, default=5, help="days to learn from")
    parser.add_argument(
        "--machines", type=int, help="by default, the fewest on which a fixed cell leaves no job waiting"
    )
    parser.add_argument("--shuffles", type=int, default=20, help="other orders of arrival to try")
    parser.add_argument("--cpu-goal", type=float, default=Settings().cpu_goal_percent)
    parser.add_argument("--json", action="store_true", help="print the worst results of the fixed and the moving cell")
    asked = parser.parse_args()
    experiment = Experiment(asked.trace, asked.learn, asked.size, asked.cpu_goal)
    workload, seeds = _workload(experiment), [None, *range(asked.shuffles)]
    least = max(int(workload.past.sum(axis=0).max() // asked.size), 1)
    with multiprocessing.get_context("spawn").Pool() as pool:

        def worst(way: str, machines: int) -> Result:
            results = pool.map(partial(play, experiment, machines, way), seeds, chunksize=1)
            return Result(*map(max, zip(*results, strict=True)))

        def fewest(way: str) -> int:
            sizes = range(least, len(workload.trace) + 1)
            if not (found := next((each for each in sizes if not worst(way, each).pending), None)):
                raise SystemExit("a job fits no machine; raise --size")
            return found

        machines = asked.machines or fewest("fixed")
        observed = {way: worst(way, machines) for way in ("fixed", "moving")}
        if asked.json:
            print(json.dumps({way: result._asdict() for way, result in observed.items()}))
            return
        rows = [(f"Observed, {way}", machines, result) for way, result in observed.items()]
        rows += [(way, size := fewest(way), worst(way, size)) for way in _DECLARED]
    print(f"{len(workload.trace)} jobs; each figure is the worst of {len(seeds)} orders of arrival")
    rig.print_table(
        ("Sizing", "Machines", "Pending", "CPU overloaded", "Memory overloaded", "Moves"),
        [
            (
                name,
                f"{size}",
                f"{each.pending}",
                f"{each.cpu_percent:.3f}%",
                f"{each.memory_percent:.3f}%",
                f"{each.moves}",
            )
            for name, size, each in rows
        ],
    )


if __name__ == "__main__":
    main()
