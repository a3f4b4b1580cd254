"""Stranded capacity: free room that the workload cannot use, because another resource or the rest of a GPU is taken.

Stranding is measured against the mix of task shapes that `workload` learns. `MixArrays` lays the mix out for the
kernels that score placements. `stranded` computes the figure that users see. For each shape, everything free on a
machine is unusable if one more such task would not fit there, and so is any GPU gap that is too small for the shape.
The result for each resource is the average over the shapes, weighted by their demand for that resource.
"""

from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Columns, Ints, Mask, Rows
from packhorse.cell.fit import Machines, room_for
from packhorse.cell.need import PLAIN, Dimension, Need
from packhorse.model.job import Resources
from packhorse.model.mix import Mix, TaskShape
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.scheduler import kernels
from packhorse.scheduler.policy import Floats
from packhorse.scheduler.static_filters import model_will_do, with_gpu_model

_PLENTY = 1e30  # stands for 1 / 0: a resource that a shape does not need never limits it
_COMMON_SHARE = 0.25  # a shape that arrives this often, relative to the commonest, is counted on to fill room


def amounts_of(resources: Resources) -> tuple[float, ...]:
    """Return the five amounts that have a price: CPU, memory, disk, network and GPU devices."""
    gpus = resources.gpu_milli / WHOLE_GPU_MILLI
    return resources.cpu_milli, resources.memory_bytes, resources.disk_bytes, resources.network_bps, gpus


class MixArrays(NamedTuple):
    """A mix as NumPy arrays, in the order in which `kernels.stranding_costs` takes them."""

    models: Ints  # each machine's GPU model, as a code
    weights: Floats  # (models, shapes); 0 where the shape cannot use the model
    shapes: Floats  # (kernels.SHAPE_ROWS, shapes)
    prices: Floats  # of one unit of each of the five amounts
    gap_values: Floats  # the value of a gap of each size in thousandths, where an idle device is worth 1

    @classmethod
    def of(cls, columns: Columns, mix: Mix) -> "MixArrays":
        prices = np.array(mix.prices or (0.0,) * (kernels.AMOUNTS + 1))
        gap_values = np.array(mix.gap_values) if mix.gap_values else np.linspace(0, 1, WHOLE_GPU_MILLI + 1)
        model = columns.attribute("gpu_model")
        weights = np.zeros((len(model.values), len(mix.shapes)))
        shapes = np.zeros((kernels.SHAPE_ROWS, len(mix.shapes)))
        commonest = max((each.tasks for each in mix.shapes if not each.resources.gpu_milli), default=1.0)
        for at, shape in enumerate(mix.shapes):
            need, amounts = Need.of_resources(shape.resources), amounts_of(shape.resources)[: kernels.AMOUNTS]
            gpus = gpu_cost(shape.resources.gpu_milli, gap_values)
            value = float(prices @ (*amounts, gpus))
            per_unit = [1 / amount if amount else _PLENTY for amount in amounts]
            common = 0.0 if gpus else min(shape.tasks / commonest / _COMMON_SHARE, 1.0)
            shapes[:, at] = *per_unit, need.device_share, need.devices, value, value / gpus if gpus else 0.0, common
            will_do = model_will_do(shape.resources.gpu_models)
            weights[:, at] = [shape.weight * will_do(each) for each in model.values]
        return cls(model.codes.astype(np.int64), weights, shapes, prices, gap_values)


def mix_arrays(cell: Cell) -> MixArrays:
    return cell.columns.derived(("mix", cell.mix.revision), lambda: MixArrays.of(cell.columns, cell.mix))


def gpu_cost(gpu_milli: int, gap_values: Floats) -> float:
    """Return a request's cost in devices. A fraction costs the value that it takes from an idle device.

    That is more than its size if it leaves a useless gap, and it is never less than half its size.
    """
    devices = gpu_milli / WHOLE_GPU_MILLI
    return max(1 - float(gap_values[WHOLE_GPU_MILLI - gpu_milli]), devices / 2) if 0 < devices < 1 else devices


def stranded(cell: Cell, rows: Rows) -> Floats:
    """Return (rows, 5): the free CPU, memory, disk, network and GPU that is stranded. GPU is in millionths."""
    columns = cell.columns
    unusable, demand = np.zeros((len(rows), 5)), np.zeros(5)
    for shape in columns.derived(("holdable", cell.mix.revision), lambda: _holdable(columns, cell.mix)):
        need, wanted = Need.of_resources(shape.resources), shape.tasks * np.array(amounts_of(shape.resources))
        machines = Machines.of(columns, rows, need)
        fits: Mask = with_gpu_model(columns, shape.resources.gpu_models)[rows] & (room_for(columns, machines, need) > 0)
        lost = np.maximum(machines.free[:, PLAIN], 0) * ~fits[:, None]
        too_small = ~fits[:, None] | (machines.gpu_free < need.device_share)
        lost[:, Dimension.PORTS] = (np.maximum(machines.gpu_free, 0) * too_small).sum(axis=1)  # GPUs replace ports
        unusable += lost * wanted
        demand += wanted
    return unusable / np.maximum(demand, 1e-9)


def _holdable(columns: Columns, mix: Mix) -> list[TaskShape]:
    """Return the shapes that some empty machine could hold. The others say nothing about how well room is used."""

    def holders(resources: Resources) -> Mask:
        need, size = Need.of_resources(resources), len(columns)
        is_large_enough = (columns.capacity[:size] >= need.amounts).all(axis=1) & (columns.gpus[:size] >= need.devices)
        return with_gpu_model(columns, resources.gpu_models) & is_large_enough

    return [shape for shape in mix.shapes if holders(shape.resources).any()]
