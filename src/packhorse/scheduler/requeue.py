"""Decides cheaply whether a parked job is worth planning again, by looking only at the machines that changed."""

from math import inf

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask, Rows
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.memo import Memo
from packhorse.cell.need import DIMENSION_NAMES, PLAIN
from packhorse.model.decision import Refusal
from packhorse.scheduler.allowance import PreemptionAllowance
from packhorse.scheduler.preemption import may_preempt, within_reach
from packhorse.scheduler.sampling import filter_rows


class RequeueCheck:
    """Tests parked jobs against a set of machines on which room has come free.

    Thousands of equivalence classes may be tested, so the work that they share is cached until the cell changes.
    """

    def __init__(self, cell: Cell, rows: Rows) -> None:
        self._cell = cell
        self.rows = rows
        self._memo = Memo()
        self._as_of = -1

    def still_lacking(self, job: JobState, known: tuple[Refusal, ...]) -> bool:
        """Return whether the resource that last blocked the job is still short, even with all that it may preempt."""
        return bool(known) and self._best_case(job)[1].get(known[-1].filter, inf) < (known[-1].needs or 0)

    def worth_trying(self, job: JobState, known: tuple[Refusal, ...]) -> bool:
        """Return whether the job fits on one of these machines, or fails on them for a reason that is not `known`."""
        if self.still_lacking(job, known):
            return False
        reach = self._best_case(job)[0]
        if (
            job.scheduling.on_fallback
            and filter_rows(self._cell, job.fallback(), self.rows, reach, whole=False).room.any()
        ):
            return True
        _, room, funnel = filter_rows(self._cell, job, self.rows, reach, whole=False)
        return bool(room.any()) or any(new.cause not in [each.cause for each in known] for new in funnel.refusals[-1:])

    def _best_case(self, job: JobState) -> tuple[Mask | None, dict[str, int]]:
        """Return the occupants that the job could displace, and the most of each resource that one machine then has."""
        cell, spec = self._cell, job.spec
        if self._as_of != cell.columns.changes:
            self._as_of = cell.columns.changes
            self._memo.clear()

        def compute() -> tuple[Mask | None, dict[str, int]]:
            reach = within_reach(cell, job, PreemptionAllowance(cell, spec)) if may_preempt(cell, job) else None
            machines = Machines.of(cell.columns, self.rows, job.need)
            free = (machines if reach is None else cell.occupants.vacated(machines, reach, job.need)).free
            return reach, dict(zip(DIMENSION_NAMES, free[:, PLAIN].max(axis=0).tolist(), strict=True))

        return self._memo((spec.priority, spec.purchase, spec.preemption.evict_others, job.job.awaits_moves), compute)
