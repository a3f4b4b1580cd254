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
_SYSTEM_JOBS = 5
_AGENTS_IN_A_FLEET = 10_000  # each needs an open file
_APART_ONE_IN, _UPDATE_ONE_IN = 50, 20  # of the jobs
_DRAIN_EVERY_S, _DRAINED = 30, 20
_DOOMED, _TASKS_ON_EACH = 40, 310
_PRIORITIES = (100, 150, 200, 250)

_STARTS_AND_ENDS = 'decisions_total{outcome="placed"}', 'decisions_total{outcome="released"}'

_numbers = itertools.count()


def _job(number: int) -> Document:
    resources = {"cpu": (0.25, 0.5, 1)[number % 3], "memory": ("512Mi", "2Gi")[number % 2]}
    job = {"name": f"j{number}", "command": "x", "replicas": _REPLICAS, "resources": resources}
    apart = {"labels": {"tier": "loud"}, "anti_affinity": {"labels": {"tier": "loud"}}}
    return job | apart if number % _APART_ONE_IN == 0 else job


def _drain_in_turn(client: Client, drained: list[str], number: int) -> list[str]:
    """End the last drain, and drain the next few of the machines that have work. Return their names."""
    if drained:
        client.drain(*drained, undo=True)
    names = [str(each.machine) for each in client.status(f"j{number}").tasks[:_DRAINED] if each.machine]
    if names:
        client.drain(*names)
    return names


def _at_rest(master: rig.Master, seconds: float) -> Iterator[Row]:
    cpu_s, leader_cpu_s = rig.cpu_s(master.processes), rig.own_cpu_s(master.process)
    time.sleep(seconds)
    cpu_s, leader_cpu_s = rig.cpu_s(master.processes) - cpu_s, rig.own_cpu_s(master.process) - leader_cpu_s
    yield "Idle", f"{cpu_s / seconds:.2f} cores, of which the leader has {leader_cpu_s / seconds:.2f}"
    yield "Memory", f"{rig.pss_mib(master.processes):,.0f} MiB in {len(master.processes)} processes"


class _Prober(threading.Thread):
    """Asks for a job's status 20 times a second. A request that the last one delays is timed from when it was due."""

    def __init__(self, master: rig.Master, jobs: deque[int]) -> None:
        super().__init__()
        self._settings, self._jobs = master.directory / "client.toml", jobs
        self.stopping, self.times_s, self.own_times_s = threading.Event(), list[float](), list[float]()

    def run(self) -> None:
        with Client.from_file(self._settings) as client:
            due_s = time.monotonic()
            while not self.stopping.wait((due_s := due_s + 0.05) - time.monotonic()):
                sent_s = time.monotonic()
                client.status(f"j{self._jobs[-1 - len(self.times_s) % 100]}")
                self.own_times_s.append(time.monotonic() - sent_s)
                self.times_s.append(time.monotonic() - due_s)


def _stream(master: rig.Master, jobs: deque[int], minutes: float, tasks_a_minute: int, *, churn: bool) -> Iterator[Row]:
    """Submit jobs at an even pace.

    With `churn`, stop the oldest for each new one, so as many tasks end as start. Updates and drains come on top.
    """
    client, prober, memory, silent = master.client, _Prober(master, jobs), list[float](), 0.0
    count, drained, drained_s = int(minutes * tasks_a_minute / _REPLICAS), list[str](), time.monotonic()
    before, requests = master.gauges(), list[Future[object]]()
    began_s, cpu_s, leader_cpu_s = time.monotonic(), rig.cpu_s(master.processes), rig.own_cpu_s(master.process)
    prober.start()
    with ThreadPoolExecutor(16) as users:  # who do not wait for each other
        for turn in range(count):
            time.sleep(max(began_s + turn * 60 * minutes / count - time.monotonic(), 0))
            number = next(_numbers)
            users.submit(client.submit, _job(number)).add_done_callback(partial(_note, jobs, number))
            if churn:
                requests.append(users.submit(client.stop, f"j{jobs.popleft()}"))
            if churn and turn % _UPDATE_ONE_IN == 0:
                requests.append(users.submit(client.submit, _job(jobs[len(jobs) // 2]) | {"env": {"V": str(turn)}}))
            if churn and time.monotonic() - drained_s > _DRAIN_EVERY_S:
                drained, drained_s = _drain_in_turn(client, drained, jobs[len(jobs) // 3]), time.monotonic()
            if turn % 100 == 0:
                found = master.gauges()
                silent = max(silent, found['machines{state="unreachable"}'] + found['machines{state="lost"}'])
            if time.monotonic() - began_s > 60 * len(memory):
                memory.append(rig.pss_mib(master.processes))
    prober.stopping.set()
    prober.join()
    for each in requests:
        each.result()
    rig.wait_for(
        lambda: client.summary(f"j{jobs[-1]}").healthy == _REPLICAS, "the last job", timeout_s=600, pause_s=0.25
    )
    took_s, cuts, after = time.monotonic() - began_s, statistics.quantiles(prober.times_s, n=100), master.gauges()
    cpu_s, leader_cpu_s = rig.cpu_s(master.processes) - cpu_s, rig.own_cpu_s(master.process) - leader_cpu_s
    started, ended = (after.get(name, 0) - before.get(name, 0) for name in _STARTS_AND_ENDS)
    yield "Churn" if churn else "Arrivals", f"{started:,.0f} tasks started and {ended:,.0f} ended in {took_s:.1f} s"
    yield "  CPU", f"{cpu_s / took_s:.2f} cores, of which the leader has {leader_cpu_s / took_s:.2f}"
    yield (
        "  µs for each start",
        f"{cpu_s / started * 1e6:.0f}, of which the leader has {leader_cpu_s / started * 1e6:.0f}",
    )
    yield "  status", f"median {cuts[49] * 1000:.0f} ms, p99 {cuts[98] * 1000:.0f} ms, of {len(prober.times_s):,}"
    yield "  status, from when it was sent", f"p99 {statistics.quantiles(prober.own_times_s, n=100)[98] * 1000:.0f} ms"
    yield "  machines ever not ready", f"{silent:.0f}"
    yield "  MiB, by the minute", " ".join(f"{each:,.0f}" for each in (*memory, rig.pss_mib(master.processes)))
    if drained:
        client.drain(*drained, undo=True)


def _note(jobs: deque[int], number: int, submission: Future[list[JobChange]]) -> None:
    submission.result()
    jobs.append(number)


def _loss(master: rig.Master) -> Iterator[Row]:
    client, tasks = master.client, _DOOMED * _TASKS_ON_EACH
    shape: Document = {"command": "x", "replicas": _REPLICAS, "preferences": ["machine matches doomed-*"]}
    shape |= {"spread": {"host": "off", "zone": "off"}}
    priorities = {f"d{number}": _PRIORITIES[number % 4] for number in range(tasks // _REPLICAS)}
    with fleet(master, _DOOMED, prefix="doomed"):
        client.submit(*(shape | {"name": name, "priority": each} for name, each in priorities.items()))
        for name in priorities:
            client.wait(name, timeout_s=120)
    names = [f"doomed-{number}" for number in range(_DOOMED)]
    rig.wait_for(
        lambda: all(each.state != "ready" for each in client.machines(*names)), "them to be missed", pause_s=0.5
    )
    held, news = sum(each.machine in names for job in priorities for each in client.status(job).tasks), client.watch()
    next(news)
    began_s, order, running, placed_s = time.monotonic(), dict[int, int](), set[int](), 0.0
    threading.Thread(target=client.abandon, args=names).start()
    for task in (task for each in news for task in each.tasks if task.machine not in names and task.job in priorities):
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

    def placements() -> float:
        return old.gauges()[_STARTS_AND_ENDS[0]]

    def is_at_rest() -> bool:
        before = placements()
        time.sleep(5)
        return placements() == before

    rig.wait_for(is_at_rest, "the last updates to end", timeout_s=600)
    old.process.kill()
    began_s = time.monotonic()
    new = stack.enter_context(rig.master(home, *options))
    rig.wait_for(answers, "an answer")
    yield "From kill -9 until status answers", f"{time.monotonic() - began_s:.1f} s"
    rig.wait_for(lambda: new.gauges()["links"] == machines, "the agents", timeout_s=900, pause_s=1)
    yield "Until every agent is back", f"{time.monotonic() - began_s:.0f} s"
    made = {name.split('"')[1]: n for name, n in new.gauges().items() if name.startswith("decisions_total")}
    yield "Decisions that the new master made", ", ".join(f"{n:,.0f} {outcome}" for outcome, n in made.items()) or "0"


def _measure(home: Path, stack: contextlib.ExitStack, asked: argparse.Namespace) -> Iterator[Row]:
    options = ["--listen", f"127.0.0.1:{free_port()}"]
    options += ["--database", stack.enter_context(Postgres()).new_database()] if asked.postgres else []
    options += ["--shards", asked.shards] if asked.shards else []
    master = stack.enter_context(rig.master(home, *options))
    for first in range(0, asked.machines, _AGENTS_IN_A_FLEET):
        stack.enter_context(fleet(master, min(asked.machines - first, _AGENTS_IN_A_FLEET), prefix=f"fake{first}"))
    system = {"kind": "system", "command": "x", "resources": {"cpu": "10m", "memory": "16Mi"}}
    master.client.submit(*(system | {"name": f"s{number}"} for number in range(_SYSTEM_JOBS)))
    jobs = deque(itertools.islice(_numbers, (asked.tasks - asked.rate) // _REPLICAS))
    for start in range(0, len(jobs), 500):
        master.client.submit(*map(_job, itertools.islice(jobs, start, start + 500)))
        master.wait_for_tasks(pending=0)
    master.wait_for_tasks(healthy=len(jobs) * _REPLICAS + _SYSTEM_JOBS * asked.machines)
    yield from _stream(master, jobs, 1, asked.rate, churn=False)
    yield from _at_rest(master, asked.idle)
    yield from _stream(master, jobs, asked.minutes, asked.churn, churn=True)
    yield from _loss(master)
    yield from _restart(home, options, master, stack, asked.machines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=10_000)
    parser.add_argument("--tasks", type=int, default=300_000)
    parser.add_argument("--rate", type=int, default=100_000, help="how many of the tasks arrive in the last minute")
    parser.add_argument("--churn", type=int, default=100_000, help="tasks that start, and that end, in a minute")
    parser.add_argument("--minutes", type=float, default=10, help="minutes of churn")
    parser.add_argument("--idle", type=float, default=30, help="seconds to measure while idle")
    parser.add_argument("--shards", help="the master's option of that name")
    parser.add_argument("--postgres", action="store_true", help="start PostgreSQL and use it instead of SQLite")
    asked = parser.parse_args()
    print(rig.hardware())
    with rig.scratch() as home, contextlib.ExitStack() as stack:
        for what, figure in _measure(home, stack, asked):
            print(f"{what:40}{figure}", flush=True)


if __name__ == "__main__":
    main()
