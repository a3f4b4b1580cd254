"""Measures how long services wait behind a slow batch scheduler: with one scheduler, offers, and shared state.

The question is that of Schwarzkopf et al., Omega (2013). The master and the schedulers are real, and the machines fake.
Every arrangement gets the same arrivals. A wait is from a job's arrival until its last task is placed.
"""

import argparse
import contextlib
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks import rig
from benchmarks.fake_cell import fleet
from benchmarks.workloads import Document
from packhorse.client import Client, NotFoundError
from packhorse.scheduling import Draft, Scheduler

_MACHINES, _CORES = 12, 16
_DRAIN_S = 20.0


class _Kind(NamedTuple):
    per_second: float
    tasks: int
    cores: int
    life_s: float


# Together they would keep 156 of the 192 cores busy.
_KINDS = {"batch": _Kind(1.2, 4, 1, 20), "service": _Kind(1.0, 2, 2, 15)}


class _Run:
    def __init__(self, master: rig.Master, asked: argparse.Namespace, service_priority: int) -> None:
        self.master, self.asked, self.over = master, asked, threading.Event()
        self.priorities = {"batch": 100, "service": service_priority}
        self.arrived: dict[str, float] = {}
        self.placed: dict[str, float] = {}
        self.backlog = {kind: deque[Document]() for kind in _KINDS}  # what frameworks have yet to submit
        self.lost_offers = 0

    def connect(self) -> Client:
        return Client.from_file(self.master.directory / "client.toml")

    def think(self, job: str) -> None:
        time.sleep(self.asked.think * job.startswith("batch"))

    def task(self, kind: str) -> Document:
        resources = {"cpu": _KINDS[kind].cores, "memory": "1Gi"}
        shape = {"kind": "batch", "command": "x", "resources": resources, "preemption": {"evict_others": False}}
        return shape | {"priority": self.priorities[kind], "replicas": _KINDS[kind].tasks}

    def play(self, arrive: Callable[[str, Document], object]) -> None:
        chance, start_s = random.Random(self.asked.seed), time.time()
        arrivals = []
        for kind, each in _KINDS.items():
            gaps = (chance.expovariate(each.per_second) for _ in range(int(3 * self.asked.seconds)))
            arrivals += [(at_s, kind) for at_s in np.cumsum(list(gaps)).tolist() if at_s < self.asked.seconds]
        for number, (at_s, kind) in enumerate(sorted(arrivals)):
            time.sleep(max(start_s + at_s - time.time(), 0))
            self.arrived[name := f"{kind}-{number}"] = time.time()
            arrive(kind, self.task(kind) | {"name": name})
        with contextlib.suppress(rig.RigError):
            rig.wait_for(lambda: len(self.placed) == len(self.arrived), "the rest", timeout_s=_DRAIN_S)

    def end_jobs(self) -> None:
        """Stop the jobs whose time is up, since fake agents run a task until it is stopped."""
        stopped = set[str]()
        with self.connect() as cell:
            while not self.over.wait(0.25):
                for job in cell.jobs():
                    if job.name not in self.placed and not job.counts.get("pending"):
                        decisions = cell.history.decisions(job=job.name)
                        self.placed[job.name] = max(
                            each.at.timestamp() for each in decisions if each.outcome == "placed"
                        )
                for name in self.placed.keys() - stopped:
                    if time.time() > self.placed[name] + _KINDS[name.partition("-")[0]].life_s:
                        stopped.add(cell.stop(name).name)

    def schedule(self, name: str) -> None:
        def decide(draft: Draft) -> None:
            draft.use_built_in()
            self.think(draft.name)

        with self.connect() as cell:
            scheduler = Scheduler(cell, name, decide)
            while not self.over.is_set():
                scheduler.step()

    def take_offers(self, kind: str) -> None:
        """Act as a framework that is registered only while it has work, as a well-behaved one is."""
        backlog, unfinished = self.backlog[kind], False
        with self.connect() as cell:
            while not self.over.is_set():
                if not (backlog or unfinished):
                    time.sleep(0.002)
                    continue
                cell.register_framework(kind, self.task(kind))
                while (backlog or unfinished) and not self.over.is_set():
                    unfinished = self._answer(cell, kind, backlog)
                cell.deregister_framework(kind)

    def _answer(self, cell: Client, kind: str, backlog: deque[Document]) -> bool:
        """Answer an offer. Return whether a submitted job still has tasks to place, which need no more think time."""
        found = cell.offers(kind, wait_s=1)
        if not found.offers or not (found.waiting or backlog):
            return bool(found.waiting)
        jobs = [] if found.waiting else [backlog[0]]
        self.think(jobs[0]["name"] if jobs else "")
        for offer in sorted(found.offers, key=lambda each: -each.free.cpu_milli):
            try:
                cell.accept_offer(kind, offer.id, *jobs, waiting=found.waiting)
            except NotFoundError:
                self.lost_offers += _KINDS[kind].tasks
            else:
                if jobs:
                    backlog.popleft()
                break
        return bool(cell.offers(kind).waiting)


def _measure(arrangement: str, service_priority: int, asked: argparse.Namespace) -> tuple[str, ...]:
    with rig.scratch() as home, rig.master(home) as master, ThreadPoolExecutor() as threads:
        with fleet(master, _MACHINES, "--cpu", str(_CORES), prefix="m"):
            run, names = _Run(master, asked, service_priority), {kind: kind for kind in _KINDS}
            names = dict.fromkeys(_KINDS, "only") if arrangement == "one scheduler" else names
            work = run.take_offers if arrangement == "offers" else run.schedule
            going = [threads.submit(run.end_jobs), *(threads.submit(work, name) for name in set(names.values()))]
            try:
                if arrangement == "offers":
                    run.play(lambda kind, job: run.backlog[kind].append(job))
                else:
                    run.play(lambda kind, job: master.client.submit(job | {"scheduler": names[kind]}))
            finally:
                run.over.set()
            for each in going:
                each.result()
        tally = Counter[bool]()
        for name, value in master.gauges().items():
            tally["conflict" in name] += int(value) * name.startswith("proposed_placements_total")
    conflicts = tally[True] + run.lost_offers
    waits = {
        kind: [at_s - run.arrived[job] for job, at_s in run.placed.items() if job.startswith(kind)] for kind in _KINDS
    }
    figures = (*np.percentile(waits["service"], (50, 90, 100)), np.median(waits["batch"]))
    left = f"{len(run.placed)} of {len(run.arrived)}"
    return (
        arrangement,
        str(service_priority),
        *map(rig.figure, figures),
        f"{conflicts / (conflicts + tally[False]):.1%}",
        left,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="seconds of arrivals for each row")
    parser.add_argument("--think", type=float, default=0.6, help="seconds that a batch job takes to schedule")
    parser.add_argument("--seed", type=int, default=1)
    asked = parser.parse_args()
    print(rig.hardware())
    heading = (
        "arrangement",
        "services' priority",
        "their median wait, s",
        "p90",
        "longest",
        "batch's median",
        "conflicts",
        "jobs placed",
    )
    arrangements = "one scheduler", "offers", "shared state"
    rig.print_table(heading, (_measure(each, priority, asked) for priority in (100, 200) for each in arrangements))


if __name__ == "__main__":
    main()
