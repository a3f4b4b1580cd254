"""Replaces the record of a job, a machine or a namespace, and wakes whatever the difference affects."""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.transaction.change_log import ChangeLog
from packhorse.control.transaction.dispatch import Dispatch
from packhorse.control.transaction.wakeups import Wakeups
from packhorse.model.job import TASK_SETTINGS, Job
from packhorse.model.machine import Machine
from packhorse.model.namespace import Namespace


class Updates:
    """Use these, and not `ChangeLog.record`, for a record whose change may affect running or waiting tasks."""

    def __init__(self, cell: Cell, log: ChangeLog, wakeups: Wakeups, dispatch: Dispatch) -> None:
        self._cell, self._log, self._wakeups, self._dispatch = cell, log, wakeups, dispatch

    def put_job(self, record: Job) -> None:
        """Record the job, and send new orders for the running tasks whose charge or settings have changed."""
        cell, job = self._cell, self._cell.jobs.get(record.key)
        before = (job.needs, _for_agents(job)) if job and job.live_count else None
        self._log.record(record)
        self._wakeups.due.add_requested(record.key)
        if not (job and before):
            return
        needs, sent = before
        to_resend = {version for version, facts in _for_agents(job).items() if sent.get(version, facts) != facts}
        changed = {version: need for version, need in job.needs.items() if needs.get(version, need) != need}
        for assignment in job.live() if changed or to_resend else ():
            version = assignment.version
            need = changed.get(version)
            if need or (version in to_resend and cell.booked):  # it may now end sooner than a booking expects
                self._wakeups.note_freed_room(cell.row(assignment))
            if assignment.active and (version in to_resend or (need and need.charge != needs[version].charge)):
                self._dispatch.run(assignment)

    def put_machine(self, machine: Machine) -> None:
        if (before := self._cell.machines.get(machine.name)) == machine:
            return
        self._log.record(machine)
        self._wakeups.note_machines_changed()
        # Whether it is ready or unreachable changes nothing for the tasks that it has.
        harmless = {name: getattr(machine, name) for name in ("state", "silent_since", "flapping", "suspect")}
        if not (before and structs.replace(before, **harmless) == machine):
            self._wakeups.revisit_all(each.job for each in self._cell.residents[machine.name].values())

    def put_namespace(self, namespace: Namespace) -> None:
        self._log.record(namespace)
        self._wakeups.note_machines_changed()  # who may use which room has changed, which has the same effect


def _for_agents(job: JobState) -> dict[int, tuple[object, ...]]:
    """Return, for each version, the values that agents must be sent again if they change, apart from the charge."""
    spec = job.spec
    of_the_job = spec.priority, spec.can_move, spec.is_observed, spec.at_most_once, job.job.estimate is None
    return {
        version: (*of_the_job, *(getattr(job.settings(version), name) for name in TASK_SETTINGS))
        for version in job.current | job.approved
    } | dict.fromkeys(job.specs.keys() - job.current - job.approved, of_the_job)
