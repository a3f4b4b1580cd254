"""The result of a consolidation: the machines that are kept, and the tasks that found no machine."""

from collections import Counter, OrderedDict

from msgspec import Struct

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.viewer import SEES_ALL
from packhorse.scheduler.engine import explain
from packhorse.scheduler.reasons import funnel_text
from packhorse.sim.experiments.consolidation.packing_cell import PackingCell
from packhorse.sim.experiments.footprint import Capacity

_EXPLAINED = 5


class Misfit(Struct, frozen=True):
    """A job with tasks that could not be placed."""

    namespace: str
    name: str
    tasks: int
    reason: str


class Consolidated(Struct, frozen=True, kw_only=True):
    """The result of one packing."""

    kept: list[str]  # machine names. A copy of M is named M+N.
    copies: int
    capacity: Capacity
    unplaced: int  # tasks that no number of machines would help
    misfits: list[Misfit]  # the jobs with the most unplaced tasks
    apart: int  # tasks that were placed, but not where their affinity requires


def outcome_of(packing_cell: PackingCell, apart: int) -> Consolidated:
    """Summarise a finished packing. This opens every machine, so that no reason blames a machine for being closed."""
    cell = packing_cell.cell
    kept = [cell.columns.machines[row].spec for row in packing_cell.used]
    packing_cell.set_open(range(len(cell.columns)))
    for job in packing_cell.system_jobs:
        packing_cell.want(job)
        job.scheduling.waiting = OrderedDict((row, 0.0) for row in job.scheduling.waiting if row in packing_cell.used)
    waiting = Counter({job.key: len(job.scheduling.waiting) for job in cell.jobs.values() if job.scheduling.waiting})
    return Consolidated(
        kept=sorted(each.name for each in kept),
        copies=len(packing_cell.used & packing_cell.origins.keys()),
        capacity=Capacity.of(kept),
        unplaced=waiting.total(),
        misfits=[Misfit(*key, tasks, _why(cell, cell.jobs[key])) for key, tasks in waiting.most_common(_EXPLAINED)],
        apart=apart,
    )


def _why(cell: Cell, job: JobState) -> str:
    return funnel_text(explain(cell, job, next(iter(job.scheduling.waiting))), SEES_ALL)
