"""The state of a cell, and how each change moves it."""

from msgspec import structs

from packhorse.cell.columns import Columns
from packhorse.cell.job_state import JobState
from packhorse.cell.labels import LabelIndex
from packhorse.model.attempt import Assignment
from packhorse.model.change import AssignmentDropped, Change, Credential, JobRemoved, Snapshot
from packhorse.model.decision import Decision, Outcome
from packhorse.model.event import NotFoundError
from packhorse.model.job import Job, JobKey, JobSpec
from packhorse.model.machine import Machine
from packhorse.model.mix import Mix
from packhorse.model.names import did_you_mean


class Cell:
    def __init__(self, snapshot: Snapshot) -> None:
        self.counters = structs.replace(snapshot.counters)
        self.columns = Columns()
        self.machines: dict[str, Machine] = {}
        self.jobs: dict[JobKey, JobState] = {}
        self.residents: dict[str, dict[int, Assignment]] = {}  # each machine's live assignments
        self.labelled = LabelIndex()
        self.mix = snapshot.mix
        self.healthy_tasks = 0
        self.credentials: dict[str, str] = {}  # subject: digest
        self.subjects: dict[str, str] = {}  # digest: subject
        for job in snapshot.jobs:
            self._put_job(job, snapshot.earlier_specs.get(job.key))
        records: list[Change] = [*snapshot.credentials, *snapshot.machines, *snapshot.assignments]
        for record in records:
            self.apply(record)
        for key, causes in snapshot.pending_causes.items():
            self.jobs[key].causes.update(causes)

    def job(self, key: JobKey) -> JobState:
        if key not in self.jobs:
            neighbours = (other.name for other in self.jobs if other.namespace == key.namespace)
            advice = did_you_mean(key.name, neighbours) or "`packhorse status` lists the jobs."
            raise NotFoundError(f"there is no job {key}; {advice}")
        return self.jobs[key]

    def machine(self, name: str) -> Machine:
        if name not in self.machines:
            advice = did_you_mean(name, self.machines) or "`packhorse machines` lists them."
            raise NotFoundError(f"there is no machine {name}; {advice}")
        return self.machines[name]

    def apply(self, change: Change) -> None:
        match change:
            case Assignment():
                self._put_assignment(change)
            case Decision():
                if change.outcome is Outcome.PENDING:
                    self.jobs[change.job].causes[change.task] = change.cause
            case AssignmentDropped():
                self.jobs[change.job].drop(change.id)
            case Job():
                self._put_job(change)
            case JobRemoved():
                del self.jobs[change.job]
                self.labelled.remove(change.job)
            case Mix():
                self.mix = change
            case Machine():
                self._put_machine(change)
            case Credential():
                self.subjects.pop(self.credentials.get(change.subject, ""), None)
                self.credentials[change.subject] = change.digest
                self.subjects[change.digest] = change.subject

    def _put_job(self, job: Job, earlier_specs: dict[int, JobSpec] | None = None) -> None:
        if state := self.jobs.get(job.key):
            state.put_job(job)
        else:
            state = self.jobs[job.key] = JobState(job, earlier_specs)
        self.labelled.put(state)

    def _put_assignment(self, assignment: Assignment) -> None:
        state = self.jobs[assignment.job]
        row = self.row(assignment)
        before = state.put(assignment, row)
        residents = self.residents[assignment.machine]
        self.healthy_tasks += assignment.progress.healthy - (before is not None and before.progress.healthy)
        if assignment.live:
            residents[assignment.id] = assignment
            if before is None:
                self.columns.take(row, assignment, state.needs[assignment.version])
        elif residents.pop(assignment.id, None):
            self.columns.release(row, assignment, state.needs[assignment.version])

    def _put_machine(self, machine: Machine) -> None:
        before = self.machines.get(machine.name)
        self.machines[machine.name] = machine
        residents = self.residents.setdefault(machine.name, {})
        # What a task takes can depend on the machine's spec, so a new spec means counting again.
        recounted = residents.values() if before and before.spec != machine.spec else ()
        held = [(each, self.jobs[each.job].needs[each.version]) for each in recounted]
        for assignment, need in held:
            self.columns.release(machine.number, assignment, need)
        self.columns.put(machine)
        for assignment, need in held:
            self.columns.take(machine.number, assignment, need)

    def row(self, assignment: Assignment) -> int:
        return self.machines[assignment.machine].number
