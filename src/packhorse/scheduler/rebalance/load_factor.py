"""Measures how near a machine is to being overloaded.

A machine's *load factor* is scaled so that the machine is *hot* above 1. There are two kinds, and each takes the worse
of CPU and memory:

- The *present* one sets production's demand against 90% of the capacity, which leaves time to move a task. If the last
  week shows that such a demand is usual, and that the peaks of these hours fit, it takes the whole capacity. With the
  CPU of lower work that could move, the demand is also set against 105%.
- The *expected* one sets production's expected peak against 105% of the capacity. Placement fills a machine only to
  100%, so a little drift in the estimates moves nothing.
"""

from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Rows
from packhorse.cell.job_state import JobState
from packhorse.cell.loads import FIRST_PEAK, WIDTH, peaks, profile_of
from packhorse.cell.need import Dimension, Need
from packhorse.model.sizing import HOURS, CpuMemory, hour_of_day
from packhorse.scheduler.headroom import expected_peaks
from packhorse.scheduler.policy import Floats

TOLERANCE = 1.05
_WARNING = 0.1  # the share of the capacity at which a rising demand counts, times the cell's headroom
_USUAL = 1.02  # the history is rounded, so demand this far above its peaks is still usual


class Loads(NamedTuple):
    """What some tasks, or some machines, put on a machine. Loads add up."""

    demands: Ints  # (n, 3): production's CPU and memory, and the CPU of lower work that could move
    profiles: Ints  # (n, 2, WIDTH)

    def plus(self, other: "Loads", sign: int = 1) -> "Loads":
        return Loads(self.demands + sign * other.demands, self.profiles + sign * other.profiles)


def demand_of(job: JobState, need: Need, use: CpuMemory) -> tuple[int, int, int]:
    """Return one row of `Loads.demands`.

    Only observed production counts beyond its charge, because nothing else was promised more. Lower work that cannot
    move is throttled or evicted instead, so it counts for nothing.
    """
    if need.production and job.spec.is_observed:
        return *use, 0
    cpu_milli, memory_bytes = map(min, use, need.charge)
    return (cpu_milli, memory_bytes, 0) if need.production else (0, 0, cpu_milli * job.spec.may_move)


def task_loads(needs: list[Need], demands: list[tuple[int, int, int]]) -> Loads:
    profiles = np.array([profile_of(need) * need.production for need in needs], np.int64)
    return Loads(np.array(demands, np.int64).reshape(-1, 3), profiles.reshape(-1, 2, WIDTH))


def machine_loads(cell: Cell, rows: Rows, demands: Ints) -> Loads:
    profiles, flat = cell.columns.profiles.take(rows, 0), cell.columns.unprofiled.take(rows, 0)[..., None]
    profiles[..., :HOURS] += flat
    profiles[..., FIRST_PEAK:] += flat
    return Loads(demands, profiles)


def present(cell: Cell, rows: Rows, loads: Loads) -> Floats:
    """Return the present load factor of each load on the machine in the same position. One row can stand for all."""
    columns, hour = cell.columns, hour_of_day(cell.now_s)
    capacity, demands = columns.capacity[rows, : Dimension.DISK].clip(1), loads.demands[:, :2]
    usual = loads.profiles[..., [FIRST_PEAK + (hour + each) % HOURS for each in (-1, 0, 1)]].max(axis=-1)
    is_usual = (demands <= _USUAL * usual) & (usual <= capacity)
    scaled = demands / np.where(is_usual, 1, _warning_shares(cell))
    scaled[:, 0] = np.maximum(scaled[:, 0], (demands[:, 0] + loads.demands[:, 2]) / TOLERANCE)
    found: Floats = (scaled / capacity).max(axis=1)
    return found


def overall(cell: Cell, rows: Rows, loads: Loads) -> Floats:
    """Return the higher of the present and the expected load factor, in the manner of `present`."""
    capacity = cell.columns.capacity[rows, : Dimension.DISK].clip(1)
    expected = (peaks(loads.profiles, cell.columns.headroom) / capacity).max(axis=1) / TOLERANCE
    higher: Floats = np.maximum(expected, present(cell, rows, loads))
    return higher


def _warning_shares(cell: Cell) -> list[float]:
    return [1 - _WARNING * each for each in cell.columns.headroom]


def is_busy(cell: Cell, row: int) -> bool:
    """Return whether a machine's last report was high enough that it may be hot. It is a quick test."""
    machine = cell.columns.machines[row].spec
    wanted_milli = cell.observed.recent_use.on(machine.name).wanted_milli
    return wanted_milli > _warning_shares(cell)[0] * machine.cpu_milli or is_short_of_memory(cell, row)


def is_short_of_memory(cell: Cell, row: int) -> bool:
    """Return whether a machine's last report leaves it little memory."""
    machine = cell.columns.machines[row].spec
    return cell.observed.recent_use.on(machine.name).memory_bytes > _warning_shares(cell)[1] * machine.memory_bytes


def expected_to_overload(cell: Cell) -> list[int]:
    """Return the rows of the machines that are hot by their expected peaks."""
    columns = cell.columns
    is_over = expected_peaks(columns) > TOLERANCE * columns.capacity[: len(columns), : Dimension.DISK]
    rows: list[int] = np.flatnonzero(is_over.any(axis=1)).tolist()
    return rows


def is_hot_now(cell: Cell, row: int) -> bool:
    """Return whether a machine's present load factor, by its last report, is above 1."""
    if not is_busy(cell, row):
        return False
    demands = [(0, 0, 0)]
    for each in cell.residents[cell.columns.machines[row].name].values():
        if each.active and (use := cell.observed.recent_use.of(each)):
            job = cell.jobs[each.job]
            demands.append(demand_of(job, job.needs[each.version], CpuMemory(use.wanted_milli, use.memory_bytes)))
    rows = np.array([row])
    return bool(present(cell, rows, machine_loads(cell, rows, np.sum([demands], axis=1))) > 1)
