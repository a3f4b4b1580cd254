"""Runs a real master with fake agents on real connections, for other benchmarks to measure."""

import json
import math
import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from benchmarks import rig, workloads


class FakeCell:
    def __init__(self, master: rig.Master) -> None:
        self._master, self.client, self.wait_for_tasks = master, master.client, master.wait_for_tasks

    def cpu_s(self) -> float:
        """Return the master's CPU time, over all its processes."""
        return rig.cpu_s(self._master.processes)

    def run_and_wait(self, jobs: list[workloads.Document]) -> None:
        """Give the jobs to `packhorse run --wait`."""
        settings = {"PACKHORSE_CONFIG": str(self._master.directory / "client.toml")}
        command, text = [str(rig.PACKHORSE), "run", "--wait", "-"], "\n---\n".join(map(json.dumps, jobs))
        subprocess.run(command, input=text, text=True, env=os.environ | settings, check=True, capture_output=True)

    def wait_for_rest(self) -> None:
        """Wait for two seconds with at most one commit. While preemptions count, a resting master commits its time."""
        revisions = [-math.inf]

        def is_at_rest() -> bool:
            revisions.append(self.client.cell().revision)
            return revisions[-1] - revisions[-2] <= 1

        rig.wait_for(is_at_rest, "the master to come to rest", pause_s=2)

    def wait_for_steady_tasks(self) -> None:
        """Wait for the task counts to settle, in a large cell that is over five minutes old.

        Such a cell never stops committing, because its tasks lend the room that they leave idle.
        """

        counts: list[dict[str, float] | None] = [None]

        def is_steady() -> bool:
            counts.append({name: count for name, count in self._master.gauges().items() if name.startswith("tasks{")})
            return counts[-1] == counts[-2]

        rig.wait_for(is_steady, "tasks to stop coming and going", pause_s=2)

    def clear(self) -> None:
        """Stop the jobs, lowest priority first, so that no waiting job takes the room of one that has stopped."""
        jobs = sorted(self.client.jobs(), key=lambda job: job.priority)
        for job in jobs:
            self.client.stop(job.name)
        self.wait_for_tasks(placed=0)
        for job in jobs:
            self.client.remove(job.name)

    def fill(self, tasks: int) -> None:
        """Fill the cell with preemptible tasks that each take a quarter of a machine."""
        self.client.change_namespace("default", {"preemption_budget": "100%"})
        self.client.submit(*workloads.quarters("filler", tasks, "batch"))
        self.wait_for_tasks(healthy=tasks)


@contextmanager
def fake_cell(machines: int) -> Iterator[FakeCell]:
    with rig.scratch() as home, rig.master(home) as master, fleet(master, machines):
        yield FakeCell(master)


def fleet(master: rig.Master, machines: int, *options: str, prefix: str = "fake") -> AbstractContextManager[object]:
    command = [str(rig.PACKHORSE), "sim", "agents", *master.join_options, "--count", str(machines), "--prefix", prefix]
    log = master.directory.with_name(f"{prefix}.log")
    return rig.daemon([*command, *options], log, lambda: "are connected" in log.read_text())
