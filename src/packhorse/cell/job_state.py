"""One job and its assignments, indexed for the questions that control and scheduling ask."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from packhorse.cell.columns import Rows
from packhorse.cell.need import Need
from packhorse.model.attempt import Assignment
from packhorse.model.job import Job, JobKey, JobSpec


class JobState:
    def __init__(self, job: Job, earlier_specs: dict[int, JobSpec] | None = None) -> None:
        self.key: JobKey = job.key
        self.specs: dict[int, JobSpec] = dict(earlier_specs or {})
        self.needs: dict[int, Need] = {version: Need.of(spec) for version, spec in self.specs.items()}
        self.assignments: dict[int, Assignment] = {}  # all that are live, and each task's last
        self.by_task: dict[int, list[int]] = {}  # their ids, oldest first
        self._rows: dict[int, dict[int, int]] = {}  # version: id of an active assignment: its machine's row
        self.causes: dict[int, str] = {}  # for each task whose last decision is PENDING, that decision's cause
        # The rest is never stored. Reconciling finds it again, or it is of passing interest.
        self.waiting: dict[int, None] = {}  # tasks to place, in order
        self.last_failures: dict[str, int] = {}  # by machine: tasks that have failed for good since one succeeded
        self.in_transition = False  # some task is being replaced, so every report may matter
        self._adopt(job)

    def _adopt(self, job: Job) -> None:
        self.job = job
        self.specs[job.version], self.needs[job.version] = job.spec, Need.of(job.spec)
        # The versions whose tasks need no restart.
        self.current: set[int] = {job.version}
        for version, spec in self.specs.items():
            if job.run_since <= version < job.version and spec.runs_like(job.spec):
                self.current.add(version)

    @property
    def spec(self) -> JobSpec:
        return self.job.spec

    @property
    def need(self) -> Need:
        return self.needs[self.job.version]

    def put_job(self, job: Job) -> None:
        in_use = {assignment.version for assignment in self.assignments.values()}
        for version in [version for version in self.specs if version not in in_use]:
            del self.specs[version], self.needs[version]
            self._rows.pop(version, None)
        if job.stopped or not job.spec.runs_like(self.spec):
            self.causes.clear()
            self.last_failures.clear()
        self._adopt(job)

    def put(self, assignment: Assignment, row: int) -> Assignment | None:
        """Add or replace an assignment, and return the one replaced."""
        before = self.assignments.get(assignment.id)
        self.assignments[assignment.id] = assignment
        if not assignment.active:
            self._rows.get(assignment.version, {}).pop(assignment.id, None)
        elif before is None:
            self._rows.setdefault(assignment.version, {})[assignment.id] = row
        if before is None:
            self.by_task.setdefault(assignment.task, []).append(assignment.id)
            self.waiting.pop(assignment.task, None)
            self.causes.pop(assignment.task, None)
        return before

    def drop(self, assignment_id: int) -> None:
        self.by_task[self.assignments.pop(assignment_id).task].remove(assignment_id)

    def of_task(self, task: int) -> list[Assignment]:
        return [self.assignments[each] for each in self.by_task.get(task, ())]

    def live(self) -> Iterator[Assignment]:
        return (assignment for assignment in self.assignments.values() if assignment.live)

    def current_rows(self) -> Rows:
        """The machine of each active task that is up to date."""
        by_version = (rows.values() for version, rows in self._rows.items() if version in self.current)
        return np.fromiter(chain.from_iterable(by_version), np.intp)

    def finished(self, task: int) -> bool:
        """Whether the task has run to its own end, well or badly, and is not to be started again."""
        if not (ids := self.by_task.get(task)):
            return False
        last = self.assignments[ids[-1]]
        return last.version in self.current and last.result is not None and self.spec.retries is not None

    def indexes(self) -> list[int]:
        """The tasks that a service or batch job consists of."""
        skipped = set(self.job.skipped)
        return [index for index in range(self.spec.replicas + len(skipped)) if index not in skipped]
