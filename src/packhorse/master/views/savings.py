"""Estimates how many machines the cell could do without."""

import asyncio
import math

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.master.views.job_usage import observed, suggested
from packhorse.model.move import Goal
from packhorse.model.sizing import CpuMemory
from packhorse.scheduler.rebalance.planner import propose
from packhorse.scheduler.rebalance.tentative_cell import Scope
from packhorse.wire import api

_PLANNERS_EFFORT = 1000
# Work is counted in jobs. Reading one job's usage history costs as much as twenty jobs.
_WORK_PER_TURN = 1000
_WORK_OF_A_HISTORY = 20
_MOST_HISTORIES = 10_000


async def savings(cell: Cell) -> api.Savings:
    """Compute the savings.

    This yields to the event loop between its parts, so they describe slightly different moments.
    """
    charged, resized, all_read = await _running_work(cell)
    await asyncio.sleep(0)
    proposal = propose(cell, [Goal.EMPTY], Scope(effort=_PLANNERS_EFFORT))
    return api.Savings(
        idle=_idle(cell),
        could_be_emptied=sorted(proposal.emptied),
        needed_as_charged=machines_for(cell, charged),
        needed_as_suggested=machines_for(cell, resized),
        complete=proposal.complete and all_read,
    )


def _idle(cell: Cell) -> list[str]:
    columns = cell.columns
    rows = np.flatnonzero((columns.tasks == 0) & columns.ready)
    return sorted(columns.machines[row].name for row in rows.tolist())


async def _running_work(cell: Cell) -> tuple[CpuMemory, CpuMemory, bool]:
    """Return the running tasks' total charge, that total as suggested, and whether every history was read."""
    charged = [0, 0]
    resized = [0, 0]
    histories = 0
    work = 0
    for job in list(cell.jobs.values()):
        if (work := work + 1) >= _WORK_PER_TURN:
            await asyncio.sleep(work := 0)
        if not job.live_count:
            continue
        estimate, observe = job.job.estimate, job.spec.observe
        use = CpuMemory(estimate.cpu_milli, estimate.memory_peak_bytes) if estimate else None
        if use is None and job.key in cell.history and (histories := histories + 1) <= _MOST_HISTORIES:
            use = observed(cell, job.key, observe)
            work = work + _WORK_OF_A_HISTORY
        charge = job.need.charge
        for resource, (now, then) in enumerate(zip(charge, suggested(use, observe) if use else charge, strict=True)):
            charged[resource] += job.live_count * now
            resized[resource] += job.live_count * then
    return CpuMemory(*charged), CpuMemory(*resized), histories <= _MOST_HISTORIES


def machines_for(cell: Cell, work: CpuMemory) -> int:
    """Return how many machines of average size this work would fill completely, by its scarcer resource."""
    capacity = cell.columns.capacity[cell.columns.ready, : len(work)]
    if not len(capacity):
        return 0
    return math.ceil(round(float((np.array(work, float) / capacity.mean(axis=0).clip(1)).max()), 6))
