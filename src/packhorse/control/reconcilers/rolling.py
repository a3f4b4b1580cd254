"""The base of the reconcilers whose tasks are independent, and so can be replaced a few at a time.

Each task is examined alone, and only when something about it has changed. The findings are kept in a `Tally`, whose
totals say what is left of the job's allowance. So a report costs the same in a job of any size.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.tally import Tally
from packhorse.control.reconcilers.base import Reconciler, ReconcileResult, Stops
from packhorse.control.reconcilers.finding import SETTLED, Finding
from packhorse.control.reconcilers.replacement import AllowedDisruptions, Replacer, size_of
from packhorse.control.reconcilers.trial import TrialReplacer
from packhorse.model.attempt import OVERDUE_S, Assignment, StopCause

TASKS_IN_A_TURN = 256  # about the most that one turn examines or stops
_MUST_STOP = Finding(in_transition=True)


class RollingReconciler(Reconciler):
    """A subclass says when a task must leave its machine, and whether a task may run beside its replacement."""

    moves_off_drained_machines = False

    def __init__(self, cell: Cell, job: JobState) -> None:
        super().__init__(cell, job)
        self._examined: set[int] | None = None  # in this turn

    def must_leave(self, assignment: Assignment) -> StopCause | None:
        """Return why the assignment should move to another machine, or None if it may stay."""
        if self._job.volume(assignment.task):  # the task stays with its data
            return None
        if self._cell.given_up(assignment):
            return StopCause.MACHINE_LOST
        if assignment.moving_since is not None:
            return StopCause.MIGRATED
        is_drained = self.moves_off_drained_machines and self._cell.machines[assignment.machine].draining
        return StopCause.DRAINED if is_drained else None

    @property
    def max_surge(self) -> int:
        """How many replacements may start while their old tasks still run."""
        return 0

    @property
    def terms(self) -> tuple[object, ...]:
        return *super().terms, bool(self._job.spec.volumes and self._cell.observed.unheard)

    def allowed_disruptions(self) -> AllowedDisruptions:
        """Return how many more tasks may be disrupted now."""
        replacer = Replacer(self._cell, self._job, self.max_surge, self.must_leave)
        tally = self._tally("moving", replacer)
        tally.update(partial(self._examine, replacer, []))
        return replacer.allowed_disruptions(tally)

    def audit(self) -> Iterator[tuple[int, Finding | None, Finding, Stops]]:
        """Examine every task afresh, for the simulator. Yield it with its kept finding, if any, and its true one."""
        kept = self._tally("reconciling", replacer := self._replacer())
        for task in sorted({*range(self.end), *self._job.by_task}):
            stops = Stops()
            yield task, kept.known(task), self._examine(replacer, stops, task), stops

    def _updatable(self) -> Iterator[int]:
        """Yield the tasks that an update can reach, in the order in which it does."""
        return self._job.indexes()

    def _reconcile(self) -> ReconcileResult:
        """Examine the next tasks that are due, or on a second call those that the caller has just stopped."""
        replacer, stops = self._replacer(), Stops()
        tally = self._tally("reconciling", replacer)
        tasks = tally.take(TASKS_IN_A_TURN) if self._examined is None else tally.take_touched()
        examined = self._examined = (self._examined or set()).union(tasks)
        for task in tasks:
            tally.put(task, self._examine(replacer, stops, task))
        if stops:
            return ReconcileResult(stop=stops)
        return replacer.roll(tally, examined, may_stop=2 * TASKS_IN_A_TURN - len(examined))

    def _replacer(self) -> Replacer:
        cell, job = self._cell, self._job
        if not ((rollout := job.job.rollout) and job.approved):
            return Replacer(cell, job, self.max_surge, self.must_leave)
        canaries = 0 if rollout.promoted else job.spec.update.canaries(size_of(cell, job))
        return TrialReplacer(
            cell, job, self.max_surge, self.must_leave, rollout, list(islice(self._updatable(), canaries))
        )

    def _tally(self, purpose: str, replacer: Replacer) -> Tally[Finding]:
        job, now_s = self._job, self._cell.now_s
        tally = job.tally(purpose, (self.terms, replacer.terms), SETTLED, self.end)
        if now_s >= tally.expires_s:  # only one finding changes with time alone, when an exit becomes overdue
            tally.touched.update(tally.tasks(lambda finding: finding.exiting))
            tally.expires_s = now_s + OVERDUE_S
        return tally

    def _examine(self, replacer: Replacer, stops: Stops, task: int) -> Finding:
        """Return the task's finding, and add to `stops`. A task that is stopped is touched, and examined again."""
        live = [each for each in self._job.of_task(task) if each.live]
        if unconditional := self._unconditional_stops(live):
            stops += unconditional
            return _MUST_STOP
        return replacer.examine(task, live, stops) if self.wants(task) else SETTLED
