"""One job and its assignments, indexed for the questions that control and scheduling ask."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from copy import copy
from functools import reduce
from itertools import chain

import numpy as np
from msgspec import structs

from packhorse.cell.columns import Rows
from packhorse.cell.leader_state import SchedulingState
from packhorse.cell.need import Need
from packhorse.model.attempt import Assignment, End, Phase, StopCause, gang_failures
from packhorse.model.inventory import Volume
from packhorse.model.job import WHOLE_JOB_FIELDS, Awaiting, Job, JobKey, JobSpec
from packhorse.model.namespace import Usage


class JobState:
    def __init__(self, job: Job, earlier_specs: dict[int, JobSpec] | None = None) -> None:
        self.key: JobKey = job.key
        self.specs: dict[int, JobSpec] = dict(earlier_specs or {})
        self.needs: dict[int, Need] = {}
        self.assignments: dict[int, Assignment] = {}  # all that are live, and each task's last
        self.by_task: dict[int, list[int]] = {}  # their ids, oldest first
        self._rows: dict[int, dict[int, int]] = {}  # version: id of an active assignment: its machine's row
        self.results: dict[int, End] = {}  # of the tasks that have run to their own end, and are not to start again
        self.succeeded = self.live_count = 0
        self.changes = 0  # to its assignments, for those who watch
        self.revision = 0  # of the last commit, made or to come, that changes it
        self._healthy: Counter[int] = Counter()  # active assignments, by version
        self.moving: set[int] = set()  # active assignments that rebalancing is replacing
        self.volumes: dict[int, Volume] = {}  # by task
        self.scheduling = SchedulingState()  # the only part that is not replicated
        self.home: str | None = None  # set only in a view from `at_home`: the machine that has the task's volume
        self._adopt(job)

    def _adopt(self, job: Job) -> None:
        self.job = job
        self.specs[job.version] = job.spec
        self._find_needs()
        # The versions whose tasks need no restart.
        self.current: set[int] = {job.version}
        for version, spec in self.specs.items():
            if job.run_since <= version < job.version and spec.runs_like(job.spec):
                self.current.add(version)
        self._find_approved()
        self._find_results()

    def _find_approved(self) -> None:
        """The versions that run like the last good one, while a version that needs a restart is on trial."""
        self.approved: set[int] = set()
        if (rollout := self.job.rollout) and rollout.fallback in self.specs.keys() - self.current:
            good, since = self.specs[rollout.fallback], rollout.run_since or self.job.run_since
            earlier = (version for version in self.specs if since <= version <= rollout.fallback)
            self.approved = {version for version in earlier if self.specs[version].runs_like(good)}

    def _find_needs(self) -> None:
        self.needs = {version: Need.of_version(self.job, spec, version) for version, spec in self.specs.items()}

    def is_recharged_by(self, job: Job) -> bool:
        """Whether, with this as its record, any of its tasks would count for something else."""
        before = self.job
        if not self.live_count or (job.estimate is before.estimate and job.spec is before.spec and not before.floor):
            return False
        return any(Need.of_version(job, spec, version) != self.needs[version] for version, spec in self.specs.items())

    @property
    def spec(self) -> JobSpec:
        return self.job.spec

    @property
    def need(self) -> Need:
        return self.needs[self.job.version]

    def put_job(self, job: Job) -> None:
        if (job.version, job.stopped) == (self.job.version, self.job.stopped):
            before, self.job = self.job, job
            if (before.estimate, before.floor) != (job.estimate, job.floor):
                self._find_needs()
            if before.rollout is not job.rollout:
                self._find_approved()
            return
        in_use = {assignment.version for assignment in self.assignments.values()}
        in_use |= {job.rollout.fallback} if job.rollout else set()
        for version in [version for version in self.specs if version not in in_use]:
            del self.specs[version]
            self._rows.pop(version, None)
        if job.stopped or not job.spec.runs_like(self.spec):
            self.scheduling.causes.clear()
        self._adopt(job)

    def pin(self, specs: dict[int, JobSpec]) -> None:
        self.specs |= specs
        self.job = structs.replace(self.job, spec=self.specs[self.job.version])

    def volume(self, task: int | None) -> Volume | None:
        return self.volumes.get(task) if self.job.spec.volumes and task is not None else None

    def settings(self, version: int) -> JobSpec:
        """The spec whose time limits, retries, grace periods and checks hold for tasks of this version."""
        if rollout := self.job.rollout:
            new_checks_failed = rollout.halted and rollout.fallback in self.current
            if version in (self.current if new_checks_failed else self.approved):
                return self.specs[rollout.fallback]
        return self.job.spec if version in self.current else self.specs[version]

    def grace_s(self, version: int, cause: StopCause) -> float:
        """From SIGTERM to SIGKILL. A notice was promised when the task started, so it does not change in place."""
        return self.specs[version].notice_s if cause.gets_notice else self.settings(version).stop_grace_s

    def as_seen_by(self, task: int | None) -> "JobState":
        """For the filters: the job in the version that this waiting task is to get, and tied to its volume."""
        return (self.fallback() if task in self.scheduling.on_fallback else self).at_home(task)

    def at_home(self, task: int | None) -> "JobState":
        """For the filters. A task that has a volume goes back to it, whatever that does to its job's spread."""
        if (volume := self.volume(task)) is None or self.spec.kind.one_per_machine:
            return self
        view = copy(self)
        view.home = volume.machine
        return view

    def fallback(self) -> "JobState":
        """For the filters: the job in its last good version, if another is on trial. A gang cannot run in part."""
        if not (self.approved and self.job.rollout) or self.specs[self.job.rollout.fallback].gang:
            return self
        version, view = self.job.rollout.fallback, copy(self)
        spec = structs.replace(self.specs[version], **{name: getattr(self.spec, name) for name in WHOLE_JOB_FIELDS})
        view.job = structs.replace(self.job, spec=spec, version=version, avoided=(), excluded=())
        view.current, view.approved = self.approved, set()
        return view

    def waiting_by_version(self) -> list[Collection[int]]:
        """The waiting tasks that are to get the last good version, and then the rest. Usually they are one group."""
        if not self.scheduling.on_fallback:
            return [self.scheduling.waiting]
        groups = (
            [task for task in self.scheduling.waiting if (task in self.scheduling.on_fallback) is good]
            for good in (True, False)
        )
        return [group for group in groups if group]

    def giving_way(self, tasks: Iterable[int], now_s: float) -> list[Assignment]:
        """What these tasks are leaving for their own sake. Their next assignments may count on its room."""
        if self.live_count == self.active:
            return []
        own = self.live() if self.spec.gang else (each for task in tasks for each in self.of_task(task))
        return [each for each in own if each.is_giving_way(now_s)]

    def put(self, assignment: Assignment, row: int) -> Assignment | None:
        """Add or replace an assignment, and return the one replaced."""
        before = self.assignments.get(assignment.id)
        self.assignments[assignment.id] = assignment
        self.changes += 1
        live = assignment.live
        if assignment.stop or not live:
            self._rows.get(assignment.version, {}).pop(assignment.id, None)
        elif before is None:
            self._rows.setdefault(assignment.version, {})[assignment.id] = row
        if assignment.moving_since is not None and assignment.active:
            self.moving.add(assignment.id)
        elif self.moving:
            self.moving.discard(assignment.id)
        if before is None:
            self.by_task.setdefault(assignment.task, []).append(assignment.id)
            self.scheduling.note_placed(assignment.task)
        self.live_count += live - (before is not None and before.live)
        if assignment.progress.healthy or before:
            self._healthy[assignment.version] += _serving(assignment) - (before is not None and _serving(before))
        if not self.job.spec.gang:
            if self.results or not live:
                self._find_result(assignment.task)
        elif not self.live_count and len(self.by_task) >= self.spec.replicas:
            self._find_results()
        return before

    def drop(self, assignment_id: int) -> None:
        dropped = self.assignments.pop(assignment_id)
        self.by_task[dropped.task].remove(assignment_id)
        if dropped.lease:  # each has a number of its own
            del self.by_task[dropped.task]

    def of_task(self, task: int) -> list[Assignment]:
        return [self.assignments[each] for each in self.by_task.get(task, ())]

    def live(self) -> Iterator[Assignment]:
        return (assignment for assignment in self.assignments.values() if assignment.live)

    def current_rows(self) -> Rows:
        """The machine of each active task that is up to date, and is not being moved."""
        if self.moving:
            return np.fromiter(self.places().values(), np.intp)
        by_version = (rows.values() for version, rows in self._rows.items() if version in self.current)
        return np.fromiter(chain.from_iterable(by_version), np.intp)

    def places(self) -> dict[int, int]:
        """The same, by assignment."""
        current = (rows.items() for version, rows in self._rows.items() if version in self.current)
        return {each: row for each, row in chain.from_iterable(current) if each not in self.moving}

    def with_places(self, places: dict[int, int]) -> "JobState":
        """For the filters: as it would be if its tasks were there."""
        view = copy(self)
        view._rows, view.moving = {self.job.version: places}, set()
        return view

    def leaving(self, assignment: Assignment) -> "JobState":
        """For the filters and the verifier: as it would be if this task waited for another place."""
        view = copy(self)
        view.moving = self.moving | {assignment.id}
        view.scheduling = structs.replace(self.scheduling, waiting={assignment.task: 0.0}, on_fallback=set())
        return view

    def awaits_retry(self, assignment: Assignment) -> bool:
        """Whether it is a batch task that has failed, and has yet to start again."""
        progress, is_wanted = assignment.progress, assignment.active and assignment.version in self.current
        between_attempts = progress.phase is Phase.STARTING and progress.failures > 0 and not progress.preparation
        return self.spec.kind.runs_to_completion and is_wanted and between_attempts and not assignment.withheld

    def may_swap(self, old: Assignment) -> bool:
        """Whether the present version could take this outdated task's very room. Caution does not count against it."""
        theirs, ours, asked = self.needs[old.version], self.need, self.specs[old.version].resources.sized
        alike = theirs.unsized() == ours.unsized() and self.specs[old.version].ports == self.spec.ports
        no_larger = all(
            new <= max(held, request) for new, held, request in zip(ours.charge, theirs.charge, asked, strict=True)
        )
        return old.active and old.version not in self.current and not self.spec.gang and alike and no_larger

    def in_place_of(self, old: Assignment) -> "JobState":
        """As `leaving`, for a task that brings no need of CPU or memory beyond the old one's."""
        view = self.leaving(old)
        view.needs = self.needs | {self.job.version: self.need.unsized()}
        return view

    @property
    def healthy(self) -> int:
        """Of the active tasks that are up to date."""
        return sum(self._healthy[version] for version in self.current)

    @property
    def active(self) -> int:
        return sum(map(len, self._rows.values()))

    @property
    def behind(self) -> int:
        """Of the active tasks, those that are not up to date."""
        return sum(len(rows) for version, rows in self._rows.items() if version not in self.current)

    @property
    def has_ports(self) -> bool:
        return any(spec.ports for spec in self.specs.values())

    @property
    def complete(self) -> bool:
        """Whether it is a batch job whose every task has a result, or a function that has no slots."""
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
        return max(
            min(
                len(self.scheduling.waiting),
                self.spec.parallelism - self.live_count + len(self.scheduling.still_assigned),
            ),
            0,
        )

    def members(self) -> list[Assignment]:
        """Each task's last assignment, if that is up to date. A gang's are those that were placed together."""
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
        members = self.members() if self.spec.kind.runs_to_completion else []
        self.results = {each.task: each.result for each in members if each.result}
        self.succeeded = sum(result is End.SUCCEEDED for result in self.results.values())
        if self.spec.gang and self.succeeded < self.spec.replicas:  # it ends as one
            given_up = self.job.given_up or (not self.live_count and gang_failures(members) > (self.spec.retries or 0))
            self.results, self.succeeded = {each.task: End.FAILED for each in members if given_up}, 0

    def usage(self, system_tasks: int = 0) -> Usage:
        """What it counts against quota."""
        job, spec = self.job, self.spec
        if job.stopped or (job.awaiting and (spec.queues_for_quota or job.awaiting is not Awaiting.DEPENDENCY)):
            return Usage()
        tasks = system_tasks if spec.kind.one_per_machine else spec.replicas - len(self.results)
        return self.usage_as(job, tasks, self.current)

    def usage_as(self, job: Job, tasks: int, current: Collection[int]) -> Usage:
        """For this version or a next one, with this many tasks to run, and these versions serving for it.

        Lowering its parallelism stops no task, and nor does a smaller version that never starts, so neither frees
        the quota of those that go on running.
        """
        if job.spec.slots:
            each_version = (Usage.of_task(self.specs[v].resources).times(len(rows)) for v, rows in self._rows.items())
            return reduce(Usage.plus, each_version, Usage())
        running, outdated = 0, Usage()
        for version, rows in self._rows.items():
            if version in current:
                running += len(rows)
            elif not job.spec.kind.runs_to_completion:  # whose outdated tasks stop at once
                outdated = outdated.plus(
                    Usage.of_task(self.specs[version].resources), min(len(rows), tasks - outdated.tasks)
                )
        if self.scheduling.on_fallback and self.job.rollout:
            good = Usage.of_task(self.specs[self.job.rollout.fallback].resources)
            outdated = outdated.plus(good, min(len(self.scheduling.on_fallback), tasks - outdated.tasks))
        at_once = min(tasks, max(job.spec.parallelism or tasks, running))
        asked = Usage.of_task(job.spec.resources, job.quota_gpu_milli).times(at_once)
        return asked.at_least(outdated) if outdated.tasks else asked

    def indexes(self) -> list[int]:
        """The tasks that a service or batch job consists of."""
        skipped = set(self.job.skipped)
        return [index for index in range(self.spec.replicas + len(skipped)) if index not in skipped]


def _serving(assignment: Assignment) -> bool:
    return assignment.progress.healthy and assignment.stop is None
