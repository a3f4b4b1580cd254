"""The hybrid policy, which is the default. It places a task where it strands the least capacity.

Free room is valued by what the usual tasks could do with it. `workload` learns their shapes, and a price for each
resource. To one shape, a machine's room is worth a blend of two measures: all of the room if one more such task fits
(weight 0.7), and the part that such tasks could fill before some resource ran out (weight 0.3). The machine's worth is
the weighted average over the shapes.

A placement lowers that worth. The `stranded` cost is the loss beyond the task's own value, in units of that value. So 0
strands nothing, 0.5 makes further room worth half the task useless, and -1 uses only room that was already stranded.

Four more costs are added. `fit` prefers the fuller machine. `priorities` prefers to mix production with lower
priorities. `image` prefers a machine that already has the task's images and artifacts. `peaks` keeps apart measured
production tasks whose CPU peaks coincide.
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
# A declared request is a guess, so little is lost by leaving room beside it. Measured work already has headroom, so it
# is packed tightly. That leaves whole machines free for large tasks, or to be switched off.
_MEASURED_FIT = 1.0
_FIRM_CPU = int(Dimension.FIRM_CPU)


class _Prepared(NamedTuple):
    """Everything about one task that does not depend on the machine."""

    task: Task
    mix: MixArrays
    need: Floats  # as `kernels.stranding_costs` takes it
    risks_gpus: bool  # the task needs no GPU, and GPUs are priced too low for stranding to protect them
    side: int  # 1 for production, -1 for lower priorities, or 0 if the cell runs nothing of the other kind
    layers: tuple[Layer, ...]


class Hybrid:
    """Prefers the machine on which the task strands the least, adjusted by the four lesser costs."""

    version = 3
    parts = ("stranded", "fit", "priorities", "image", "peaks")
    cacheable = True

    def __init__(self) -> None:
        self._prepared: _Prepared | None = None  # kept because the engine asks about one task many times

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
            # The first term is the share that is missing, so that a small image matters too. The second grows with the
            # missing bytes, and levels off at 1.
            missing = task.cell.locality.bytes_to_fetch(layers).take(machines.rows)
            parts[:, 3] = 0.5 * missing / max(sum(each.size_bytes for each in layers), 1)
            parts[:, 3] += missing / (missing + NOMINAL_BYTES)
        return Scores(parts, device)


@compiled
def _add_neighbour_costs(
    capacity: Ints, free: Ints, gpu_free: Ints, risks_gpus: bool, side: int, parts: Floats
) -> None:
    """Add the penalty for using a machine with free GPUs to `stranded`, and fill in `priorities`."""
    for m in range(len(parts)):
        # Idle GPUs are the cell's most expensive resource even before there is demand, so risk stranding them last.
        for gap in gpu_free[m]:
            if risks_gpus and gap > 0:
                parts[m, 0] += _RISKS_IDLE_GPUS
                break
        # Lower priorities give way when production's load spikes, so each machine should run some of both. The lead is
        # the CPU that production holds, less the CPU that lower priorities hold.
        production_lead = 2 * (capacity[m, 0] - free[m, _FIRM_CPU]) - (capacity[m, 0] - free[m, 0])
        if side * production_lead < 0:
            parts[m, 2] = _MIXES_PRIORITIES


def _gpus_are_cheap(cell: Cell) -> bool:
    """Return whether the cell has GPUs, and an average machine's GPUs are worth under 5% of its scarcest resource."""
    per_machine = cell.columns.derived("gpus per machine", lambda: int(cell.columns.gpus.sum()) / len(cell.columns))
    return per_machine > 0 and per_machine * sum(cell.mix.prices[-1:]) < 0.05


def _prepare(task: Task) -> _Prepared:
    mix, need = mix_arrays(task.cell), task.need
    *prices, per_device = task.cell.mix.prices or (0.0,)
    devices = need.devices * (need.device_share / WHOLE_DEVICE or 0.5)  # a share given as memory varies by machine
    value = sum(map(operator.mul, prices, need.amounts)) + per_device * devices
    # Costs are divided by the task's value. The floor keeps a nearly worthless task from magnifying rounding errors.
    amounts = np.array((*need.amounts[: kernels.AMOUNTS], need.devices, max(value, 1e-3)), np.float64)
    side = (1 if need.production else -1) * bool(task.cell.columns.tasks_by_band[not need.production])
    return _Prepared(
        task, mix, amounts, not need.devices and _gpus_are_cheap(task.cell), side, task.cell.locality.layers(task.spec)
    )
