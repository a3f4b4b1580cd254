"""The hybrid policy, which is the default. It strands little capacity, and keeps few machines in use.

Free room is valued by what the usual tasks could do with it. `workload` learns their shapes, and a price for each
resource. To one shape, a machine's room is worth a blend of two measures: all of the room if one more such task fits
(weight 0.7), and the part that such tasks could fill before some resource ran out (weight 0.3). The machine's worth is
the weighted average over the shapes.

A placement lowers that worth. The `stranded` cost is the loss beyond the task's own value, in units of that value. If
tasks come in a few sizes, it also counts the room that none could then fill, such as 16 cores where all take 48 or 64.

The `opening` cost values an empty machine. A machine stays in use until its last task has left. Beside n other tasks,
the chance that the new one is the last is 1 / (n + 1), and that is the cost. So machines with few tasks are left to run
empty. A machine is opened to avoid stranding only while hardly any in use has room for the task. Otherwise each task
would leave the awkward room to the next, and many machines would stay half empty.

For measured production, the `peaks` cost from `levelling` takes the place of stranding. That cost also guards the room
that `growth` keeps. `fit` prefers the fuller machine, `priorities` prefers to mix production with lower priorities, and
`image` prefers a machine that already has the task's images and artifacts.
"""

import operator
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints
from packhorse.cell.compiled import compiled
from packhorse.cell.fit import Machines
from packhorse.cell.need import WHOLE_DEVICE, Dimension
from packhorse.model.inventory import NOMINAL_BYTES, Layer
from packhorse.scheduler import growth, kernels, levelling
from packhorse.scheduler.policy import Floats, Scores, Task
from packhorse.scheduler.stranding import MixArrays, mix_arrays

# These costs are relative to that of opening an empty machine, which is 1.
_RISKS_IDLE_GPUS = 1.5  # and as much again for leaving them less than `_KEPT_FOR_IDLE_GPUS` of the CPU or memory
_MIXES_PRIORITIES = -0.02
_OVERCOMMITS = 2.0
_LIMITS_GROWTH = 2.0
_TAKES_LAST_LARGE_ROOM = 4.0
_UNFILLABLE = 8.0  # the weight of room that no common shape can fill, whose loss is certain
_OPENING_WITH_TURNOVER = 2.0
_OPENING_FOR_WHOLE_GPUS = 0.25

_KEPT_FOR_IDLE_GPUS = 0.1
_ENOUGH_ROOM = 0.02  # the share of the machines in use that may have room for a task when another is opened for it
_STRANDED, _FIT, _PRIORITIES, _IMAGE, _PEAKS, _OPENING = range(6)
_FIRM_CPU = int(Dimension.FIRM_CPU)


class _Prepared(NamedTuple):
    """Everything about one task that does not depend on the machine."""

    task: Task
    mix: MixArrays
    need: Floats  # as `kernels.stranding_costs` takes it
    must_use_room: bool  # so many machines in use have room for it that stranding is no reason to open another
    risks_gpus: bool  # the task needs no GPU, and GPUs are priced too low for stranding to protect them
    side: int  # 1 for production, -1 for lower priorities, or 0 if the cell runs nothing of the other kind
    layers: tuple[Layer, ...]
    last_large_room: tuple[int, int] | None
    keeps_room_to_grow: bool


class Hybrid:
    """Prefers the machine on which the task strands the least, and which is likeliest to stay in use anyway."""

    version = 4
    parts = ("stranded", "fit", "priorities", "image", "peaks", "opening")
    cacheable = True
    packs = True

    def __init__(self) -> None:
        self._prepared: _Prepared | None = None  # kept because the engine asks about one task many times

    def variant(self, task: Task) -> tuple[bool, bool]:
        prepared = self._prepared_for(task)
        return prepared.must_use_room, prepared.keeps_room_to_grow

    def _prepared_for(self, task: Task) -> _Prepared:
        if self._prepared is None or self._prepared.task is not task:
            self._prepared = _prepare(task)
        return self._prepared

    def score(self, machines: Machines, task: Task) -> Scores:
        _, mix, need, must_use_room, risks_gpus, side, layers, large_room, room_to_grow = self._prepared_for(task)
        parts, device = np.zeros((len(machines), len(self.parts))), np.zeros(len(machines), np.int64)
        free, gpu_free, unfillable = machines.free, machines.gpu_free, _UNFILLABLE * task.cell.mix.regularity
        kernels.stranding_costs(
            free, gpu_free, machines.share, machines.rows, need, unfillable, must_use_room, *mix, parts, device
        )
        parts[:, _OPENING] = _opening_cost(machines, task) / (machines.tasks + 1)
        if task.need.profiles or (task.need.production and task.cell.columns.profiled_tasks):
            _add_levelling_costs(machines, task, large_room, parts)
        if room_to_grow:
            parts[:, _PEAKS] += _LIMITS_GROWTH * growth.limits_growth(task.cell.columns, machines, task.need)
        if risks_gpus or side:
            _add_neighbour_costs(machines.capacity, machines.free, machines.gpu_free, need, risks_gpus, side, parts)
        if layers:
            # The first term is the share that is missing, so that a small image matters too. The second grows with the
            # missing bytes, and levels off at 1.
            missing = task.cell.locality.bytes_to_fetch(layers).take(machines.rows)
            parts[:, _IMAGE] = 0.5 * missing / max(sum(each.size_bytes for each in layers), 1)
            parts[:, _IMAGE] += missing / (missing + NOMINAL_BYTES)
        return Scores(parts, device)


def _opening_cost(machines: Machines, task: Task) -> Floats | float:
    """Return what the task would pay for opening each machine.

    Where tasks stay for good, a stranded GPU is lost for good, and costs far more than a machine in use. Whole GPUs
    then only lean towards the machine that holds most. Where tasks come and go, stranded GPUs are soon freed.
    """
    if not task.need.devices:
        return 1.0
    for_whole = _OPENING_FOR_WHOLE_GPUS / machines.gpus if task.need.device_share == WHOLE_DEVICE else 0.0
    return _OPENING_WITH_TURNOVER * task.cell.mix.turnover + for_whole


@compiled
def _many_have_room(tasks: Ints, free: Ints, cpu_milli: int, memory_bytes: int, most: float) -> bool:
    """Return whether more than `most` of the machines in use have this much free."""
    found = 0
    for m in range(len(tasks)):
        if found > most:
            break
        found += tasks[m] > 0 and free[m, 0] >= cpu_milli and free[m, 1] >= memory_bytes
    return found > most


def _add_levelling_costs(machines: Machines, task: Task, large_room: tuple[int, int] | None, parts: Floats) -> None:
    """Keep production off overcommitted machines, and level measured production over the machines that are in use."""
    columns, need = task.cell.columns, task.need
    planned = machines.tasks - columns.tasks.take(machines.rows)
    rises, overcommits = levelling.rise_and_overcommit(columns, machines.rows, need, planned)
    parts[:, _PEAKS] = _OVERCOMMITS * overcommits
    if need.profiles:
        parts[:, _PEAKS] += rises
    if need.profiles and not need.devices:
        # Its charge is not what limits a machine, so it strands nothing but GPUs.
        parts[~machines.gpu_free.any(axis=1), :_PRIORITIES] = 0
        parts[machines.tasks > 0, _OPENING] = 0
    if large_room:
        row, spare = large_room
        parts[(machines.rows == row) & (planned >= spare), _PEAKS] += _TAKES_LAST_LARGE_ROOM


@compiled
def _add_neighbour_costs(
    capacity: Ints, free: Ints, gpu_free: Ints, need: Floats, risks_gpus: bool, side: int, parts: Floats
) -> None:
    """Add the penalty for using a machine with free GPUs to `stranded`, and fill in `priorities`."""
    for m in range(len(parts)):
        # Idle GPUs are the cell's most expensive resource even before there is demand, so risk stranding them last.
        for gap in gpu_free[m]:
            if risks_gpus and gap > 0:
                cpu_left, memory_left = (free[m, 0] - need[0]) / capacity[m, 0], (free[m, 1] - need[1]) / capacity[m, 1]
                parts[m, _STRANDED] += _RISKS_IDLE_GPUS * (1 + (min(cpu_left, memory_left) < _KEPT_FOR_IDLE_GPUS))
                break
        # Lower priorities give way when production's load spikes, so each machine should run some of both. The lead is
        # the CPU that production holds, less the CPU that lower priorities hold.
        production_lead = 2 * (capacity[m, 0] - free[m, _FIRM_CPU]) - (capacity[m, 0] - free[m, 0])
        if side * production_lead < 0:
            parts[m, _PRIORITIES] = _MIXES_PRIORITIES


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
    risks_gpus = not need.devices and _gpus_are_cheap(task.cell)
    large_room = levelling.last_large_room(task.cell, need) if need.profiles and not need.devices else None
    # Each of the job's other tasks could open a machine that has room too.
    columns = task.cell.columns
    most = _ENOUGH_ROOM * np.count_nonzero(columns.tasks) - (task.spec.replicas - 1)
    must_use_room = not need.devices and _many_have_room(columns.tasks, columns.free, *need.charge, float(most))
    layers, room_to_grow = task.cell.locality.layers(task.spec), growth.keeps_room_to_grow(columns, need)
    return _Prepared(task, mix, amounts, must_use_room, risks_gpus, side, layers, large_room, room_to_grow)
