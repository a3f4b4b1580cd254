"""Holds one job with its assignments, indexed for the questions that the controller and the scheduler ask."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from copy import copy
from itertools import chain, compress, filterfalse, islice
from typing import TypeVar

import numpy as np
from msgspec import structs

from packhorse.cell.columns import Rows
from packhorse.cell.leader_state import SchedulingState
from packhorse.cell.need import Need
from packhorse.cell.tally import Tallies, Tally
from packhorse.cell.task_rows import TaskRows
from packhorse.model.attempt import Assignment, End, Phase, StopCause, gang_failures
from packhorse.model.inventory import Volume
from packhorse.model.job import WHOLE_JOB_FIELDS, Job, JobKey, JobSpec

_Value = TypeVar("_Value", bound=Hashable)
_NO_ROWS = np.zeros(0, np.intp)
_STOPPED_TOGETHER = 8192


class JobState:
    """A job's record, the versions that are still in use, its assignments, and the counts that follow from them.

    Only its `Cell` changes it, apart from `scheduling`, `revision` and `tallies`. Several versions of a job can
    have tasks at once. A version is *current* if its tasks serve for the newest version without a restart, and a task
    of any other version is *outdated*.

    Some methods return a *view*, which is a shallow copy that shows the job to the filters as if something were
    different. A view shares its data with the original, so it is only for reading.
    """

    def __init__(self, job: Job, earlier_specs: dict[int, JobSpec] | None = None) -> None:
        self.key: JobKey = job.key
        self.specs: dict[int, JobSpec] = dict(earlier_specs or {})  # by version: the newest, and those still in use
        self.needs: dict[int, Need] = {}  # what one task takes, by version
        self.assignments: dict[int, Assignment] = {}  # by id: all that are live, and each task's last
        self.by_task: dict[int, list[int]] = {}  # the ids of each task's assignments, oldest first
        self._rows: dict[int, TaskRows] = {}  # of the active assignments, by version
        self._in_use: dict[int, int] = {}  # how many of `assignments` are of each version
        self.results: dict[int, End] = {}  # by task, for those that have finished and will not start again
        self.succeeded = 0  # how many of the results are successes
        self.live_count = 0  # how many assignments are live
        self.changes = 0  # rises with each change to an assignment or to its machine, so that watchers can notice it
        self.revision = 0  # the revision of the last commit that changes the job, which may not be made yet
        self._healthy: dict[int, int] = {}  # how many active assignments are healthy, by version
        self.last_healthy_at: dict[int, float] = {}  # when an assignment last became healthy, by version
        self.tallies = Tallies()
        self.moving: set[int] = set()  # the ids of the active assignments that rebalancing is replacing
        self.volumes: dict[int, Volume] = {}  # by task
        self.scheduling = SchedulingState()  # the only part that is not replicated
        self.home: str | None = None  # set only in a view from `at_home`: the machine that has the task's volume
        self.uses_headroom = False  # set only in a view from `using_headroom`
        self._adopt(job)

    def _adopt(self, job: Job) -> None:
        self.job = job
        self._skipped = frozenset(job.skipped)
        self.specs[job.version] = job.spec
        self._find_needs()
        # The current versions, whose tasks need no restart.
        self.current: set[int] = {job.version}
        for version, spec in self.specs.items():
            if job.run_since <= version < job.version and spec.runs_like(job.spec):
                self.current.add(version)
        self._find_approved()

    def _find_approved(self) -> None:
        """Find the versions that run like the last good one. There are none unless a trial restarts tasks."""
        self.approved: set[int] = set()
        if (rollout := self.job.rollout) and rollout.fallback in self.specs.keys() - self.current:
            good, since = self.specs[rollout.fallback], rollout.run_since or self.job.run_since
            earlier = (version for version in self.specs if since <= version <= rollout.fallback)
            self.approved = {version for version in earlier if self.specs[version].runs_like(good)}

    def _find_needs(self) -> None:
        self.needs = {version: Need.of_version(self.job, spec, version) for version, spec in self.specs.items()}

    def is_recharged_by(self, job: Job) -> bool:
        """Whether this new record of the job could change the `Need` of any live task."""
        before = self.job
        if not self.live_count or (job.estimate is before.estimate and job.spec is before.spec and not before.floor):
            return False
        return any(Need.of_version(job, spec, version) != self.needs[version] for version, spec in self.specs.items())

    @property
    def spec(self) -> JobSpec:
        """The spec of the newest version."""
        return self.job.spec

    @property
    def need(self) -> Need:
        """What one task of the newest version takes."""
        return self.needs[self.job.version]

    def put_job(self, job: Job) -> None:
        """Replace the job's record. A new version also drops the specs that nothing refers to any more."""
        if (job.version, job.stopped) == (self.job.version, self.job.stopped):
            before, self.job = self.job, job
            if (before.estimate, before.floor) != (job.estimate, job.floor):
                self._find_needs()
            if before.rollout is not job.rollout:
                self._find_approved()
            return
        in_use = {version for version, assignments in self._in_use.items() if assignments}
        old, skipped, was_current = self.job, self._skipped, self.current & in_use
        for version in self.specs.keys() - in_use - {job.rollout and job.rollout.fallback}:
            del self.specs[version]
            for by_version in (self._rows, self._in_use, self._healthy, self.last_healthy_at):
                by_version.pop(version, None)
        if job.stopped or not job.spec.runs_like(self.spec):
            self.scheduling.forget_causes()
            self.tallies.clear()
        self._adopt(job)
        self._follow_version(old, skipped, was_current, self.current & in_use)

    def _follow_version(self, old: Job, skipped: frozenset[int], was_current: set[int], current: set[int]) -> None:
        """Bring the results and the tallies in line with a new version. Scaling concerns only the tasks that differ."""
        if current != was_current or old.spec.kind is not self.spec.kind or old.spec.gang or self.spec.gang:
            self.tallies.clear()
            self._find_results()
            return
        ends = sorted((old.spec.replicas + len(skipped), self.end))
        for task in chain(range(*ends), skipped ^ self._skipped) if self.assignments or self.tallies else ():
            self.tallies.touch(task)
            if self.by_task.get(task):
                self._find_result(task)

    def tally(self, purpose: str, terms: object, blank: _Value, end: int) -> Tally[_Value]:
        """Return the tally that is kept for this purpose, or a new one if its terms have changed.

        The terms need not include which tasks the job has, or which versions are current. `end` is above the index of
        each task that the job should have.
        """
        if (tally := self.tallies.get(purpose)) is None or tally.terms != terms:
            tally = self.tallies[purpose] = Tally(terms, blank, self._tasks_to_tally(end))
        return tally

    def _tasks_to_tally(self, end: int) -> Sequence[int]:
        """A stopped job's tasks are taken in blocks, and within a block by machine.

        One message then stops several tasks, and one commit changes rows that are near each other in the database.
        """
        known = max(chain(self.by_task, self.scheduling.waiting, self.scheduling.causes), default=-1) + 1
        tasks = range(max(known, end))
        if not self.job.stopped:
            return tasks
        row_of = np.zeros(len(tasks), np.intp)
        for rows in self._rows.values():
            row_of[[self.assignments[each].task for each in rows.ids]] = rows.as_array(set())
        ordered: list[int] = np.lexsort((row_of, np.arange(len(tasks)) // _STOPPED_TOGETHER)).tolist()
        return ordered

    def pin(self, specs: dict[int, JobSpec]) -> None:
        """Replace the specs of these versions with copies that have image digests."""
        self.specs |= specs
        self.job = structs.replace(self.job, spec=self.specs[self.job.version])

    def volume(self, task: int | None) -> Volume | None:
        return self.volumes.get(task) if self.job.spec.volumes and task is not None else None

    def settings(self, version: int) -> JobSpec:
        """Return the spec whose time limits, retries, grace periods and checks apply to tasks of this version."""
        if rollout := self.job.rollout:
            new_checks_failed = rollout.halted and rollout.fallback in self.current
            if version in (self.current if new_checks_failed else self.approved):
                return self.specs[rollout.fallback]
        return self.job.spec if version in self.current else self.specs[version]

    def grace_s(self, version: int, cause: StopCause) -> float:
        """Return the time from SIGTERM to SIGKILL for a task of this version that is stopped for this cause.

        A task is told its notice when it starts, so the notice does not change in place as the grace period does.
        """
        return self.specs[version].notice_s if cause.gets_notice else self.settings(version).stop_grace_s

    def as_seen_by(self, task: int | None) -> "JobState":
        """Return a view for placing a waiting task: in the version that it is to get, and tied to its volume."""
        return (self.fallback() if task in self.scheduling.on_fallback else self).at_home(task)

    def at_home(self, task: int | None) -> "JobState":
        """Return a view whose `home` is the machine with the task's volume, if the task has one.

        Such a task goes back to that machine, even if that harms the job's spread.
        """
        if (volume := self.volume(task)) is None or self.spec.kind.one_per_machine:
            return self
        view = copy(self)
        view.home = volume.machine
        return view

    @property
    def has_fallback(self) -> bool:
        """Whether tasks can get the last good version during a trial. A gang's tasks must all run the same version."""
        return bool(self.approved and self.job.rollout and not self.specs[self.job.rollout.fallback].gang)

    def fallback(self) -> "JobState":
        """Return a view of the job in its last good version, or the job itself if it has no fallback."""
        if not (self.job.rollout and self.has_fallback):
            return self
        version, view = self.job.rollout.fallback, copy(self)
        spec = structs.replace(self.specs[version], **{name: getattr(self.spec, name) for name in WHOLE_JOB_FIELDS})
        view.job = structs.replace(self.job, spec=spec, version=version, avoided=(), excluded=())
        view.current, view.approved = self.approved, set()
        return view

    def waiting_by_version(self) -> list[Collection[int]]:
        """Group the waiting tasks: first those that are to get the last good version, and then the rest."""
        if not self.scheduling.on_fallback:
            return [self.scheduling.waiting]
        groups = (
            [task for task in self.scheduling.waiting if (task in self.scheduling.on_fallback) is good]
            for good in (True, False)
        )
        return [group for group in groups if group]

    def giving_way(self, tasks: Iterable[int], now_s: float) -> list[Assignment]:
        """Return the assignments that these tasks are leaving in order to start again.

        The tasks' next assignments may count on that room.
        """
        if self.live_count == self.active:
            return []
        own = self.live() if self.spec.gang else (each for task in tasks for each in self.of_task(task))
        return [each for each in own if each.is_giving_way(now_s)]

    def add(self, new: Sequence[Assignment], rows: Sequence[int]) -> None:
        """Add assignments of one version, which are on the machines in these rows."""
        version, by_task, scheduling = new[0].version, self.by_task, self.scheduling
        ids, tasks = [each.id for each in new], [each.task for each in new]
        self.assignments.update(zip(ids, new, strict=True))
        for task, assignment_id in zip(tasks, ids, strict=True):
            by_task.setdefault(task, []).append(assignment_id)
        scheduling.stop_waiting(tasks)
        self.tallies.touch_all(tasks)
        if version not in self._rows:
            self._rows[version], self._in_use[version], self._healthy[version] = TaskRows({}), 0, 0
        self._in_use[version] += len(new)
        is_active = [each.active for each in new]
        self._rows[version].extend(list(compress(ids, is_active)), compress(rows, is_active))
        self.live_count += len(new) if all(is_active) else sum(each.live for each in new)
        self.changes += 1
        for each, active in zip(new, is_active, strict=True):
            is_untried = each.healthy_at is None and each.moving_since is None and not each.progress.healthy
            if self.results or not (active and is_untried):
                self._note_progress(each, None)
        self._note_end_of_gang()

    def replace(self, assignment: Assignment) -> Assignment:
        """Replace an assignment with a later state of it, and return the earlier one."""
        before, self.assignments[assignment.id] = self.assignments[assignment.id], assignment
        self.changes += 1
        self.tallies.touch(assignment.task)
        if not assignment.active:
            self._rows[assignment.version].discard(assignment.id)
            self.live_count += assignment.live - before.live
        self._note_progress(assignment, before)
        if not self.live_count:
            self._note_end_of_gang()
        return before

    def _note_progress(self, assignment: Assignment, before: Assignment | None) -> None:
        version = assignment.version
        if assignment.moving_since is not None and assignment.active:
            self.moving.add(assignment.id)
        elif self.moving:
            self.moving.discard(assignment.id)
        if assignment.healthy_at is not None and assignment.healthy_at > self.last_healthy_at.get(version, 0):
            self.last_healthy_at[version] = assignment.healthy_at
        self._healthy[version] += _serving(assignment) - (before is not None and _serving(before))
        if (self.results or not assignment.live) and not self.job.spec.gang:
            self._find_result(assignment.task)

    def _note_end_of_gang(self) -> None:
        if self.job.spec.gang and not self.live_count and len(self.by_task) >= self.spec.replicas:
            self._find_results()

    def drop(self, assignment_id: int) -> None:
        dropped = self.assignments.pop(assignment_id)
        self.by_task[dropped.task].remove(assignment_id)
        self._in_use[dropped.version] -= 1
        self.tallies.touch(dropped.task)
        if dropped.lease:  # no other slot has this task index
            del self.by_task[dropped.task]

    def of_task(self, task: int) -> list[Assignment]:
        return [self.assignments[each] for each in self.by_task.get(task, ())]

    def live(self) -> Iterator[Assignment]:
        return (assignment for assignment in self.assignments.values() if assignment.live)

    def current_rows(self) -> Rows:
        """Return the machine's row of each active assignment that is current and is not being moved."""
        return self.rows_of(self.current, self.moving)

    def rows_of(self, versions: Collection[int], without: set[int]) -> Rows:
        """Return the machine's row of each active assignment of these versions, except those with the given ids."""
        found = [rows.as_array(without) for version, rows in self._rows.items() if version in versions and rows]
        return np.concatenate(found) if len(found) > 1 else found[0] if found else _NO_ROWS

    def oldest_current(self, most: int) -> list[Assignment]:
        """Return the first few active assignments that are current."""
        ids = chain.from_iterable(rows for version, rows in sorted(self._rows.items()) if version in self.current)
        return [self.assignments[each] for each in islice(ids, most)]

    def places(self) -> dict[int, int]:
        """Return the same rows as `current_rows`, by assignment id."""
        current = (rows.by_id().items() for version, rows in self._rows.items() if version in self.current)
        return {each: row for each, row in chain.from_iterable(current) if each not in self.moving}

    def with_places(self, places: dict[int, int]) -> "JobState":
        """Return a view in which the job's active assignments are on these rows."""
        view = copy(self)
        view._rows, view.moving = {self.job.version: TaskRows(places)}, set()
        return view

    def leaving(self, assignment: Assignment) -> "JobState":
        """Return a view in which this assignment is being replaced, and its task is the only one that waits."""
        view = copy(self)
        view.moving = self.moving | {assignment.id}
        view.scheduling = structs.replace(
            self.scheduling, waiting=OrderedDict({assignment.task: 0.0}), on_fallback=set()
        )
        return view

    def using_headroom(self) -> "JobState":
        """Return a view for a task that leaves an overloaded machine. It needs no headroom of CPU where it goes.

        An overload that is happening counts for more than one that is forecast.
        """
        view = copy(self)
        view.uses_headroom = True
        return view

    def awaits_retry(self, assignment: Assignment) -> bool:
        """Whether the assignment is of a batch task that has failed, and has not started again yet."""
        progress, is_wanted = assignment.progress, assignment.active and assignment.version in self.current
        between_attempts = progress.phase is Phase.STARTING and progress.failures > 0 and not progress.preparation
        return self.spec.kind.runs_to_completion and is_wanted and between_attempts and not assignment.withheld

    def may_swap(self, old: Assignment) -> bool:
        """Whether a task of the newest version could take the exact room of this outdated assignment.

        Its charge may be as high as the old task's request, so that the extra charge of a probation does not prevent
        it.
        """
        theirs, ours, asked = self.needs[old.version], self.need, self.specs[old.version].resources.sized
        alike = theirs.unsized() == ours.unsized() and self.specs[old.version].ports == self.spec.ports
        no_larger = all(
            new <= max(held, request) for new, held, request in zip(ours.charge, theirs.charge, asked, strict=True)
        )
        return old.active and old.version not in self.current and not self.spec.gang and alike and no_larger

    def in_place_of(self, old: Assignment) -> "JobState":
        """Return the same view as `leaving`, except that the new task needs no CPU or memory beyond the old one's."""
        view = self.leaving(old)
        view.needs = self.needs | {self.job.version: self.need.unsized()}
        return view

    @property
    def healthy(self) -> int:
        """How many active assignments are current and healthy."""
        return sum(self._healthy.get(version, 0) for version in self.current)

    @property
    def serving(self) -> int:
        """How many active assignments are healthy, in any version."""
        return sum(self._healthy.values())

    @property
    def active(self) -> int:
        """How many assignments are active, in any version."""
        return sum(map(len, self._rows.values()))

    def active_by_version(self) -> dict[int, int]:
        return {version: len(rows) for version, rows in self._rows.items()}

    @property
    def behind(self) -> int:
        """How many active assignments are outdated."""
        return sum(len(rows) for version, rows in self._rows.items() if version not in self.current)

    @property
    def has_ports(self) -> bool:
        return any(spec.ports for spec in self.specs.values())

    @property
    def complete(self) -> bool:
        """Whether it is a batch job in which every task has a result, or a function that has no slots."""
        if self.spec.slots:
            return not self.live_count
        return self.spec.kind.runs_to_completion and len(self.results) == self.spec.replicas and not self.job.awaiting

    @property
    def placeable(self) -> int:
        """How many of the waiting tasks may be placed now."""
        if self.job.awaiting:
            return 0
        if self.spec.parallelism is None:
            return len(self.scheduling.waiting)
        allowed = self.spec.parallelism - self.live_count + len(self.scheduling.still_assigned)
        return max(min(len(self.scheduling.waiting), allowed), 0)

    def members(self) -> list[Assignment]:
        """Return each task's last assignment, if that is current. For a gang, these were placed together."""
        last = (self.assignments[ids[-1]] for _, ids in sorted(self.by_task.items()) if ids)
        return [each for each in last if each.version in self.current and each.task < self.spec.replicas]

    def _find_result(self, task: int) -> None:
        last = self.assignments[self.by_task[task][-1]]
        self.succeeded -= self.results.pop(task, None) is End.SUCCEEDED
        counts = self.spec.kind.runs_to_completion and last.version in self.current and task < self.spec.replicas
        if counts and last.result:
            self.results[task] = last.result
            self.succeeded += last.result is End.SUCCEEDED

    def _find_results(self) -> None:
        members = self.members() if self.spec.kind.runs_to_completion and self._in_use.keys() & self.current else []
        self.results = {each.task: each.result for each in members if each.result}
        self.succeeded = sum(result is End.SUCCEEDED for result in self.results.values())
        if self.spec.gang and self.succeeded < self.spec.replicas:  # all its tasks succeed, or all fail
            given_up = self.job.given_up or (not self.live_count and gang_failures(members) > (self.spec.retries or 0))
            self.results = {each.task: End.FAILED for each in members if given_up}
            self.succeeded = 0

    @property
    def end(self) -> int:
        """One more than the highest task index of a service or batch job."""
        return self.job.spec.replicas + len(self._skipped)

    def has_index(self, task: int) -> bool:
        return task < self.end and task not in self._skipped

    def indexes(self) -> Iterator[int]:
        """Yield the task indexes of a service or batch job."""
        return filterfalse(self._skipped.__contains__, range(self.end))


def _serving(assignment: Assignment) -> bool:
    return assignment.progress.healthy and assignment.stop is None
