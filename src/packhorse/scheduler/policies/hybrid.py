"""Hybrid: the least growth in stranded resources, then a warm image, peaks apart, mixed priorities and a tight fit.

Costs are in units of the task's own value, so a `stranded` of 0.5 means that placing it there makes room worth
half as much again useless to the workload. A negative one means that it uses room that was stranded.
"""

import operator
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints
from packhorse.cell.compiled import compiled
from packhorse.cell.fit import Machines
from packhorse.cell.need import FIRM, WHOLE_DEVICE, Dimension
from packhorse.model.inventory import NOMINAL_BYTES, Layer
from packhorse.scheduler import kernels
from packhorse.scheduler.headroom import peak_overlap
from packhorse.scheduler.policy import Floats, Scores, Task
from packhorse.scheduler.stranding import MixArrays, mix_arrays

_RISKS_IDLE_GPUS = 0.5
_MIXES_PRIORITIES = -0.02
_PEAKS_TOGETHER = 0.25
# A request is a guess, so little is lost by leaving room beside it. Measured work brings its own headroom,
# and is packed tightly, which leaves whole machines for large tasks, or to be switched off.
_MEASURED_FIT = 1.0
_FIRM_CPU = int(Dimension.FIRM_CPU)


class _Prepared(NamedTuple):
    task: Task
    mix: MixArrays
    need: Floats
    risks_gpus: bool
    side: int  # 1 for production and -1 for lower work, or 0 if the cell has none of the other
    layers: tuple[Layer, ...]


class Hybrid:
    version = 3
    parts = ("stranded", "fit", "priorities", "image", "peaks")
    cacheable = True

    def __init__(self) -> None:
        self._prepared: _Prepared | None = None  # the engine asks often about one task

    def score(self, machines: Machines, task: Task) -> Scores:
        if self._prepared is None or self._prepared.task is not task:
            self._prepared = _prepare(task)
        _, mix, need, risks_gpus, side, layers = self._prepared
        parts, device = np.zeros((len(machines), len(self.parts))), np.zeros(len(machines), np.int64)
        kernels.stranding_costs(
            machines.free, machines.gpu_free, machines.share, machines.rows, need, *mix, parts, device
        )
        if risks_gpus or side:
            _add_neighbour_costs(machines.capacity, machines.free, machines.gpu_free, risks_gpus, side, parts)
        if task.need.profiles:
            parts[:, 4] = _PEAKS_TOGETHER * peak_overlap(task.cell.columns, machines.rows, task.need)
            if not task.need.devices:
                left = machines.free[:, FIRM] / machines.capacity[:, FIRM].clip(1)
                parts[:, 1] += _MEASURED_FIT * left.mean(axis=1)
        if layers:
            # The share counts, so that a small image matters too, and so do the bytes, less and less.
            missing = task.cell.locality.bytes_to_fetch(layers).take(machines.rows)
            parts[:, 3] = 0.5 * missing / max(sum(each.size_bytes for each in layers), 1)
            parts[:, 3] += missing / (missing + NOMINAL_BYTES)
        return Scores(parts, device)


@compiled
def _add_neighbour_costs(
    capacity: Ints, free: Ints, gpu_free: Ints, risks_gpus: bool, side: int, parts: Floats
) -> None:
    for m in range(len(parts)):
        # GPUs that nobody wants yet are still the dearest thing in the cell, so they are put at risk last.
        for gap in gpu_free[m]:
            if risks_gpus and gap > 0:
                parts[m, 0] += _RISKS_IDLE_GPUS
                break
        # Lower-priority work beside production is what gives way when production's load spikes.
        production_lead = 2 * (capacity[m, 0] - free[m, _FIRM_CPU]) - (capacity[m, 0] - free[m, 0])
        if side * production_lead < 0:
            parts[m, 2] = _MIXES_PRIORITIES


def _gpus_are_cheap(cell: Cell) -> bool:
    """There are some, and an average machine's are priced at under a twentieth of its scarcest resource."""
    per_machine = cell.columns.derived("gpus per machine", lambda: int(cell.columns.gpus.sum()) / len(cell.columns))
    return per_machine > 0 and per_machine * sum(cell.mix.prices[-1:]) < 0.05


def _prepare(task: Task) -> _Prepared:
    mix, need = mix_arrays(task.cell), task.need
    *prices, per_device = task.cell.mix.prices or (0.0,)
    devices = need.devices * (need.device_share / WHOLE_DEVICE or 0.5)  # a share given as memory varies by machine
    value = sum(map(operator.mul, prices, need.amounts)) + per_device * devices
    # A task that is worth next to nothing at today's prices must not turn rounding errors into large costs.
    amounts = np.array((*need.amounts[: kernels.AMOUNTS], need.devices, max(value, 1e-3)), np.float64)
    side = (1 if need.production else -1) * bool(task.cell.columns.tasks_by_band[not need.production])
    return _Prepared(
        task, mix, amounts, not need.devices and _gpus_are_cheap(task.cell), side, task.cell.locality.layers(task.spec)
    )
