"""Whether a parked job is worth another try, judged cheaply from the machines that have changed."""

from math import inf

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask, Rows
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.memo import Memo
from packhorse.cell.need import DIMENSION_NAMES, PLAIN
from packhorse.model.decision import Refusal
from packhorse.scheduler.allowance import Allowance
from packhorse.scheduler.preemption import may_preempt, within_reach
from packhorse.scheduler.sampling import filter_rows


class RequeueCheck:
    """Of some machines. Thousands of lanes may ask, so what they have in common is kept until the cell changes."""

    def __init__(self, cell: Cell, rows: Rows) -> None:
        self._cell, self.rows = cell, rows
        self._memo, self._as_of = Memo(), -1

    def still_lacking(self, job: JobState, known: tuple[Refusal, ...]) -> bool:
        """What it lacked, it lacks even with all that it could preempt."""
        return bool(known) and self._most(job)[1].get(known[-1].filter, inf) < (known[-1].needs or 0)

    def worth_trying(self, job: JobState, known: tuple[Refusal, ...]) -> bool:
        """It fits on one of them, or fails there for a new reason."""
        if self.still_lacking(job, known):
            return False
        reach = self._most(job)[0]
        if (
            job.scheduling.on_fallback
            and filter_rows(self._cell, job.fallback(), self.rows, reach, whole=False).room.any()
        ):
            return True
        _, room, funnel = filter_rows(self._cell, job, self.rows, reach, whole=False)
        return bool(room.any()) or any(new.cause not in [each.cause for each in known] for new in funnel.refusals[-1:])

    def _most(self, job: JobState) -> tuple[Mask | None, dict[str, int]]:
        cell, spec = self._cell, job.spec
        if self._as_of != cell.columns.changes:
            self._as_of = cell.columns.changes
            self._memo.clear()

        def compute() -> tuple[Mask | None, dict[str, int]]:
            reach = within_reach(cell, job, Allowance(cell, spec)) if may_preempt(cell, job) else None
            machines = Machines.of(cell.columns, self.rows, job.need)
            free = (machines if reach is None else cell.occupants.vacated(machines, reach, job.need)).free
            return reach, dict(zip(DIMENSION_NAMES, free[:, PLAIN].max(axis=0).tolist(), strict=True))

        return self._memo((spec.priority, spec.purchase, spec.preemption.evict_others), compute)
