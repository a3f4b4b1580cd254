"""Routes events to the rules that handle them, and turns their effects into steps to commit."""

from collections.abc import Mapping
from typing import assert_never

from msgspec import Struct, structs

from packhorse.cell.cell import Cell
from packhorse.control import admission, maintenance
from packhorse.control.journal import Journal
from packhorse.control.liveness import Liveness
from packhorse.control.placing import place_slice
from packhorse.control.reconcile import reconcile
from packhorse.control.reports import take_reports
from packhorse.model import event as events
from packhorse.model.change import Batch, Credential, Snapshot
from packhorse.model.event import Event, Now
from packhorse.model.job import JobKey, Kind
from packhorse.model.order import Desired
from packhorse.model.settings import Settings
from packhorse.scheduler.engine import Engine
from packhorse.scheduler.policy import Policy
from packhorse.scheduler.queue import Queue
from packhorse.scheduler.workload import Workload


class Step(Struct, frozen=True):
    """The caller commits `batch`, and only then sends `messages`."""

    batch: Batch
    messages: dict[str, Desired]


class Controller:
    """`cell` runs ahead of the store by the changes that no step has committed yet."""

    def __init__(self, snapshot: Snapshot, settings: Settings, policies: Mapping[str, Policy], now: Now) -> None:
        self.cell, self.settings, self.policies = Cell(snapshot), settings, policies
        self._journal = Journal(self.cell, now)
        self._liveness = Liveness(self._journal, settings)
        self._queue = Queue(self.cell)
        self._engine = Engine(settings, policies)
        self._workload = Workload(self.cell)
        self._stuck: dict[JobKey, None] = {}

    def handle(self, event: Event, now: Now) -> None:
        """Apply an event, or raise RefusedError and change nothing."""
        journal = self._journal
        journal.now = now
        match event:
            case events.Heard():
                self._liveness.heard(event.machine)
                take_reports(journal, event.machine, event.reports)
            case events.Tick():
                self._liveness.tick()
            case events.Connected():
                self._liveness.connected(event.spec)
                take_reports(journal, event.spec.name, event.reports)
            case events.Disconnected():
                self._liveness.disconnected(event.machine)
            case events.Enrol():
                self._liveness.enrol(event)
            case events.Grant():
                journal.record(Credential(subject=event.subject, digest=event.digest))
            case events.Submit():
                admission.submit(journal, event, self.policies)
            case events.Scale():
                admission.scale(journal, event)
            case events.Stop():
                admission.stop(journal, event)
            case events.Remove():
                admission.remove(journal, event)
            case events.Drain():
                maintenance.drain(journal, event)
            case events.Retaint():
                maintenance.retaint(journal, event)
            case _:
                assert_never(event)

    @property
    def uncommitted(self) -> bool:
        return bool(self._journal.changes)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return self.uncommitted or self.has_work

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything to decide or to send, besides changes to commit."""
        journal = self._journal
        return bool(journal.dispatch or journal.unsettled or journal.freed_rows or self._queue.first())

    def step(self, now: Now) -> Step:
        """Work out what the events so far call for, with one slice of scheduling."""
        journal = self._journal
        journal.now = now
        self._settle()
        if mix := self._workload.revise(journal.arrivals):
            journal.record(mix)
        journal.arrivals.clear()
        place_slice(journal, self._queue, self._engine)
        self._settle()
        changes, journal.changes = journal.changes, []
        self.cell.counters.revision += bool(changes)
        return Step(Batch(structs.replace(self.cell.counters), changes), journal.dispatch.take())

    def _settle(self) -> None:
        journal, queue = self._journal, self._queue
        if journal.machines_changed or journal.freed_rows:  # an update that is stuck for room may now go on
            journal.unsettled |= self._stuck
        if journal.machines_changed:
            queue.wake_all()
            journal.unsettled |= {key: None for key, job in self.cell.jobs.items() if job.spec.kind is Kind.SYSTEM}
        while journal.unsettled:
            keys, journal.unsettled = journal.unsettled, {}
            for key in keys:
                self._reconcile(key)
        if journal.freed_rows:
            queue.wake_for(list(journal.freed_rows))
            journal.freed_rows.clear()
        if journal.neighbours_changed:
            queue.wake_for_neighbours()
        journal.machines_changed = journal.neighbours_changed = False

    def _reconcile(self, key: JobKey) -> None:
        self._queue.remove(key)
        self._stuck.pop(key, None)
        if (job := self.cell.jobs.get(key)) is None:
            return
        steps = reconcile(self.cell, job)
        for assignment, cause in steps.stop:
            self._journal.stop(assignment, cause)
        if steps.stop:
            self._journal.revisit(key)
            return
        job.waiting, job.in_transition = dict.fromkeys(steps.place), steps.in_transition
        job.causes = {task: cause for task, cause in job.causes.items() if task in job.waiting}
        if steps.stuck:
            self._stuck[key] = None
        if job.waiting:
            self._queue.add(job)
