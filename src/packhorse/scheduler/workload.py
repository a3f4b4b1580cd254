"""Learns the *mix*: a summary of the arriving tasks, which the hybrid policy uses to value free room.

Arrivals are counted in buckets of similar size, and the counts decay beyond the last 200,000 or so tasks. The mix is
revised as tasks arrive and as the cell fills or grows. It has three main parts:

- Up to 48 common task *shapes*. A shape's weight grows with its number of tasks, and is higher if little of the cell's
  free room is of use to it. That keeps scarce GPU models for the tasks that need them.
- A *price* for each resource, which rises steeply with the demand for it relative to the cell's capacity.
- A value for each size of *gap*, the free part of a GPU. These are the dual prices of cutting the expected fractional
  tasks from the gaps that exist (`kernels.value_gaps`). A gap is worth little if there are already more like it than
  small tasks to fill them.
"""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.need import WHOLE_DEVICE
from packhorse.model.job import Resources
from packhorse.model.mix import ArrivalCounts, Bucket, Mix, TaskShape
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.scheduler import kernels
from packhorse.scheduler.policy import Floats
from packhorse.scheduler.stranding import MixArrays, amounts_of

MOST_SHAPES = 48
_MEMORY_TASKS = 200_000  # beyond this many tasks, all counts are scaled down, so older arrivals fade
_COVERED = 0.98  # the share of tasks that the shapes must cover
_MOST_FRACTIONS = 40
_FEW_SIZES = 4
_MOST_MACHINES_PRICED = 2048

# Price follows demand ÷ capacity to this power, so a resource under half the top pressure is almost free.
_PRICE_POWER = 5
# A shape's weight is divided by the share of the cell's room that it can use. If the mix needs GPUs, that share is
# first raised to this power. Otherwise the policy would waste gaps on GPUs in order to keep whole machines idle.
_SCARCITY_POWER_WITH_GPUS = 0.6


class Workload:
    """Counts the arriving tasks, and decides when to compute a new mix from them."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._tally: dict[Bucket, list[float]] = {}  # for each bucket: the task count, then the sum of each amount
        self._tasks = 0.0
        for shape in cell.mix.shapes:
            self._add(shape.resources, shape.tasks)
        self._reset_triggers()

    def tally(self) -> ArrivalCounts:
        """Return a copy of the counts, from which `resume` can continue."""
        buckets = {key: sums.copy() for key, sums in self._tally.items()}
        return ArrivalCounts(buckets, self._tasks, self._arrived, self._assignment, self._machines)

    def resume(self, tally: ArrivalCounts) -> None:
        self._tally, self._tasks = {key: sums.copy() for key, sums in tally.buckets.items()}, tally.tasks
        self._arrived, self._assignment, self._machines = tally.arrived, tally.assignment, tally.machines

    def _reset_triggers(self) -> None:
        self._arrived, self._assignment, self._machines = 0, self._cell.counters.assignment, len(self._cell.columns)

    def revise(self, arrivals: Iterable[tuple[Resources, int]]) -> Mix | None:
        """Count the arrivals, and return a new mix if one is due. Each new mix empties the score cache."""
        for resources, tasks in arrivals:
            if tasks > 0:
                self._add(resources, tasks)
                self._arrived += tasks
        cell, machines = self._cell, len(self._cell.columns)
        placed = cell.counters.assignment - self._assignment
        due = self._arrived > self._tasks / 5 or placed > max(500, machines / 2.5) or machines > 1.2 * self._machines
        if not (due and machines and self._tally):
            return None
        self._reset_triggers()
        self._decay()
        mix = _priced(cell, _common_shapes(self._tally), _fractions(self._tally))
        turnover = 1 - sum(cell.columns.tasks_by_band) / cell.counters.assignment if cell.counters.assignment else 0.0
        return structs.replace(mix, regularity=_regularity(self._tally), turnover=turnover)

    def _add(self, resources: Resources, tasks: float) -> None:
        gpu_milli = resources.gpu_milli
        if resources.gpu_memory_bytes and gpu_milli < WHOLE_GPU_MILLI:
            # Convert a request for GPU memory to a share of the commonest device.
            device = self._cell.columns.derived("commonest device", self._commonest_device_bytes)
            gpu_milli = min(
                max(gpu_milli, math.ceil(WHOLE_GPU_MILLI * resources.gpu_memory_bytes / device)), WHOLE_GPU_MILLI
            )
        *amounts, _ = amounts_of(resources)
        # Buckets are a quarter of an octave wide.
        cpu, memory, disk, network = (round(4 * math.log2(amount + 1)) for amount in amounts)
        key = cpu, memory, disk, network, min(gpu_milli, WHOLE_GPU_MILLI), resources.gpu_devices, resources.gpu_models
        sums = self._tally.setdefault(key, [0.0] * 6)
        for at, amount in enumerate((1, *amounts, gpu_milli)):
            sums[at] += tasks * amount
        self._tasks += tasks

    def _commonest_device_bytes(self) -> int:
        sizes = Counter(
            each.spec.gpu_memory_bytes for each in self._cell.columns.machines if each.spec.gpu_memory_bytes
        )
        return max(sizes, key=sizes.__getitem__, default=1)

    def _decay(self) -> None:
        if (kept := _MEMORY_TASKS / self._tasks) < 1:
            self._tally = {key: [each * kept for each in sums] for key, sums in self._tally.items() if sums[0] > 0.1}
            self._tasks *= kept


def _common_shapes(tally: dict[Bucket, list[float]]) -> list[TaskShape]:
    """Merge the buckets ever more coarsely until the commonest few cover almost all tasks, and return their means."""
    sums = np.array(list(tally.values()))
    for width, share_step in ((1, 1), (2, 10), (4, 25), (6, 50), (8, 50), (12, 100), (16, 125), (32, 250), (256, 999)):
        groups: dict[Bucket, int] = {}
        members = [
            groups.setdefault(
                (round(cpu / width), round(memory / width / 2), disk // (4 * width), network // (4 * width),
                 -(-share // share_step) if share < WHOLE_GPU_MILLI else -1, devices, models),
                len(groups),
            )
            for cpu, memory, disk, network, share, devices, models in tally
        ]  # fmt: skip
        merged = np.zeros((len(groups), sums.shape[1]))
        np.add.at(merged, members, sums)
        keys = list(groups)
        # Rank the groups by their task counts. A task that needs several GPUs counts once for each.
        common = np.argsort(-merged[:, 0] * [max(key[5], 1) for key in keys], kind="stable")[:MOST_SHAPES]
        if merged[common, 0].sum() >= _COVERED * merged[:, 0].sum():
            break
    shapes = []
    for at in common.tolist():
        tasks, *totals = merged[at].tolist()
        cpu, memory, disk, network, gpu_milli = (round(total / tasks) for total in totals)
        shapes.append(TaskShape(Resources(cpu, memory, disk, network, gpu_milli, gpu_models=keys[at][6]), tasks, 1.0))
    return shapes


def _regularity(tally: dict[Bucket, list[float]]) -> float:
    """Return 0 if the commonest few sizes make up half of the tasks without GPUs or less, and 1 from four fifths."""
    counts = sorted((sums[0] for key, sums in tally.items() if not key[5]), reverse=True)
    repeats = sum(max(each - 1, 0) for each in counts[:_FEW_SIZES])  # a size that has come only once proves nothing
    return min(max((repeats / max(sum(counts), 1) - 0.5) / 0.3, 0.0), 1.0)


def _fractions(tally: dict[Bucket, list[float]]) -> dict[int, float]:
    """Count the fractional GPU tasks by size, in thousandths. Exact sizes matter, so round only if there are many."""
    for step in (1, 10, 25):
        found: dict[int, float] = {}
        for key, sums in tally.items():
            if 0 < key[4] < WHOLE_GPU_MILLI:
                size = max(-(-key[4] // step) * step, 10)
                found[size] = found.get(size, 0.0) + sums[0]
        if len(found) <= _MOST_FRACTIONS:
            break
    return found


def _priced(cell: Cell, shapes: list[TaskShape], fractions: dict[int, float]) -> Mix:
    """Build the next mix: price the resources, value the GPU gaps, and weight the shapes."""
    columns = cell.columns
    in_use = np.flatnonzero(~(columns.lost | columns.draining)[: len(columns)])
    tasks = np.array([shape.tasks for shape in shapes])
    demand = tasks @ np.array([amounts_of(shape.resources) for shape in shapes])
    capacity = np.append(
        columns.capacity[in_use, : kernels.AMOUNTS].sum(axis=0, dtype=float), columns.gpus[in_use].sum()
    )
    pressure = np.divide(demand, capacity, out=np.zeros_like(demand), where=capacity > 0)
    # Scaled so that the scarcest resource of an average machine is worth 1.
    prices = (pressure / max(pressure.max(), 1e-30)) ** _PRICE_POWER * len(in_use) / np.maximum(capacity, 1)
    gap_values = _gap_values(columns.gpu_free[in_use], fractions, demand[-1]) if fractions and capacity[-1] else ()
    mix = Mix(cell.mix.revision + 1, tuple(shapes), tuple(prices.tolist()), gap_values)

    # Measure, on an evenly spaced sample of machines, what share of the free room's value each shape could use.
    rows = in_use[:: len(in_use) // _MOST_MACHINES_PRICED + 1]
    arrays = MixArrays.of(columns, mix)  # at this point, a weight is 1 if the shape can use the GPU model, else 0
    offers = np.zeros_like(arrays.weights)
    room = kernels.offers_by_model(
        columns.free[rows],
        columns.gpu_free[rows],
        arrays.models[rows],
        arrays.shapes,
        arrays.prices,
        arrays.gap_values,
        offers,
    )
    usable: Floats = (offers * arrays.weights).sum(axis=0) / max(room, 1e-30)
    weights = tasks / (usable + 0.02) ** (_SCARCITY_POWER_WITH_GPUS if demand[-1] else 1)
    # A shape that fits nowhere has no room left to protect, so it gets no weight, unless that is true of all shapes.
    weights[usable == 0] = 0 if usable.any() else weights[usable == 0]
    weighted = zip(shapes, (weights / weights.sum()).tolist(), strict=True)
    return structs.replace(mix, shapes=tuple(structs.replace(shape, weight=weight) for shape, weight in weighted))


def _gap_values(
    gpu_free: np.typing.NDArray[np.int64], fractions: dict[int, float], seen_gpus: float
) -> tuple[float, ...]:
    """Value each size of gap. Expect as much demand again as has been seen, or as much as fits if that is less."""
    # `gaps[g]` is the number of devices that have g thousandths free.
    gaps = np.bincount(gpu_free.clip(0).ravel() * WHOLE_GPU_MILLI // WHOLE_DEVICE, minlength=WHOLE_GPU_MILLI + 1)
    ahead = min(1.0, (gpu_free.clip(0).sum() / WHOLE_DEVICE + 1) / max(seen_gpus, 1e-9))
    values = np.empty(WHOLE_GPU_MILLI + 1)
    kernels.value_gaps(
        np.array(list(fractions)), np.array(list(fractions.values())) * ahead, gaps.astype(float), values
    )
    return tuple(values.round(5).tolist())
