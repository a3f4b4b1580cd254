"""Headroom: the room that production needs beyond its charges, for its machines to meet the compliance goals.

A charge is a percentile of a task's use, and several tasks can exceed theirs at the same time. So each production task
also has a *profile*: its mean use in each hour of the day, and a vector that describes its swings around the mean.
Profiles add up. The expected peak of a sum is its highest hour plus the length of its swing vector, so tasks that peak
together need more room than tasks that peak at different times.

A machine takes another production task only while that peak fits its capacity, in both CPU and memory. The headroom is
not subtracted from free room, so the lower bands can still use it.
"""

from collections.abc import Iterator

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Columns, Mask, Rows
from packhorse.cell.fit import UNBOUNDED, FitLimit, Machines, filled
from packhorse.cell.job_state import JobState
from packhorse.cell.loads import count_within, peaks, profile_of
from packhorse.cell.need import Dimension, Need
from packhorse.scheduler.policy import Floats

NAME = "headroom"


def headroom_bounds(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[FitLimit]:
    """Yield how many of the job's tasks each machine could take before its expected peak exceeded its capacity."""
    spec, columns, rows = job.spec, cell.columns, machines.rows
    if not (job.need.production and spec.needs_headroom):
        return
    profiles, positions, profiled = columns.profiles, rows, columns.profiled.take(rows)
    # (machines, 2): the CPU and memory that remain after the charges of production that has no profile.
    left = machines.capacity[:, : Dimension.DISK] - columns.unprofiled.take(rows, 0)
    if job.uses_headroom:
        left[:, Dimension.CPU] = UNBOUNDED
    if gone is not None and (leaving := _active_production(cell, rows, gone)):
        profiles, positions = profiles.take(rows, 0), np.arange(len(rows))
        for position, need in leaving:
            profiles[position] -= profile_of(need)
            profiled[position] -= need.profiles is not None
    room = filled(len(rows), max(spec.replicas, 1))
    count_within(profiles, positions, left, profile_of(job.need), columns.headroom, room)
    # A machine with no profiled task admits one by its charge. Otherwise a task with very high peaks could never run.
    is_first = profiled == 0
    if job.need.fits_by_peak:  # for any other task, the firm room has answered that
        is_first &= (left - profiles[positions, :, 0] >= job.need.charge).all(axis=1)
    yield FitLimit(NAME, np.maximum(room, is_first))


def _active_production(cell: Cell, rows: Rows, gone: Mask) -> list[tuple[int, Need]]:
    """Return the machine's position and the need of each production task in `gone` that has not been told to stop."""
    occupants = cell.occupants
    counted = gone & (occupants.table[Dimension.FIRM_CPU] > 0) & ~occupants.stopping()
    if not counted.any():
        return []
    places, positions = occupants.on(rows)
    chosen = counted.take(places)
    found = zip(positions[chosen].tolist(), map(occupants.at, places[chosen].tolist()), strict=True)
    return [(position, job.needs[each.version]) for position, (job, each) in found]


def expected_peaks(columns: Columns) -> Floats:
    """Return (machines, 2): production's peak CPU and memory, leaving out the rare excess that the goals allow."""
    found: Floats = columns.unprofiled[: len(columns)].astype(np.float64)
    rows = columns.profiled.nonzero()[0]
    found[rows] += peaks(columns.profiles.take(rows, 0), columns.headroom)
    return found
