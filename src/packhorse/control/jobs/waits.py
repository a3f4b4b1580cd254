"""Lets jobs into the queue once their dependencies are met and their quota has room."""

from itertools import islice

from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.admission.dependencies import first_unmet, is_met
from packhorse.control.admission.quota import why_held_back
from packhorse.control.transaction.transaction import Transaction
from packhorse.model.decision import Grounds
from packhorse.model.job import Awaiting, Dependency, JobKey
from packhorse.scheduler.engine import could_ever_fit

_MOST_PASSED_OVER = 100


class Waits:
    """It is told of every job that is reconciled, so a new master rebuilds it from the records."""

    def __init__(self, txn: Transaction) -> None:
        self._txn, self._cell = txn, txn.cell
        self._dependents: dict[JobKey, dict[Dependency, dict[JobKey, None]]] = {}
        self._queuing: dict[str, None] = {}  # namespaces
        self._held: dict[JobKey, JobState] = {}

    def before_reconcile(self, job: JobState) -> None:
        """A job waits for one dependency at a time, and looks at them all again when that is met."""
        namespace = job.key.namespace
        if job.job.awaiting is Awaiting.DEPENDENCY and not job.job.stopped:
            if wanted := next((each for each in job.spec.after if not is_met(self._cell, namespace, each)), None):
                self._dependents.setdefault(JobKey(namespace, wanted.job), {}).setdefault(wanted, {})[job.key] = None
                self._txn.wakeups.watch(JobKey(namespace, wanted.job))
            else:
                queues = job.spec.queues_for_quota or why_held_back(self._cell, job, self._txn.clock.now.wall_s)
                self._let_on(job, Awaiting.QUOTA if queues else None)
        if job.job.awaiting is Awaiting.QUOTA:
            self._queuing[namespace] = None
        self._txn.wakeups.note_progress(job.key)

    def release(self) -> None:
        txn, cell = self._txn, self._cell
        for key in txn.wakeups.take_progressed():
            wants = self._dependents.get(key, {})
            for wanted in [each for each in wants if is_met(cell, key.namespace, each)]:
                txn.wakeups.revisit_all(wants.pop(wanted))
            if not wants:
                self._dependents.pop(key, None)
                txn.wakeups.unwatch(key)
        for namespace in list(self._queuing):
            queues = cell.tenants[namespace].queued.values() if namespace in cell.tenants else ()
            for queue in list(queues):
                while job := self._next_admitted([key for *_, key in islice(queue, _MOST_PASSED_OVER)]):
                    self._let_on(job, None)
            if not any(queues):
                del self._queuing[namespace]

    def note_held(self, job: JobState) -> None:
        if job.job.awaiting:
            self._held[job.key] = job

    def record_causes(self) -> None:
        """Why jobs are kept from the queue. Many are let in at once, so this waits until all is settled."""
        held, self._held = self._held, {}
        for job in held.values():
            self._explain(job)

    def _explain(self, job: JobState) -> None:
        if job.job.awaiting is Awaiting.QUOTA:
            grounds = why_held_back(self._cell, job, self._txn.clock.now.wall_s) or Grounds()
        elif job.job.awaiting is Awaiting.DEPENDENCY and (unmet := first_unmet(self._cell, job)):
            grounds = Grounds(note=unmet.chain[0])
        else:
            return
        self._txn.decisions.pending(
            job, list(islice(job.scheduling.waiting, job.spec.parallelism)), job.job.awaiting, grounds
        )

    def _next_admitted(self, keys: list[JobKey]) -> JobState | None:
        """Strictly in order, or a large job would starve. One that could never run is passed over."""
        for job in map(self._cell.jobs.__getitem__, keys):
            if not could_ever_fit(self._cell, job):
                continue
            if not why_held_back(self._cell, job, self._txn.clock.now.wall_s):
                return job
            if not why_held_back(self._cell, job, self._txn.clock.now.wall_s, alone=True):
                break
        return None

    def _let_on(self, job: JobState, awaiting: Awaiting | None) -> None:
        self._txn.log.record(structs.replace(job.job, awaiting=awaiting))
        self._txn.wakeups.revisit(job.key)
