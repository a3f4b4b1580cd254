"""Finds where and when a blocked job will first have room, so that the room can be booked for it.

Tasks with a `max_runtime` have known end times. The search bisects over those times, and at each one runs the filters
as if every task that ends by then had left. `claims` enforces the resulting booking.
"""

from bisect import bisect_left
from functools import cache
from itertools import islice

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Dimension
from packhorse.cell.occupants import ENDS_S, NEVER, SOME_DAY, TIER
from packhorse.model.attempt import OVERDUE_S
from packhorse.model.job import BookedRoom
from packhorse.scheduler.allowance import PreemptionAllowance
from packhorse.scheduler.claims import usable
from packhorse.scheduler.filters import domain_rules
from packhorse.scheduler.pick import Picker
from packhorse.scheduler.policy import Floats, Scores, Task
from packhorse.scheduler.ranking import rankers
from packhorse.scheduler.sampling import filter_rows
from packhorse.scheduler.static_filters import eligible

_MOST_MOMENTS = 64


class _ByRow:
    """A policy that looks up a fixed cost for each machine."""

    version, cacheable = 1, False
    parts: tuple[str, ...] = ("given",)

    def __init__(self, costs: Floats) -> None:
        self._costs = costs

    def score(self, machines: Machines, task: Task) -> Scores:
        return Scores(self._costs.take(machines.rows)[:, None])


def spots_without(cell: Cell, job: JobState, gone: Mask, tasks: list[int], costs: Floats) -> tuple[BookedRoom, ...]:
    """Return where as many tasks as possible would go if the occupants in `gone` left. `costs` is indexed by row."""
    own_machines = np.array(tasks, np.intp) if job.spec.kind.one_per_machine else None
    machines, room, _ = filter_rows(cell, job, own_machines, gone)
    room = room if own_machines is None else room.clip(max=1)
    if not len(feasible := room.nonzero()[0]):
        return ()
    machines, room = usable(cell, job, machines[feasible], gone), room.take(feasible)
    task, policy = Task(job.spec, job.need, cell), _ByRow(costs)
    picker = Picker(task, policy, machines, room, policy.score(machines, task), with_ports=False)
    soft_rules = [ranker for _, ranker in rankers(cell, job, (), machines, room)]
    return tuple(
        BookedRoom(each.machine, each.gpus) for each in picker.pick(tasks, domain_rules(cell, job), soft_rules)
    )


def soonest_room(cell: Cell, job: JobState) -> tuple[tuple[BookedRoom, ...], int | None] | None:
    """Return the spots for the job's next task, or for all of a gang or system job, and when they will be free.

    The time is None if a task in the way has no known end. The whole result is None if the work in the way never ends,
    so that a job never holds room that it cannot get.
    """
    table = cell.occupants.table
    tasks = list(islice(job.scheduling.waiting, None if job.spec.gang or job.spec.kind.one_per_machine else 1))
    job = job.as_seen_by(next(iter(tasks), None))
    certain = PreemptionAllowance(cell, job.spec).sure_victims()
    in_use = table[TIER] > 0
    # When each occupant ends. One that is already overdue may never end.
    ends_s = np.where(in_use & (table[ENDS_S] + OVERDUE_S > cell.now_s), table[ENDS_S], NEVER)
    costs = missing_share(cell, job)

    @cache
    def spots_at(moment_s: int) -> tuple[BookedRoom, ...]:
        return spots_without(cell, job, certain | (ends_s <= moment_s), tasks, costs)

    wanted = len(spots_at(SOME_DAY))
    if wanted < (len(tasks) if job.spec.gang else 1):
        return None
    moments = [*_moments(ends_s.take(cell.occupants.on(eligible(cell, job).nonzero()[0])[0])), SOME_DAY]
    first = moments[bisect_left(moments, True, hi=len(moments) - 1, key=lambda each: len(spots_at(each)) >= wanted)]
    return spots_at(first), None if first == SOME_DAY else first


def _moments(ends_s: Ints) -> list[int]:
    """Return the times at which room comes free. If there are many, keep a sample that is denser at the start."""
    known = np.unique(ends_s[ends_s < SOME_DAY])
    if len(known) > _MOST_MOMENTS:
        known = np.unique(known.take(np.geomspace(1, len(known), _MOST_MOMENTS).round().astype(np.intp) - 1))
    moments: list[int] = known.tolist()
    return moments


def missing_share(cell: Cell, job: JobState) -> Floats:
    """Return, for each machine, the largest fraction of any resource that the task lacks there.

    Machines that are already booked for the job get a slightly lower value, so that they win ties.
    """
    machines, need = Machines.all(cell.columns, job.need), job.need
    wanted = np.array(need.amounts[: Dimension.PORTS])
    shares: Floats = ((wanted - machines.free[:, : Dimension.PORTS]).clip(0) / wanted.clip(1)).max(axis=1)
    if need.devices:
        ready = (machines.gpu_free >= machines.share[:, None]).sum(axis=1)
        shares = np.maximum(shares, (need.devices - ready) / need.devices)
    shares[[cell.machines[spot.machine].number for spot in job.job.booking.spots] if job.job.booking else []] -= 1e-6
    return shares
