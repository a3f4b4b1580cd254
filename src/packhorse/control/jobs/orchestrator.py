"""Runs a job's reconciler and acts on the result: it stops tasks, keeps their places, and marks the rest as waiting."""

from collections.abc import Callable, Sequence

from packhorse.cell.job_state import JobState
from packhorse.control.jobs.waiting_tasks import note_waiting
from packhorse.control.placement import swaps
from packhorse.control.placement.placing import Placer
from packhorse.control.rebalancing.mover import Mover
from packhorse.control.reconcilers.base import ReconcileResult
from packhorse.control.reconcilers.by_kind import reconciler_for
from packhorse.control.storage import volumes
from packhorse.control.transaction.context import RuleContext
from packhorse.model.job import JobKey

_COST_OF_EXAMINING = 0.1  # a task, compared with placing or stopping it


class Orchestrator:
    """The only caller of the reconcilers that acts on their results. It remembers when to revisit each job."""

    def __init__(
        self, ctx: RuleContext, placer: Placer, mover: Mover, hooks: Sequence[Callable[[JobState], None]]
    ) -> None:
        """`hooks` are called with each job before it is reconciled."""
        self._ctx = ctx
        self._cell = ctx.cell
        self._placer = placer
        self._mover = mover
        self._hooks = hooks
        self._revisit_at_s: dict[JobKey, float] = {}
        self._stuck: dict[JobKey, None] = {}
        self._counting_on_room: dict[JobKey, None] = {}

    def tick(self) -> None:
        self._ctx.wakeups.revisit_all(key for key, at_s in self._revisit_at_s.items() if at_s <= self._cell.now_s)

    def note_freed_room(self) -> None:
        """Revisit the jobs whose replacements are stuck for lack of room."""
        self._ctx.wakeups.revisit_all(self._stuck)

    def note_placements(self) -> None:
        """Revisit the jobs whose replacements count on free room, since another job may have taken it."""
        self._ctx.wakeups.revisit_all(self._counting_on_room)

    def reconcile(self, key: JobKey) -> JobState | None:
        """Give the job one turn. Return it, unless it has been removed or needs another turn."""
        self._stuck.pop(key, None)
        self._counting_on_room.pop(key, None)
        self._revisit_at_s.pop(key, None)
        if (job := self._cell.jobs.get(key)) is None:
            return None
        if job.scheduling.error:  # the findings of a turn that failed were never acted on
            job.scheduling.error = ""
            job.tallies.clear()
        for hook in (*self._hooks, self._mover.undo_failed_moves):
            hook(job)
        reconciler, just_stopped = reconciler_for(self._cell, job), set[int]()
        result = reconciler.reconcile()
        # No other job has a turn between a task's stop and its next placement, so none can take the room.
        while result.stop or any(swaps.swap(self._ctx, job, each) for each in result.swap):
            for assignment, cause in result.stop:
                self._ctx.assignments.stop(assignment, cause)
                just_stopped.add(assignment.task)
            self._mover.undo_failed_moves(job)
            result = reconciler.reconcile()
        self._ctx.reconciling.spend(1 + len(just_stopped) + len(result.reconsidered or ()) * _COST_OF_EXAMINING)
        self._note_waiting(job, result)
        untried = (task for task in result.keep_place if task in just_stopped or task not in job.scheduling.causes)
        self._placer.keep_places(job, [task for task in untried if task in job.scheduling.waiting])
        if result.unfinished or just_stopped:
            self._ctx.wakeups.revisit(key)
        if result.revisit_at_s is not None:
            self._revisit_at_s[key] = result.revisit_at_s
        if result.stuck:
            self._stuck[key] = None
        if result.counts_on_room:
            self._counting_on_room[key] = None
        return None if result.unfinished else job

    def _note_waiting(self, job: JobState, result: ReconcileResult) -> None:
        # After a restore, a machine that has yet to call may hold the task's data.
        if self._cell.observed.unheard and job.spec.volumes:
            result.place = [task for task in result.place if not volumes.lacks_a_volume(job, task)]
            self._revisit_at_s[job.key] = self._cell.now_s
        had_fallback = bool(job.scheduling.on_fallback)
        note_waiting(job, result, self._cell.now_s)
        if had_fallback or job.scheduling.on_fallback:
            self._cell.tenants[job.key.namespace].recount(job)
