"""Cell compaction, as in Google's Borg paper: finds the fewest machines that hold a list of tasks.

The machine list is cloned until the workload fits, and machines and tasks are put in a seeded random order. A search
then finds the shortest prefix of the machines that leaves at most 0.2% of the tasks pending.
"""

import random
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

from msgspec import structs

from packhorse.formats.trace import TraceTask
from packhorse.model.machine import MachineSpec
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.sim.experiments.pack import PackingRun
from packhorse.supervisor.meter import settled_reservation

MAY_STAY_PENDING = 0.002
MOST_MACHINES = 200_000


class NeverFitsError(Exception):
    """No number of these machines would hold the workload."""


class CompactionRun(NamedTuple):
    """The input of one compaction."""

    machines: list[MachineSpec]
    tasks: list[TraceTask]
    settings: Settings
    seed: int


def check_can_fit(machines: list[MachineSpec], tasks: list[TraceTask]) -> None:
    """Raise NeverFitsError if too many tasks fit on no empty machine, since more machines would not help them."""
    empty = PackingRun(machines, Settings(), Policies(), 0)
    misfits = {each for each in {task.resources for task in tasks} if not empty.would_fit(each)}
    if (hopeless := sum(each.resources in misfits for each in tasks)) > MAY_STAY_PENDING * len(tasks):
        raise NeverFitsError(f"{hopeless:,} of {len(tasks):,} tasks fit on none of these machines, even when empty")


def fewest_machines(run: CompactionRun) -> int:
    tasks = random.Random(f"tasks {run.seed}").sample(run.tasks, len(run.tasks))
    tasks.sort(key=lambda task: not task.production)  # production first, so that nothing is preempted
    allowed, policies, copies = int(MAY_STAY_PENDING * len(tasks)), Policies(), 0

    def holds(cell: list[MachineSpec]) -> bool:
        packing, pending = PackingRun(cell, run.settings, policies, run.seed), 0
        for task in tasks:
            pending += packing.place(task) is None
            if pending > allowed:
                return False
        return True

    while (copies := copies + 1 + copies // 8) * len(run.machines) <= MOST_MACHINES:
        cell = [structs.replace(each, name=f"{each.name}.{copy}") for copy in range(copies) for each in run.machines]
        random.Random(f"machines {run.seed}").shuffle(cell)
        # The answer is seldom far above the bound by volume, so search upwards from there in growing strides.
        too_few = _by_volume(cell, tasks, allowed) - 1
        stride = max(too_few // 24, 1)
        while too_few < len(cell):
            if holds(cell[: (enough := min(too_few + stride, len(cell)))]):
                return bisect_left(range(enough), True, too_few + 1, key=lambda size: holds(cell[:size]))
            too_few, stride = enough, 2 * stride
    raise NeverFitsError(f"the workload does not fit on {MOST_MACHINES:,} machines")


def _by_volume(cell: list[MachineSpec], tasks: list[TraceTask], allowed: int) -> int:
    """Return a lower bound: the shortest prefix with enough of every resource, if the largest tasks stay pending."""
    offers = [(each.cpu_milli, each.memory_bytes, each.gpus * WHOLE_GPU_MILLI) for each in cell]
    kept = (settled_reservation(each.use or each.resources.sized, each.resources.sized) for each in tasks)
    asks = [(*amounts, each.resources.gpu_milli) for amounts, each in zip(kept, tasks, strict=True)]
    return 1 + max(
        bisect_left(list(accumulate(offered)), sum(sorted(asked)[: len(tasks) - allowed]))
        for offered, asked in zip(zip(*offers, strict=True), zip(*asks, strict=True), strict=True)
    )
