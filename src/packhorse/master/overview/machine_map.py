"""Encodes every machine's state and load in a few bytes, for the dashboard's map."""

import hashlib

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Columns, Ints
from packhorse.cell.need import WHOLE_DEVICE, Dimension
from packhorse.master.encoding import to_msgpack
from packhorse.master.views.cell_usage import charged_by_machine, used_on
from packhorse.scheduler.policy import Floats
from packhorse.scheduler.stranding import stranded
from packhorse.wire import api

_LACKING = 255


def machine_map(cell: Cell) -> api.MachineMap:
    columns = cell.columns
    tag, layout, rows = columns.derived_from_state("map", lambda: _layout(columns))
    gpus = columns.gpus[rows] * WHOLE_DEVICE
    capacity = np.column_stack((columns.capacity[rows, : Dimension.DISK], gpus))
    unusable = stranded(cell, rows)
    measures = {
        "allocated": np.column_stack((charged_by_machine(columns)[rows], gpus - columns.gpu_free[rows].sum(axis=1))),
        "used": np.array([used_on(cell, columns.machines[row]) for row in rows.tolist()]).reshape(-1, 2),
        "stranded": unusable[:, [Dimension.CPU, Dimension.MEMORY, -1]],
    }
    closed = (columns.draining | columns.cordoned | columns.faulty)[rows]
    return api.MachineMap(
        tag=tag,
        layout=layout,
        states=np.select([columns.lost[rows], ~columns.ready[rows], closed], [3, 2, 1]).astype(np.uint8).tobytes(),
        percents={
            f"{measure}.{resource}": _percent(amounts, whole)
            for measure, table in measures.items()
            for resource, amounts, whole in zip(("cpu", "memory", "gpu"), table.T, capacity.T, strict=False)
        },
    )


def _layout(columns: Columns) -> tuple[str, api.MapLayout, Ints]:
    """Return the layout's tag, the layout, and the column row of each machine in it."""
    rows = np.flatnonzero(~columns.removed[: len(columns)])
    specs = [columns.machines[row].spec for row in rows.tolist()]
    layout = api.MapLayout(
        names=[each.name for each in specs], zones=[each.zone for each in specs], racks=[each.rack for each in specs]
    )
    return hashlib.sha256(to_msgpack(layout)).hexdigest()[:16], layout, rows


def _percent(amounts: Floats | Ints, whole: Ints) -> bytes:
    """Return one byte per machine. Percentages are rounded up, so that 0 means none at all."""
    percent = np.ceil(np.round(100.0 * amounts / whole.clip(1), 6)).clip(0, _LACKING - 1)
    return np.where(whole > 0, percent, _LACKING).astype(np.uint8).tobytes()
