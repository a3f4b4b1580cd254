"""Measures a master with 10,000 fake agents and 300,000 tasks: idle, under churn, losing machines, and restarting."""

import argparse
import contextlib
import itertools
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import rig
from benchmarks.fake_cell import fleet
from benchmarks.workloads import Document
from packhorse.client import Client, JobChange, UnavailableError
from tests.rigs.postgres import Postgres
from tests.rigs.real import free_port

Row = tuple[str, str]

_REPLICAS = 100
_DOOMED, _TASKS_ON_EACH = 40, 310
_PRIORITIES = (100, 150, 200, 250)

_numbers = itertools.count()


def _job(number: int) -> Document:
    resources = {"cpu": (0.25, 0.5, 1)[number % 3], "memory": ("512Mi", "2Gi")[number % 2]}
    return {"name": f"j{number}", "command": "x", "replicas": _REPLICAS, "resources": resources}


def _at_rest(master: rig.Master, seconds: float) -> Iterator[Row]:
    cpu_s = rig.cpu_s(master.processes)
    time.sleep(seconds)
    yield "Idle", f"{(rig.cpu_s(master.processes) - cpu_s) / seconds:.2f} cores"
    yield "Memory", f"{rig.rss_mib(master.processes):,.0f} MiB"


class _Prober(threading.Thread):
    """Asks for a job's status 20 times a second. A request that the last one delays is timed from when it was due."""

    def __init__(self, master: rig.Master, jobs: deque[int]) -> None:
        super().__init__()
        self._settings, self._jobs = master.directory / "client.toml", jobs
        self.stopping, self.times_s = threading.Event(), list[float]()

    def run(self) -> None:
        with Client.from_file(self._settings) as client:
            due_s = time.monotonic()
            while not self.stopping.wait((due_s := due_s + 0.05) - time.monotonic()):
                client.status(f"j{self._jobs[-1 - len(self.times_s) % 100]}")
                self.times_s.append(time.monotonic() - due_s)


def _stream(master: rig.Master, jobs: deque[int], minutes: float, tasks_a_minute: int, *, churn: bool) -> Iterator[Row]:
    """Submit jobs at an even pace. With `churn`, stop the oldest for each new one, so as many tasks end as start."""
    client, prober, memory, silent = master.client, _Prober(master, jobs), list[float](), 0.0
    began_s, cpu_s, count = time.monotonic(), rig.cpu_s(master.processes), int(minutes * tasks_a_minute / _REPLICAS)
    prober.start()
    with ThreadPoolExecutor(8) as users:  # who do not wait for each other
        for turn in range(count):
            time.sleep(max(began_s + turn * 60 * minutes / count - time.monotonic(), 0))
            number = next(_numbers)
            users.submit(client.submit, _job(number)).add_done_callback(partial(_note, jobs, number))
            if churn:
                client.stop(f"j{jobs.popleft()}")
            if turn % 50 == 0:
                found = master.gauges()
                silent = max(silent, found['machines{state="unreachable"}'] + found['machines{state="lost"}'])
            if time.monotonic() - began_s > 60 * len(memory):
                memory.append(rig.rss_mib(master.processes))
    prober.stopping.set()
    prober.join()
    master.wait_for_tasks(healthy=len(jobs) * _REPLICAS, pending=0)
    took_s, cuts = time.monotonic() - began_s, statistics.quantiles(prober.times_s, n=100)
    cores, what = (rig.cpu_s(master.processes) - cpu_s) / took_s, "Churn" if churn else "Arrivals"
    yield what, f"{count * _REPLICAS:,} tasks healthy in {took_s:.1f} s, on {cores:.2f} cores"
    yield "  status", f"median {cuts[49] * 1000:.0f} ms, p99 {cuts[98] * 1000:.0f} ms, of {len(prober.times_s):,}"
    yield "  machines ever not ready", f"{silent:.0f}"
    yield "  MiB, by the minute", " ".join(f"{each:,.0f}" for each in (*memory, rig.rss_mib(master.processes)))


def _note(jobs: deque[int], number: int, submission: Future[list[JobChange]]) -> None:
    submission.result()
    jobs.append(number)


def _loss(master: rig.Master) -> Iterator[Row]:
    client, tasks, before = master.client, _DOOMED * _TASKS_ON_EACH, master.gauges()['tasks{state="healthy"}']
    shape: Document = {"command": "x", "replicas": _REPLICAS, "preferences": ["machine matches doomed-*"]}
    shape |= {"spread": {"host": "off", "zone": "off"}}
    priorities = {f"d{number}": _PRIORITIES[number % 4] for number in range(tasks // _REPLICAS)}
    with fleet(master, _DOOMED, prefix="doomed"):
        client.submit(*(shape | {"name": name, "priority": each} for name, each in priorities.items()))
        master.wait_for_tasks(healthy=int(before) + tasks)
    names = [f"doomed-{number}" for number in range(_DOOMED)]
    rig.wait_for(
        lambda: all(each.state != "ready" for each in client.machines(*names)), "them to be missed", pause_s=0.5
    )
    held, news = sum(each.tasks for each in client.machines(*names)), client.watch()
    next(news)
    began_s, order, running, placed_s = time.monotonic(), dict[int, int](), set[int](), 0.0
    threading.Thread(target=client.abandon, args=names).start()
    for task in (task for each in news for task in each.tasks if task.machine not in names):
        if task.assignment not in order:
            order[task.assignment], placed_s = priorities[task.job], time.monotonic() - began_s
        if task.state == "running":
            running.add(task.assignment)
        if len(running) == held:
            break
    running_s, in_order = time.monotonic() - began_s, all(a >= b for a, b in itertools.pairwise(order.values()))
    yield (
        f"{held:,} tasks on {_DOOMED} lost machines",
        f"committed in {placed_s:.1f} s, all reported running in {running_s:.1f} s",
    )
    yield "Highest priority first", "yes" if in_order else "no"


def _restart(
    home: Path, options: list[str], old: rig.Master, stack: contextlib.ExitStack, machines: int
) -> Iterator[Row]:
    def answers() -> bool:
        with contextlib.suppress(UnavailableError):
            return bool(old.client.status("d0").tasks)
        return False

    old.process.kill()
    began_s = time.monotonic()
    new = stack.enter_context(rig.master(home, *options))
    rig.wait_for(answers, "an answer")
    yield "From kill -9 until status answers", f"{time.monotonic() - began_s:.1f} s"
    rig.wait_for(lambda: new.gauges()["links"] == machines, "the agents", pause_s=1)
    yield "Until every agent is back", f"{time.monotonic() - began_s:.0f} s"
    yield (
        "Decisions that the new master made",
        f"{sum(n for name, n in new.gauges().items() if name.startswith('decisions_total')):.0f}",
    )


def _measure(home: Path, stack: contextlib.ExitStack, asked: argparse.Namespace) -> Iterator[Row]:
    options = ["--listen", f"127.0.0.1:{free_port()}"]
    options += ["--database", stack.enter_context(Postgres()).new_database()] if asked.postgres else []
    master = stack.enter_context(rig.master(home, *options))
    stack.enter_context(fleet(master, asked.machines))
    jobs = deque(itertools.islice(_numbers, (asked.tasks - asked.rate) // _REPLICAS))
    for start in range(0, len(jobs), 500):
        master.client.submit(*map(_job, itertools.islice(jobs, start, start + 500)))
        master.wait_for_tasks(pending=0)
    master.wait_for_tasks(healthy=len(jobs) * _REPLICAS)
    yield from _stream(master, jobs, 1, asked.rate, churn=False)
    yield from _at_rest(master, asked.idle)
    yield from _stream(master, jobs, asked.minutes, asked.churn, churn=True)
    yield from _loss(master)
    yield from _restart(home, options, master, stack, asked.machines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=10_000)
    parser.add_argument("--tasks", type=int, default=300_000)
    parser.add_argument("--rate", type=int, default=60_000, help="how many of the tasks arrive in the last minute")
    parser.add_argument("--churn", type=int, default=30_000, help="tasks that start, and that end, in a minute")
    parser.add_argument("--minutes", type=float, default=20, help="minutes of churn")
    parser.add_argument("--idle", type=float, default=30, help="seconds to measure while idle")
    parser.add_argument("--postgres", action="store_true", help="start PostgreSQL and use it instead of SQLite")
    asked = parser.parse_args()
    print(rig.hardware())
    with rig.scratch() as home, contextlib.ExitStack() as stack:
        for what, figure in _measure(home, stack, asked):
            print(f"{what:40}{figure}", flush=True)


if __name__ == "__main__":
    main()
