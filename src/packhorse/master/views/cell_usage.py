"""Computes the cell's total use, cheaply enough for every scrape of the metrics."""

from collections.abc import Iterator

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Columns, Ints
from packhorse.cell.need import FIRM, Dimension
from packhorse.model.machine import Machine, MachineState
from packhorse.scheduler.headroom import expected_peaks
from packhorse.scheduler.policy import Floats
from packhorse.scheduler.stranding import stranded
from packhorse.wire import api


def used_on(cell: Cell, machine: Machine) -> tuple[int, int]:
    """Return the CPU and memory in use on a machine.

    A machine that is silent or has no tasks counts as zero, because it sends no report to replace its last one.
    """
    if machine.state is not MachineState.READY or not cell.residents[machine.name]:
        return 0, 0
    last = cell.observed.recent_use.on(machine.name)
    return last.cpu_milli, last.memory_bytes


def each_total(cell: Cell) -> Iterator[tuple[str, api.Size]]:
    """Yield each total with its name. Each is computed separately, so the cell may change between them."""
    columns = cell.columns
    yield "capacity", capacity(columns)
    yield "requested", requested(cell)
    yield "allocated", allocated(columns)
    yield "used", used(cell)
    yield "reclaimed", _sum(columns.lent[columns.ready])
    yield "headroom", _headroom(columns)
    yield "stranded", _sum(stranded(cell, columns.ready.nonzero()[0]))


def totals(cell: Cell) -> api.UsageTotals:
    return api.UsageTotals(**dict(each_total(cell)))


def used(cell: Cell) -> api.Size:
    """Return the sum of `used_on` over all machines."""
    silent = {cell.columns.machines[row].name for row in np.flatnonzero(~cell.columns.ready[: len(cell.columns)])}
    last = cell.observed.recent_use.on_all_but(silent | {name for name, tasks in cell.residents.items() if not tasks})
    return api.Size(last.cpu_milli, last.memory_bytes)


def capacity(columns: Columns) -> api.Size:
    return _sum(columns.capacity[columns.ready])


def allocated(columns: Columns) -> api.Size:
    return _sum(charged_by_machine(columns)[columns.ready])


def charged_by_machine(columns: Columns) -> Ints:
    """Return the CPU and memory that each machine's tasks are charged."""
    charged = (columns.capacity - columns.free)[:, : Dimension.DISK] + columns.lent
    charged[:, Dimension.MEMORY] -= columns.memory_held
    return charged


def _headroom(columns: Columns) -> api.Size:
    """Sum production's expected peaks beyond its charges, up to each machine's free room."""
    rows = columns.ready.nonzero()[0]
    beyond = expected_peaks(columns)[rows] - (columns.capacity - columns.free)[rows, FIRM]
    return _sum(np.minimum(beyond, columns.free[rows, FIRM]).clip(0))


def _sum(by_machine: Floats | Ints) -> api.Size:
    return api.Size(*map(round, by_machine[:, : Dimension.DISK].sum(axis=0, dtype=float).tolist()))


def requested(cell: Cell) -> api.Size:
    """Sum the requests of the tasks on ready machines.

    This sums by job, and then subtracts the tasks on machines that are not ready. That is much faster than visiting
    every task.
    """
    cpu_milli = memory_bytes = 0
    for job in cell.jobs.values():
        if tasks := job.live_count:
            asked = job.job.spec.resources
            if len(job.specs) == 1 or all(each.resources == asked for each in job.specs.values()):
                cpu_milli = cpu_milli + tasks * asked.cpu_milli
                memory_bytes = memory_bytes + tasks * asked.memory_bytes
            else:
                for asked in (job.specs[each.version].resources for each in job.live()):
                    cpu_milli = cpu_milli + asked.cpu_milli
                    memory_bytes = memory_bytes + asked.memory_bytes
    for row in np.flatnonzero(~cell.columns.ready[: len(cell.columns)]).tolist():
        for assignment in cell.residents[cell.columns.machines[row].name].values():
            asked = cell.jobs[assignment.job].specs[assignment.version].resources
            cpu_milli = cpu_milli - asked.cpu_milli
            memory_bytes = memory_bytes - asked.memory_bytes
    return api.Size(cpu_milli, memory_bytes)
