"""Holds jobs back from the queue until their dependencies are met and their quota has room."""

from itertools import islice

from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.admission.dependencies import first_unmet, is_met
from packhorse.control.admission.quota import why_held_back
from packhorse.control.transaction.context import RuleContext
from packhorse.model.decision import Grounds
from packhorse.model.job import Awaiting, Dependency, JobKey
from packhorse.scheduler.engine import could_ever_fit

_MOST_PASSED_OVER = 100  # how far into a namespace's quota queue to look for a job that can run


class Waits:
    """Tracks what each held job waits for. A new leader reconciles every job, which rebuilds this state."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        # By the job that is waited for and then by the dependency, the jobs that wait.
        self._dependents: dict[JobKey, dict[Dependency, dict[JobKey, None]]] = {}
        self._queuing: dict[str, None] = {}  # the namespaces that have jobs queued for quota
        self._held: dict[JobKey, JobState] = {}  # the jobs whose cause of waiting is yet to be recorded

    def before_reconcile(self, job: JobState) -> None:
        """Note what the job waits for. It waits for one dependency at a time, and then checks them all again."""
        namespace = job.key.namespace
        if job.job.awaiting is Awaiting.DEPENDENCY and not job.job.stopped:
            if wanted := next((each for each in job.spec.after if not is_met(self._cell, namespace, each)), None):
                self._dependents.setdefault(JobKey(namespace, wanted.job), {}).setdefault(wanted, {})[job.key] = None
                self._ctx.wakeups.watch(JobKey(namespace, wanted.job))
            else:
                queues = job.spec.queues_for_quota or why_held_back(self._cell, job, self._ctx.clock.now.wall_s)
                self._set_awaiting(job, Awaiting.QUOTA if queues else None)
        if job.job.awaiting is Awaiting.QUOTA:
            self._queuing[namespace] = None
        self._ctx.wakeups.note_progress(job.key)

    def release(self) -> None:
        """Wake the jobs whose dependency has been met, and admit the queued jobs for which quota has room."""
        ctx, cell = self._ctx, self._cell
        for key in ctx.wakeups.take_progressed():
            wants = self._dependents.get(key, {})
            for wanted in [each for each in wants if is_met(cell, key.namespace, each)]:
                ctx.wakeups.revisit_all(wants.pop(wanted))
            if not wants:
                self._dependents.pop(key, None)
                ctx.wakeups.unwatch(key)
        for namespace in list(self._queuing):
            queues = cell.tenants[namespace].queued.values() if namespace in cell.tenants else ()
            for queue in list(queues):
                while job := self._next_admitted([key for *_, key in islice(queue, _MOST_PASSED_OVER)]):
                    self._set_awaiting(job, None)
            if not any(queues):
                del self._queuing[namespace]

    def note_held(self, job: JobState) -> None:
        if job.job.awaiting:
            self._held[job.key] = job

    def record_causes(self) -> None:
        """Record why jobs are still held. Many are released at once, so this runs only after all are reconciled."""
        held, self._held = self._held, {}
        for job in held.values():
            self._explain(job)

    def _explain(self, job: JobState) -> None:
        if job.job.awaiting is Awaiting.QUOTA:
            grounds = why_held_back(self._cell, job, self._ctx.clock.now.wall_s) or Grounds()
        elif job.job.awaiting is Awaiting.DEPENDENCY and (unmet := first_unmet(self._cell, job)):
            grounds = Grounds(note=unmet.chain[0])
        else:
            return
        self._ctx.decisions.all_pending(job, job.spec.parallelism, job.job.awaiting, grounds)

    def _next_admitted(self, keys: list[JobKey]) -> JobState | None:
        """Return the next job in line if quota has room for it.

        The order is strict, or a large job would starve. Only a job that could never run, because no machine could hold
        it or it exceeds the whole quota, is passed over.
        """
        for job in map(self._cell.jobs.__getitem__, keys):
            if not could_ever_fit(self._cell, job):
                continue
            if not why_held_back(self._cell, job, self._ctx.clock.now.wall_s):
                return job
            if not why_held_back(self._cell, job, self._ctx.clock.now.wall_s, alone=True):
                break
        return None

    def _set_awaiting(self, job: JobState, awaiting: Awaiting | None) -> None:
        self._ctx.log.record(structs.replace(job.job, awaiting=awaiting))
        self._ctx.wakeups.revisit(job.key)
