"""Checks that the master's defaults do not harm running work, during updates, retries, quarantine and eviction."""

from collections.abc import Mapping
from itertools import islice

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment, End, StopCause
from packhorse.model.change import Batch
from packhorse.model.decision import Decision, Outcome
from packhorse.model.job import BUILT_IN_SCHEDULER, Job, JobKey
from packhorse.model.machine import Machine
from packhorse.scheduler.sampling import filter_rows
from packhorse.sim.invariants.placement import is_external, require
from packhorse.sim.machines.machine import FakeMachine

_Task = tuple[JobKey, int]


class SafetyCheck:
    """Sees every batch of a run, and keeps its own state across restarts of the master."""

    def __init__(self, machines: Mapping[str, FakeMachine]) -> None:
        self._machines = machines
        self._live: dict[int, Assignment] = {}
        self._last: dict[_Task, Assignment] = {}
        self._refused: set[_Task] = set()  # tasks that have found no room since they were last placed
        self._quarantined: set[str] = set()
        self._excluded: dict[JobKey, tuple[str, ...]] = {}  # as of the change that is being checked
        self._is_cut_short = False

    def check(self, cell: Cell, batch: Batch, *, is_cut_short: bool) -> None:
        """`is_cut_short` says that the step has left work for the next one."""
        self._is_cut_short = is_cut_short
        for change in batch.changes:
            if isinstance(change, Assignment) and change.job in cell.jobs and not change.lease:
                self._follow(cell, cell.jobs[change.job], change)
            elif isinstance(change, Decision) and change.outcome is Outcome.PENDING:
                self._refused.add((change.job, change.task))
            elif isinstance(change, Job):
                self._excluded[change.key] = change.excluded
            elif isinstance(change, Machine):
                self._check_quarantine(change)

    def _follow(self, cell: Cell, job: JobState, assignment: Assignment) -> None:
        task, before = (job.key, assignment.task), self._live.pop(assignment.id, None)
        if before is None and assignment.live:
            if assignment.id in job.assignments and not is_external(cell, assignment):
                _check_version(job, assignment, self._last.get(task), was_refused=task in self._refused)
                excluded = self._excluded.get(job.key, ())
                require(assignment.machine not in excluded, f"{job.key} is placed where it keeps failing")
                _check_charge(job, assignment)
            self._refused.discard(task)
        elif before and assignment.stop and not before.stop:
            if not (
                self._is_cut_short and (job.spec.after or job.spec.queues_for_quota or job.spec.schedule)
            ):  # it may have been held
                _check_place_is_kept(cell, job, assignment)
        elif before and assignment.progress.failures > before.progress.failures:
            _check_retry(cell, job, assignment)
        if assignment.live:
            self._live[assignment.id] = assignment
        if assignment.id >= self._last.get(task, assignment).id:
            self._last[task] = assignment

    def _check_quarantine(self, machine: Machine) -> None:
        if not machine.quarantine:
            self._quarantined.discard(machine.name)
        elif machine.name not in self._quarantined:
            self._quarantined.add(machine.name)
            require(
                len(self._quarantined) <= max(len(self._machines) // 3, 1), "too much of the cell is out of service"
            )
            failed = {(run.namespace, run.job) for run in self._machines[machine.name].runs() if run.end == End.FAILED}
            others = (run for name, each in self._machines.items() if name != machine.name for run in each.runs())
            namespaces = {namespace for namespace, _ in failed if len(failed) > 1}  # where jobs may do the same work
            is_deserved = any(
                ((run.namespace, run.job) in failed or run.namespace in namespaces)
                and (run.end != End.FAILED or (run.ended or 0) > run.started + 10)
                for run in others
            )
            require(is_deserved, f"{machine.name} is out of service for work that fails everywhere")


def _check_version(job: JobState, new: Assignment, last: Assignment | None, *, was_refused: bool) -> None:
    """Check that a version on trial reaches a task only through the steps of the update itself."""
    rollout, where = job.job.rollout, f"{job.key}/{new.task} got a version that is on trial"
    if not (rollout and job.approved and new.version in job.current) or job.spec.gang or job.fallback() is job:
        return
    had_it = last is not None and last.version in job.current
    if (had_it and job.spec.volumes) or job.fallback().spec.resources != job.spec.resources:  # quota may decide
        return
    require(not rollout.halted, f"{where}, after it had failed")
    if not rollout.promoted and not job.spec.kind.one_per_machine:
        require(
            new.task in islice(job.indexes(), job.spec.update.canaries(job.spec.replicas)), f"{where}, and is no canary"
        )
    elif rollout.promoted and not was_refused:
        is_a_step = any(each.live and each.id < new.id for each in job.of_task(new.task))
        is_moved = last is None or (last.stop and not (last.stop is StopCause.UPDATED or last.stop.follows_a_failure))
        require(is_a_step or not is_moved, f"{where}, though it was only added or moved")


def _check_place_is_kept(cell: Cell, job: JobState, old: Assignment) -> None:
    """Check that a task stopped for an update is placed again in the same commit, if its own room is enough."""
    if old.stop is not StopCause.UPDATED or not (now := job.assignments.get(old.id)) or not now.live:
        return
    present = [each for each in job.of_task(old.task) if each.live]
    is_held_back = job.job.awaiting or job.job.stopped or job.spec.parallelism or cell.observed.unheard or job.spec.gang
    if is_held_back or len(present) > 1 or job.spec.scheduler != BUILT_IN_SCHEDULER:
        return
    if job.spec.kind.one_per_machine or job.has_index(old.task):
        takers = [
            each.id for each in cell.residents[old.machine].values() if old.id in each.awaits and each.job != job.key
        ]
        gone = cell.occupants.these([old.id, *takers])
        room = filter_rows(cell, job.as_seen_by(old.task), np.array([cell.row(old)]), gone, whole=False).room
        require(not room.any(), f"{job.key}/{old.task} has given up its room on {old.machine}, and has no other")


def _check_retry(cell: Cell, job: JobState, failed: Assignment) -> None:
    """Check that a batch task is retried where it failed only if no other machine has room."""
    now = job.assignments.get(failed.id)
    is_free = job.spec.scheduler == BUILT_IN_SCHEDULER and not (job.spec.volumes or job.spec.gang)
    if is_free and now == failed and job.awaits_retry(failed):
        room = filter_rows(cell, job.leaving(failed)).room
        room[[cell.machines[name].number for name in (failed.machine, *failed.failed_on)]] = 0
        require(not room.any(), f"{job.key}/{failed.task} is tried again on {failed.machine}, where it failed")


def _check_charge(job: JobState, assignment: Assignment) -> None:
    """Check that a task that cannot move is charged at least the memory that it requests."""
    spec = job.specs[assignment.version]
    if job.spec.stateful or job.spec.at_most_once or spec.volumes:
        charged = job.needs[assignment.version].charge.memory_bytes
        asked = min(spec.resources.memory_bytes, spec.limits.memory_bytes or spec.resources.memory_bytes)
        require(charged >= asked, f"{job.key} cannot move, and is charged less memory than it requests")


def check_evictions(machine: FakeMachine) -> None:
    """Check that a task that cannot move, and stays within its request, is the last that its agent evicts."""
    assignments = [machine.supervisor.assignments[each] for each in machine.running]
    for assignment in assignments:
        if "memory" in assignment.eviction_reason and not (
            assignment.template.can_move or assignment.evicted_for_excess
        ):
            spared = (each for each in assignments if each.template.can_move and not each.eviction_reason)
            could_go = any(machine.memory_bytes(each) >= machine.spec.memory_bytes // 100 for each in spared)
            require(not could_go, f"{assignment.template.job} cannot move, and was evicted before a task that can")
