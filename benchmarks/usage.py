"""Measures how few machines hold a recorded workload, and how often they are overloaded afterwards.

The real estimator learns each job from the first days. The real scheduler then places every job once, and nothing is
moved. The remaining days judge that placement.
"""

import argparse
import itertools
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.workloads import Document
from packhorse.control.controller import Controller
from packhorse.formats.jobfile.reading import read_job_documents
from packhorse.model.change import Counters, Snapshot
from packhorse.model.event import Connected, Now, Seed, Submit
from packhorse.model.job import JobKey
from packhorse.model.machine import MachineSpec
from packhorse.model.quantities import GIB, MIB
from packhorse.model.settings import Settings
from packhorse.model.sizing import DAY_S
from packhorse.model.usage import INTERVAL_S, INTERVALS_A_DAY, Sample, UsageDay
from packhorse.plugins import Policies

Floats = NDArray[np.float64]
Requests = Callable[[Floats], Floats] | None  # from the days to learn from; None leaves it to observed sizing

_UNIT = np.array((1000, GIB))  # a unit of the trace is taken as a core, and as a GiB
_FIRST_DAY = 20_000
_NAME = re.compile(r"(.+)_([0-9]+)(?:\.\w+)?")
_WAYS: dict[str, Requests] = {
    "Observed, the default": None,
    "Declared at its peaks": lambda past: past.max(axis=1),
    "Declared at p95 of CPU and peak memory": lambda past: np.stack(
        (np.percentile(past[..., 0], 95, axis=1), past[..., 1].max(axis=1)), axis=1
    ),
    "Declared at p95 of both": lambda past: np.percentile(past, 95, axis=1),
}


class Result(NamedTuple):
    machines: int
    cpu_percent: float  # of machine intervals that were overloaded
    memory_percent: float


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


class Trial:
    """Evaluates one trace on machines of one size."""

    def __init__(self, trace: Floats, days: int, size: float, settings: Settings) -> None:
        self._past, self._future = np.split(trace, [days * INTERVALS_A_DAY], axis=1)
        self._size, self._settings, self._policies = size, settings, Policies()
        self._now, self._history = Now((_FIRST_DAY + days) * DAY_S, 0.0), list[UsageDay]()
        learner = self._controller()
        for job, rows in enumerate((self._past * _UNIT).round().astype(int).tolist()):
            ends = itertools.count(_FIRST_DAY * DAY_S + INTERVAL_S, INTERVAL_S)
            learner.handle(Seed(_key(job), [Sample(next(ends), INTERVAL_S, *row) for row in rows]), self._now)
        self._history = [day for days in learner.cell.history.values() for day in days.values()]

    def judge(self, requests: Requests, order: list[int]) -> Result:
        """Measure overload in the smallest cell that leaves no job waiting."""
        documents = self._documents(requests)
        machines = max(int(self._past.mean(axis=1).sum(axis=0).max() // self._size), 1)
        while len(rows := self._place([documents[job] for job in order], machines)) < len(order):
            if (machines := machines + 1) > len(order):
                raise SystemExit("a job fits no machine; raise --size")
        loads = np.zeros((machines, *self._future.shape[1:]))
        np.add.at(loads, rows, self._future[order])
        return Result(machines, *(100 * (loads > self._size).mean(axis=(0, 1))))

    def _controller(self) -> Controller:
        snapshot = Snapshot(counters=Counters(salt=0), usage=self._history)
        return Controller(snapshot, self._settings, self._policies, self._now)

    def _documents(self, requests: Requests) -> list[Document]:
        """Build the jobs. Those with declared requests use best fit, which here packs them tighter than hybrid does."""
        plain: list[Document] = [{"name": _key(job).name, "command": "x"} for job in range(len(self._past))]
        if requests is None:
            return plain
        asked = np.ceil(requests(self._past).clip(0.01, self._size) * (1000, GIB / MIB)).astype(int).tolist()
        return [
            each | {"sizing": "declared", "policy": "best-fit", "resources": {"cpu": f"{cpu}m", "memory": f"{mib}Mi"}}
            for each, (cpu, mib) in zip(plain, asked, strict=True)
        ]

    def _place(self, documents: list[Document], machines: int) -> list[int]:
        """Submit the jobs one at a time, and return the machine of each job that found one."""
        controller, (cpu_milli, memory_bytes) = self._controller(), (int(self._size * each) for each in _UNIT)
        for number in range(machines):
            machine = MachineSpec(name=f"m{number}", cpu_milli=cpu_milli, memory_bytes=memory_bytes)
            controller.handle(Connected(machine), self._now)
        for spec in read_job_documents(documents, self._policies):
            controller.handle(Submit([spec]), self._now)
            while controller.busy:
                controller.step(self._now)
        return [controller.cell.row(each) for job in controller.cell.jobs.values() for each in job.live()]


def _key(job: int) -> JobKey:
    return JobKey("default", f"j{job}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a folder or tar of files JOB_DAY, of 288 rows of CPU and memory each")
    parser.add_argument("--size", type=float, default=220, help="a machine's size, in the trace's units")
    parser.add_argument("--learn", type=int, default=5, help="days to learn from")
    parser.add_argument("--shuffles", type=int, default=20, help="other orders of arrival to try")
    parser.add_argument("--cpu-goal", type=float, default=Settings().cpu_goal_percent)
    asked = parser.parse_args()
    trace = read_trace(asked.trace)
    trial = Trial(trace, asked.learn, asked.size, Settings(cpu_goal_percent=asked.cpu_goal))
    shuffles = [np.random.default_rng(seed).permutation(len(trace)).tolist() for seed in range(asked.shuffles)]
    print(f"{len(trace)} jobs over {trace.shape[1] // INTERVALS_A_DAY} days")
    print(f"{'':44}{'Machines':>10}{'CPU overloaded':>17}{'Memory overloaded':>20}")
    for name, requests in _WAYS.items():
        rows = {name: tuple(trial.judge(requests, list(range(len(trace)))))}
        if others := [trial.judge(requests, order) for order in shuffles]:
            rows |= {"  shuffled, mean": tuple(np.mean(others, axis=0)), "  worst": tuple(np.max(others, axis=0))}
        for label, (machines, cpu, memory) in rows.items():
            print(f"{label:44}{machines:10.4g}{cpu:16.3f}%{memory:19.3f}%", flush=True)


if __name__ == "__main__":
    main()
