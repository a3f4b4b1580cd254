"""Takes a machine out of service for a while, if it quickly fails work that does well elsewhere.

Failures alone prove nothing, or one broken job could empty the cell. A failure counts against a machine only once the
same work has succeeded, or has stayed up, on another machine. The same work means the job's other tasks. For a batch
job of one task, it means the jobs that are like it, as in a parameter sweep.

If all such jobs go to the one machine, there is nothing to compare. So a machine that fails several jobs is first
marked as suspect, which makes the scheduler use it last.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.failures.history import QUICK_S, Failure, FailureHistories
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import FAILING_STREAK, Assignment, End, Phase
from packhorse.model.backoff import Backoff
from packhorse.model.job import JobKey
from packhorse.model.machine import MachineState, Quarantine

_DURATION = Backoff(first_s=120.0, longest_s=3600.0)  # a quarantine that soon follows another lasts twice as long
_STEADY_S = 3 * QUICK_S  # an attempt that has run for this long is doing well
_EVIDENCE_LASTS_S = 1800.0
_MOST_EVIDENCE = 32
_MOST_OF_THE_CELL = 1 / 3  # the limit on quarantined machines, and on suspect ones, as a share of ready machines
_TASKS_JUDGED_A_SECOND = 10_000


class _Suspicion(NamedTuple):
    """One quick failure, which may turn out to count against its machine."""

    job: JobKey
    version: int
    task: int
    at_s: float
    lasted_s: float


class Quarantines:
    """Collects the quick failures on each machine, and begins and ends quarantines."""

    def __init__(self, ctx: RuleContext, histories: FailureHistories) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._histories = histories
        self._suspicions: dict[str, list[_Suspicion]] = {}  # by machine: quick failures since it last did well
        self._active = {name: each.quarantine for name, each in self._cell.machines.items() if each.quarantine}
        self._suspects = {name: None for name, each in self._cell.machines.items() if each.suspect}
        self._previous: dict[str, Quarantine] = {}  # each machine's last quarantine that has ended
        self._uptimes_s: dict[Hashable, dict[str, float]] = {}  # by work and machine, as of the last round of judging
        self._has_read_singles = False
        self._effort = 0
        self._next_s = 0.0

    def note_success(self, machine: str) -> None:
        self._suspicions.pop(machine, None)

    def note_failure(self, failure: Failure) -> None:
        """Note a failure and judge its machine at once, since a broken machine can use up a queue between two ticks."""
        failed = failure.assignment
        if failure.is_quick and failed.machine not in self._active:
            earlier = self._suspicions.get(failed.machine, [])[1 - _MOST_EVIDENCE :]
            latest = _Suspicion(failed.job, failed.version, failed.task, self._cell.now_s, failure.lasted_s)
            self._suspicions[failed.machine] = [*earlier, latest]
            self._judge(failed.machine)

    def tick(self) -> None:
        """End the quarantines that are over, and judge the machines that have suspicions against them."""
        now_s, machines = self._cell.now_s, self._cell.machines
        # A fault that its agent reports explains the failures, and ends by itself.
        for name in [
            name for name, each in self._active.items() if each.until_s <= now_s or machines[name].spec.faults
        ]:
            self._previous[name] = self._active.pop(name)
            self._put(name, None)
        for name in [name for name in self._suspects if name not in self._suspicions]:
            del self._suspects[name]
            self._ctx.updates.put_machine(structs.replace(machines[name], suspect=False))
        if now_s >= self._next_s:
            self._uptimes_s, self._has_read_singles = {}, False
            for name, suspicions in list(self._suspicions.items()):
                self._effort += len(self._cell.residents[name]) + len(suspicions)
                self._judge(name)
            self._next_s, self._effort = now_s + self._effort / _TASKS_JUDGED_A_SECOND, 0

    def _judge(self, name: str) -> None:
        """Drop the machine's suspicions, keep them, or quarantine it if they weigh enough and involve several tasks."""
        cell, suspicions = self._cell, self._suspicions.pop(name)
        last_s, residents = suspicions[-1].at_s, cell.residents[name].values()
        recovered = any(self._uptime_s(each) >= _STEADY_S and (each.started_at or 0) >= last_s for each in residents)
        if recovered or cell.now_s - last_s > _EVIDENCE_LASTS_S or cell.machines[name].spec.faults:
            return
        enough = FAILING_STREAK / 2 if self._recent_quarantine(name) else FAILING_STREAK
        if len(suspicions) < enough:
            self._suspicions[name] = suspicions
            return
        weighed = [(each, self._weight(name, each)) for each in suspicions]
        proven = [each for each, weight in weighed if weight]
        tasks = {(each.job, each.task) for each in proven}
        if (
            sum(weight for _, weight in weighed) >= enough
            and len(tasks) > 1
            and self._can_spare(name, len(self._active))
        ):
            self._begin(name, len(proven))
        elif open_cases := [each for each, weight in weighed if weight or self._may_yet_count(each)]:
            self._suspicions[name] = open_cases
            if len({each.job for each in open_cases}) >= FAILING_STREAK and self._can_spare(name, len(self._suspects)):
                self._suspects[name] = None
                self._ctx.updates.put_machine(structs.replace(cell.machines[name], suspect=True))

    def _may_yet_count(self, suspicion: _Suspicion) -> bool:
        """Return whether the failed work may still do well elsewhere, and so make this failure count."""
        job = self._cell.jobs.get(suspicion.job)
        if job is None or suspicion.version not in job.current:
            return False
        return bool(job.live_count or job.scheduling.waiting or _is_single(job))

    def _weight(self, name: str, suspicion: _Suspicion) -> float:
        """Return how much a failure counts against its machine, from 0 to 1.

        It counts fully if that very task has done well elsewhere, and half if only other tasks of the same work have.
        It counts less if the work also does well on this machine.
        """
        job = self._cell.jobs.get(suspicion.job)
        if job is None or suspicion.version not in job.current:
            return 0
        if (history := self._histories.get(job)) and history.may_be_chance(name):
            return 0
        # One-task jobs cannot avoid a machine by themselves, so the cell does not wait as long for them.
        steady_s = min(3 * suspicion.lasted_s + 1, _STEADY_S) if _is_single(job) else _STEADY_S
        uptimes_s = self._uptimes_of(job)
        if not any(each >= steady_s and machine != name for machine, each in uptimes_s.items()):
            return 0
        itself = [each for each in job.of_task(suspicion.task) if each.version in job.current and each.machine != name]
        is_proven = any(self._uptime_s(each) >= _STEADY_S for each in itself)
        if uptimes_s.get(name, 0) >= _STEADY_S:
            return 0.5 * is_proven
        return 1 if is_proven else 0.5 * (not any(each.failed for each in itself))

    def _uptimes_of(self, job: JobState) -> dict[str, float]:
        """Return, by machine, the longest time for which the job's work has done well there."""
        work = _work_of(job)
        if _is_single(job) and not self._has_read_singles:  # one pass serves for all of them
            self._has_read_singles, self._effort = True, self._effort + len(self._cell.jobs)
            for single in filter(_is_single, self._cell.jobs.values()):
                self._read_uptimes(single, least_s=1)
        elif not _is_single(job) and work not in self._uptimes_s:
            self._uptimes_s[work] = {}
            self._read_uptimes(job, least_s=_STEADY_S)
        return self._uptimes_s.get(work, {})

    def _read_uptimes(self, job: JobState, least_s: float) -> None:
        self._effort += len(job.assignments)
        for assignment in job.assignments.values():
            if assignment.version in job.current and (uptime_s := self._uptime_s(assignment)) >= least_s:
                found = self._uptimes_s.setdefault(_work_of(job), {})
                found[assignment.machine] = max(found.get(assignment.machine, 0), uptime_s)

    def _uptime_s(self, assignment: Assignment) -> float:
        """Return how long the assignment has been running and healthy. A success counts as infinitely long."""
        if not assignment.live:
            return math.inf if assignment.result is End.SUCCEEDED else 0
        is_up = assignment.progress.phase is Phase.RUNNING and assignment.progress.healthy
        return self._cell.now_s - (assignment.started_at or self._cell.now_s) if is_up else 0

    def _can_spare(self, name: str, others: int) -> bool:
        """Return whether the cell can do without this machine, when `others` are already out of use."""
        ready = int(self._cell.columns.ready.sum())
        is_ready = self._cell.machines[name].state is MachineState.READY
        return is_ready and ready > 1 and others < max(int(ready * _MOST_OF_THE_CELL), 1)

    def _recent_quarantine(self, name: str) -> Quarantine | None:
        last = self._previous.get(name)
        return last if last and self._cell.now_s - last.until_s < _DURATION.longest_s else None

    def _begin(self, name: str, failures: int) -> None:
        for_s = _DURATION.after_s(last.for_s) if (last := self._recent_quarantine(name)) else _DURATION.first_s
        self._active[name] = Quarantine(failures, for_s, self._cell.now_s + for_s)
        self._put(name, self._active[name])

    def _put(self, name: str, quarantine: Quarantine | None) -> None:
        self._ctx.updates.put_machine(structs.replace(self._cell.machines[name], quarantine=quarantine))


def _is_single(job: JobState) -> bool:
    return job.spec.kind.runs_to_completion and job.spec.replicas == 1


def _work_of(job: JobState) -> Hashable:
    """Return a key that is equal for the same work.

    Jobs of one task do the same work if they have the same namespace, image, program and size.
    """
    if not _is_single(job):
        return job.key
    spec = job.spec
    program = spec.command.partition(" ")[0] if isinstance(spec.command, str) else (spec.command or ())[:1]
    return spec.namespace, spec.image, program, spec.resources
