"""Estimates a waiting job's position in the queue, and when its next task will start."""

import math
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Dimension, Need
from packhorse.cell.occupants import ENDS_S, SOME_DAY
from packhorse.model.decision import Obstacle
from packhorse.scheduler.allowance import outranks
from packhorse.scheduler.booking import soonest_room
from packhorse.scheduler.fair_share import level, share
from packhorse.scheduler.static_filters import eligible

_MOST_TASKS_AHEAD = 50_000


class QueueEstimate(NamedTuple):
    """A job's position in the queue, and its expected start if that can be known."""

    position: int  # counted in jobs, from 1
    start_s: float | None  # in cell time, if every task in the way takes its whole max_runtime


def estimate_start(cell: Cell, job: JobState) -> QueueEstimate | None:
    """Return the job's estimate, or None if it is not in the queue or the cell could never hold it."""
    if not job.placeable or job.scheduling.hopeless or job.spec.kind.one_per_machine or job.volumes:
        return None
    if not cell.external.has_a_scheduler(job.spec, cell.now_s):
        return None
    shares = {namespace: share(cell, namespace) for namespace in cell.tenants}

    def order(each: JobState) -> tuple[bool, int, float, int]:
        return *level(each), shares[each.key.namespace], each.job.arrival

    own = order(job)
    ahead = sorted(
        (j for j in cell.jobs.values() if j.placeable and not j.scheduling.hopeless and order(j) < own), key=order
    )
    if not ahead and job.scheduling.causes.get(next(iter(job.scheduling.waiting))) == Obstacle.BUDGET:
        lower = {tier.namespace for tier in cell.occupants.tiers if outranks(cell, job.spec, tier)}
        if (reopens_s := max((cell.tenants[name].window_empty_s for name in lower), default=0)) > cell.now_s:
            return QueueEstimate(1, reopens_s)
    if booking := job.job.booking:
        return QueueEstimate(len(ahead) + 1, booking.start_s)
    _, soonest_s = soonest_room(cell, job) or ((), None)
    turn_s = _turn_s(cell, job, ahead) if ahead else cell.now_s
    # Room that is booked for a job ahead is hidden from `soonest_room`, so the job's turn may be all that is known.
    start_s = max(soonest_s or (cell.now_s if ahead else math.inf), turn_s)
    return QueueEstimate(len(ahead) + 1, start_s if cell.now_s < start_s < math.inf else None)


def _amounts(need: Need) -> tuple[int, int, int]:
    return need.amounts[Dimension.CPU], need.amounts[Dimension.MEMORY], need.devices * need.device_share


def _turn_s(cell: Cell, job: JobState, ahead: list[JobState]) -> float:
    """Simulate the queue to find when the job's turn comes. Its machines count as one pool of CPU, memory and GPU."""
    usable, occupants = eligible(cell, job), cell.occupants
    if sum(queued.placeable for queued in ahead) > _MOST_TASKS_AHEAD:
        return math.inf
    machines = Machines.of(cell.columns, usable.nonzero()[0], job.need)
    free = np.array([*machines.free[:, :2].sum(axis=0), machines.gpu_free.sum()], float)
    places, _ = occupants.on(machines.rows)
    places = places[occupants.table[ENDS_S].take(places) < SOME_DAY]
    ending = sorted(
        (float(occupants.table[ENDS_S, place]), _amounts(owner.needs[assignment.version]))
        for place in places.tolist()
        for owner, assignment in [occupants.at(place)]
    )
    now_s = cell.now_s
    for queued in (*(other for other in ahead if (eligible(cell, other) & usable).any()), job):
        at_once = queued.placeable if queued.spec.gang else 1
        amounts = tuple(at_once * amount for amount in _amounts(queued.need))
        for _ in range(1 if queued is job else queued.placeable // at_once):
            while (free < amounts).any():
                if not ending:
                    return math.inf
                ends_s, freed = heappop(ending)
                now_s, free = max(now_s, ends_s), free + freed
            free -= amounts
            if (stay_s := queued.spec.longest_stay_s()) is not None:
                heappush(ending, (now_s + stay_s, (amounts[0], amounts[1], amounts[2])))
    return now_s
