"""Measures the CPU time for each task placed, beside kube-scheduler on the same work in the same run."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import engine, rig, workloads
from benchmarks.fake_cell import FakeCell, fake_cell

SCENARIOS = ("plain", "services", "spread", "own shapes", "preempt")


def peer(script: Path, programs: Path, scenario: str, machines: int, tasks: int) -> dict[str, Any]:
    """Run kube-scheduler's side, in a network namespace that has only loopback."""
    with rig.scratch() as home:
        work = ["--scenario", "plain" if scenario == "services" else scenario, "--pods", str(tasks)]
        if scenario == "own shapes":
            rows = (f"p{at},{cpu},{mib},0\n" for at, (cpu, mib) in enumerate(workloads.own_shapes(tasks)))
            (home / "pods.csv").write_text("name,cpu_milli,memory_mib,gpus\n" + "".join(rows))
            work = ["--pods-csv", str(home / "pods.csv")]
        isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        command = [*isolated, sys.executable, str(script), str(programs), "--nodes", str(machines), *work]
        result: dict[str, Any] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if result["placed"] != tasks:
        raise rig.RigError(f"the peer placed {result['placed']} of {tasks}")
    return result


def whole_master(cell: FakeCell, scenario: str, machines: int, tasks: int) -> tuple[float, float]:
    """Return the master's CPU seconds and the wall seconds, from the first request until every task is healthy.

    Each job is submitted in its own request, except that `services` are in one file for `run --wait`. The submissions,
    the heartbeats and the polling for the end all count. So does returning victims to the queue, whereas kube-scheduler
    only deletes them.
    """
    running, victims = (4 * machines, tasks) if scenario == "preempt" else (tasks, 0)
    if victims:
        cell.fill(running)
    jobs = workloads.peer_jobs(scenario, tasks)
    cell.wait_for_rest()
    cpu_s, started_s = cell.cpu_s(), time.monotonic()
    if scenario == "services":
        cell.run_and_wait(jobs)
    else:
        for job in jobs:
            cell.client.submit(job)
        cell.wait_for_tasks(healthy=running, placed=running, pending=victims)
    spent = cell.cpu_s() - cpu_s, time.monotonic() - started_s
    if any(cell.client.summary(job["name"]).healthy != job["replicas"] for job in jobs):
        raise rig.RigError("some of the tasks that were submitted are not healthy")
    cell.clear()
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", nargs=2, type=Path, metavar=("SCRIPT", "BIN_DIR"), help="kube_peer.py, and its programs"
    )
    parser.add_argument("--scenario", choices=SCENARIOS, action="append")
    parser.add_argument("--machines", type=int, default=5000)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3, help="how many runs of Packhorse to take the median of")
    asked = parser.parse_args()
    rows = []
    for scenario in asked.scenario or SCENARIOS:
        size = scenario, asked.machines, asked.tasks
        # Ours take seconds where the peer takes minutes, so one run would be at the mercy of a busy moment.
        ours = {}
        if scenario != "preempt":
            cost = engine.median(engine.alone(engine.peer_work, *size) for _ in range(asked.rounds))
            if cost.placed != asked.tasks:
                raise rig.RigError(f"placed {cost.placed} of {asked.tasks}")
            ours = {"engine": cost.planning_s, "pure core": cost.core_s}
        if scenario != "own shapes":
            with fake_cell(asked.machines) as cell:
                runs = sorted(whole_master(cell, *size) for _ in range(asked.rounds))
            ours["whole master"], wall_s = runs[asked.rounds // 2]
            print(f"{scenario}: all healthy after {wall_s:.1f} s", file=sys.stderr)
        theirs = peer(asked.peer[0], asked.peer[1], *size) if asked.peer else None
        for part, seconds in ours.items():
            peer_s = theirs and (
                sum(theirs["cpu_s"].values()) if part == "whole master" else theirs["cpu_s"]["kube-scheduler"]
            )
            figures = (seconds / asked.tasks * 1e6, peer_s and peer_s / asked.tasks * 1e6, peer_s and peer_s / seconds)
            rows.append((scenario, part, *(rig.figure(each or None) for each in figures)))
        if theirs:
            print(f"{scenario}: {json.dumps(theirs)}", file=sys.stderr)
    print(rig.hardware())
    rig.print_table(("Work", "Part", "Packhorse, µs a task", "Kubernetes, µs a task", "Times less"), rows)


if __name__ == "__main__":
    main()
