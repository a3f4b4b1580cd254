"""A real master with fake agents, and the steps that rows take to set it up and to see its state."""

import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks import rig
from benchmarks.fake_cell import fleet
from benchmarks.wide import inputs
from benchmarks.wide.interfaces import TIMEOUT_S, Caller
from benchmarks.wide.prober import PROBE_NAMESPACE
from benchmarks.workloads import Document

_T = TypeVar("_T")

_FEWEST_MACHINES = 6  # two in each zone
_JOBS_IN_A_FILE = 1000
# No caller is throttled, and no timer moves tasks or lends their room in the middle of a measurement.
_MASTER_OPTIONS = ("--rate-limit", "1000000", "--rebalance-every", "never", "--lend-after", "never")


@dataclass(frozen=True)
class Sizing:
    """Turns a usual size into the size to run. `scale` shrinks a whole run, and `factor` is 1 or 10."""

    scale: float
    factor: int

    def of(self, usual: int, least: int = 1) -> int:
        return max(least, round(usual * self.scale)) * self.factor


@dataclass(frozen=True)
class Layout:
    """A kind of cell. All rows with the same layout share one master for each size, unless `shared` is off.

    A cell that has no `fill` is emptied of jobs after each row. A row must leave a filled cell as it found it.
    """

    name: str
    machines: int = 0
    grows: bool = True  # whether the cell has ten times the machines at ten times the size
    fill: Callable[["Cell"], None] | None = None
    shared: bool = True


class Cell:
    def __init__(self, master: rig.Master, caller: Caller, sizing: Sizing, machines: int, seed: int) -> None:
        self.master, self.caller, self.client = master, caller, caller.client
        self.sizing = sizing
        self.timeout_s = max(30, TIMEOUT_S * sizing.scale)
        self.machines = [f"fake-{number}" for number in range(machines)]
        self.rng = random.Random(seed)
        self._file_numbers = itertools.count()

    def new_path(self, suffix: str = "") -> Path:
        return self.master.directory.with_name(f"file-{next(self._file_numbers)}{suffix}")

    def write(self, text: str, suffix: str) -> Path:
        (path := self.new_path(suffix)).write_text(text)
        return path

    def job_files(self, jobs: Sequence[Document]) -> list[Path]:
        return [self.write("".join(map(_as_yaml, each)), ".yaml") for each in _batches(jobs)]

    def fleet(self, machines: int, prefix: str = "fake") -> AbstractContextManager[object]:
        """Keep fake machines connected for the length of a block."""
        shape = f"--cpu {inputs.MACHINE_CORES} --memory {inputs.MACHINE_GIB}Gi --gpus {inputs.MACHINE_GPUS}"
        return fleet(self.master, machines, *shape.split(), "--zones", "3", "--rack-size", "10", prefix=prefix)

    def has(self, **counts: int) -> bool:
        """Return whether the cell has this many tasks that are `pending`, `placed` and `healthy`."""
        gauges = self.master.gauges()
        return all(gauges[f'tasks{{state="{state}"}}'] == count for state, count in counts.items())

    def runs(self, tasks: int) -> bool:
        """Return whether the cell has exactly this many tasks, and all are healthy."""
        return self.has(healthy=tasks, placed=tasks, pending=0)

    def start(self, *jobs: Document) -> None:
        """Submit new jobs, and wait until all their tasks are healthy."""
        tasks = sum(job.get("replicas", len(self.machines)) for job in jobs)
        healthy = int(self.master.gauges()['tasks{state="healthy"}']) + tasks
        for each in _batches(jobs):
            self.client.submit(*each)
        self.wait(lambda: self.has(healthy=healthy), f"{healthy:,} healthy tasks")

    def wait(self, condition: Callable[[], object], what: str) -> None:
        rig.wait_for(condition, what, timeout_s=self.timeout_s, pause_s=0.1)

    def for_each(self, step: Callable[[_T], object], items: Iterable[_T]) -> None:
        """Take a step for each item, several at once so that they share commits."""
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(step, items))

    def clear(self) -> None:
        """Stop and remove the jobs of every namespace but the prober's."""
        jobs = [job for job in self.client.jobs() if job.namespace != PROBE_NAMESPACE]
        jobs.sort(key=lambda job: "running" in job.counts)  # no waiting job may take the room of one that stops
        self.for_each(lambda job: job.ended or self.client.stop(job.name, namespace=job.namespace), jobs)
        self.wait(lambda: self.runs(0), "the tasks to stop")
        self.for_each(lambda job: self.client.remove(job.name, namespace=job.namespace), jobs)


def _as_yaml(job: Document) -> str:
    """Write one field on each line. A YAML library would take longer to write the jobs than the master to run them."""
    return "---\n" + "".join(f"{field}: {json.dumps(value)}\n" for field, value in job.items())


def _batches(jobs: Sequence[Document]) -> Iterator[Sequence[Document]]:
    return (jobs[at : at + _JOBS_IN_A_FILE] for at in range(0, len(jobs), _JOBS_IN_A_FILE))


@contextmanager
def open_cell(layout: Layout, sizing: Sizing, seed: int) -> Iterator[Cell]:
    machines = layout.machines and sizing.of(layout.machines, _FEWEST_MACHINES) // (
        1 if layout.grows else sizing.factor
    )
    with ExitStack() as stack:
        master = stack.enter_context(rig.master(stack.enter_context(rig.scratch()), *_MASTER_OPTIONS))
        cell = Cell(master, stack.enter_context(closing(Caller(master))), sizing, machines, seed)
        if machines:
            stack.enter_context(cell.fleet(machines))
            cell.wait(lambda: master.gauges()['machines{state="ready"}'] == machines, "the machines to be ready")
        if layout.fill:
            layout.fill(cell)
        yield cell
