"""The room that production needs beyond its charges, for its machines to meet the compliance goals.

A charge is a percentile, and tasks pass theirs together. So a machine takes production only while the peak of its
tasks' summed profiles fits. What that leaves free is still there for the lower bands.
"""

from collections.abc import Iterator

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Columns, Mask, Rows
from packhorse.cell.fit import FitLimit, Machines, filled
from packhorse.cell.job_state import JobState
from packhorse.cell.loads import count_within, peaks, profile_of
from packhorse.cell.need import Dimension, Need
from packhorse.model.job import Purchase
from packhorse.model.priority import Band
from packhorse.model.sizing import HOURS
from packhorse.scheduler.policy import Floats

NAME = "headroom"


def headroom_bounds(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[FitLimit]:
    """Monitoring, system jobs, gangs and reserved work are not held to it, since it could keep them out for good."""
    spec, columns, rows = job.spec, cell.columns, machines.rows
    if not job.need.production or spec.priority >= Band.MONITORING.lowest:
        return
    if spec.kind.one_per_machine or spec.gang or spec.purchase is Purchase.RESERVED:
        return
    profiles, positions, profiled = columns.profiles, rows, columns.profiled.take(rows)
    left = machines.capacity[:, : Dimension.DISK] - columns.unprofiled.take(rows, 0)
    if gone is not None and (leaving := _active_production(cell, rows, gone)):
        profiles, positions = profiles.take(rows, 0), np.arange(len(rows))
        for position, need in leaving:
            profiles[position] -= profile_of(need)
            profiled[position] -= need.profiles is not None
    room = filled(len(rows), max(spec.replicas, 1))
    count_within(profiles, positions, left, profile_of(job.need), room)
    # A task whose peaks no machine could meet still gets one that has no other such task.
    yield FitLimit(NAME, np.maximum(room, profiled == 0))


def _active_production(cell: Cell, rows: Rows, gone: Mask) -> list[tuple[int, Need]]:
    occupants = cell.occupants
    counted = gone & (occupants.table[Dimension.FIRM_CPU] > 0) & ~occupants.stopping()
    if not counted.any():
        return []
    places, positions = occupants.on(rows)
    chosen = counted.take(places)
    found = zip(positions[chosen].tolist(), map(occupants.at, places[chosen].tolist()), strict=True)
    return [(position, job.needs[each.version]) for position, (job, each) in found]


def peak_overlap(columns: Columns, rows: Rows, need: Need) -> Floats:
    """How much the task, beyond its mean CPU, would add to each machine's peak, against its own peak."""
    there, one = columns.profiles[:, 0].take(rows, 0), profile_of(need)[0]
    shares: Floats = (peaks(there + one) - peaks(there) - one[:HOURS].mean()) / max(float(peaks(one)), 1)
    return shares


def expected_peaks(columns: Columns) -> Floats:
    """(machines, 2): the CPU and memory that production will ask of each, bar what the goals forgive."""
    found: Floats = columns.unprofiled[: len(columns)].astype(np.float64)
    rows = columns.profiled.nonzero()[0]
    found[rows] += peaks(columns.profiles.take(rows, 0))
    return found
