"""Judges each new version on trial: promotes its canaries, approves it, or reverts or halts it.

A rollout has up to three stages:
- The canaries are updated. They are promoted by an operator, or automatically once they have been healthy for `soak_s`.
- The other tasks are updated. This pauses while too many of the new tasks have crashed recently.
- Every task runs the new version. It is approved once no task has crashed for `steady_s`, and the rollout ends.

The version fails at any stage if more than `max_error_rate_percent` of its tasks keep failing or are unhealthy, or if
monitoring reports a higher error rate than that. It also fails if no task becomes healthy within `deadline_s`, or if it
never becomes steady. The job then goes back to its last good version, or halts if `auto_revert` is off.

`reconcilers/trial.py` chooses which tasks to replace. The verdicts here follow from the tasks and the time, so a new
leader can go on with a rollout. It starts the deadline and the waits afresh.
"""

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.admission.job_requests import revert, with_failure
from packhorse.control.decision_text import exit_text
from packhorse.control.reconcilers.prefetch import assets_text, awaiting_assets
from packhorse.control.reconcilers.replacement import size_of
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import FAILING_STREAK, Assignment, End, Phase
from packhorse.model.event import RefusedError
from packhorse.model.job import JobKey
from packhorse.model.machine import MachineState
from packhorse.model.quantities import format_duration, format_percent
from packhorse.model.rollout import Promotion, Reversion, Rollout
from packhorse.scheduler.static_filters import eligible

_TASKS_JUDGED_A_SECOND = 5000
_ASK_AGAIN_S = 15.0
_PROVERS = 8  # how many of the first updated tasks may prove a version


class Rollouts:
    """Judges each job that has a rollout at every tick, or less often if thousands of its tasks are in doubt."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._since_s = self._cell.now_s  # time without a leader is not held against a version
        self._next_s: dict[JobKey, float] = {}  # when to judge each job next
        self._paused_s: dict[JobKey, float] = {}  # when each job last waited through no fault of the version
        self._fetched: dict[JobKey, int] = {}  # the version whose assets each job's machines were told to fetch
        self._asked: dict[JobKey, tuple[int, float]] = {}  # the version whose receipts were last asked for, and when

    def before_reconcile(self, job: JobState) -> None:
        """Begin to watch the job if it has a rollout, and have machines fetch the new version."""
        if job.job.rollout:
            self._next_s.setdefault(job.key, 0.0)
            self._fetch_ahead(job)
            self._ask_for_receipts(job)

    def _fetch_ahead(self, job: JobState) -> None:
        """Have the old tasks' machines fetch the new version, once. Image locality then draws the new tasks there."""
        if (job.spec.image or job.spec.artifacts) and self._fetched.get(job.key) not in job.current:
            self._fetched[job.key] = job.job.version
            old = (each.machine for each in job.live() if each.active and each.version not in job.current)
            for machine in dict.fromkeys(old):
                if eligible(self._cell, job)[self._cell.machines[machine].number]:
                    self._ctx.dispatch.fetch_ahead(machine, job.key)

    def _ask_for_receipts(self, job: JobState) -> None:
        """Repeat the prefetches that updates wait for, since the machine or the registry may have been unreachable."""
        version, at_s = self._asked.get(job.key, (0, 0.0))
        if version != job.job.version or self._cell.now_s - at_s >= _ASK_AGAIN_S:
            self._asked[job.key] = job.job.version, self._cell.now_s
            for assignment in awaiting_assets(self._cell, job):
                self._ctx.dispatch.fetch_ahead(assignment.machine, job.key)

    def tick(self) -> None:
        for key in [key for key, next_s in self._next_s.items() if next_s <= self._cell.now_s]:
            job = self._cell.jobs.get(key)
            if job is None or (rollout := job.job.rollout) is None or rollout.halted or job.job.stopped:
                del self._next_s[key]
                self._paused_s.pop(key, None)
                self._fetched.pop(key, None)
                self._asked.pop(key, None)
            else:
                with self._ctx.guard.around("judging a rollout", key):
                    self._ask_for_receipts(job)
                    self._judge(job, rollout)

    def _judge(self, job: JobState, rollout: Rollout) -> None:
        cell, doubtful = self._cell, _doubtful_tasks(job)
        self._next_s[job.key] = cell.now_s + len(doubtful) / _TASKS_JUDGED_A_SECOND
        if fault := _task_fault(cell, job, rollout, doubtful, self._since_s) or _pushed_fault(cell, job, rollout):
            self._fail(job, rollout, fault)
        elif rollout.rolled_s is None:
            self._judge_progress(job, rollout, doubtful)
        elif job.behind and job.approved and not _updated(job):
            # Moves have put every task back on the last good version, so the updates begin again.
            self._put(job, structs.replace(rollout, since_s=cell.now_s, rolled_s=None))
        else:
            self._judge_steadiness(job, rollout, doubtful, max(rollout.rolled_s, self._since_s))

    def _judge_progress(self, job: JobState, rollout: Rollout, doubtful: list[Assignment]) -> None:
        """Judge a rollout that still has tasks to update.

        The first case that holds decides: every task is updated; the canaries wait for promotion; the job waits through
        no fault of the version; the deadline has passed; recent crashes pause or resume the update; or the version has
        run for long enough to be given the larger surge.
        """
        cell, update, updated = self._cell, job.spec.update, _updated(job)
        progress_s = max(rollout.since_s, self._since_s, *(job.last_healthy_at.get(each, 0) for each in job.current))
        # Moves go before updates. So while no new task is starting, a finished move counts as progress too.
        moved_s = max(job.last_healthy_at.values(), default=0) if job.healthy == updated else 0
        crashes_s = [crash_s for each in doubtful if (crash_s := _last_crash_s(each)) > rollout.since_s]
        # A job that had too little room before the update need not have more after it.
        enough = min(max(rollout.healthy_before, 1), job.spec.replicas) if not job.spec.kind.one_per_machine else 0
        recent_crashes = sum(cell.now_s - crash_s < update.soak_s for crash_s in crashes_s)
        if job.healthy == updated >= enough and not (outdated(cell, job) or _is_between_tasks(job)):
            self._put(job, structs.replace(rollout, promoted=True, paused=False, rolled_s=cell.now_s))
        elif canaries_are_healthy(cell, job):
            self._paused_s[job.key] = cell.now_s
            if update.promote is Promotion.AUTO and cell.now_s - max(progress_s, 0, *crashes_s) >= update.soak_s:
                self._put(job, structs.replace(rollout, promoted=True, paused=False, since_s=cell.now_s))
        elif job.job.awaiting or (job.scheduling.waiting and not (rollout.healthy_before or updated or job.serving)):
            self._paused_s[job.key] = cell.now_s  # the old version is no better off, or neither may start yet
        elif cell.now_s - max(progress_s, moved_s, self._paused_s.get(job.key, 0)) > update.deadline_s:
            why = (
                "there was no room for it"
                if job.scheduling.waiting
                else next(filter(None, map(_health_fault, doubtful)), "")
            )
            if not why and (waiting := awaiting_assets(cell, job)):
                # The reason is stored as words that every viewer reads, so it must not name the machine.
                machine = f"the machine of task {waiting[0].task}"
                why = f"{machine} had not fetched {assets_text(job)}; its agent's log may say why"
            reason = f"no task became healthy for {format_duration(update.deadline_s)}"
            self._fail(job, rollout, f"{reason} ({why})" if why else reason)
        elif rollout.paused != _is_too_many(job, recent_crashes, updated):
            self._put(job, structs.replace(rollout, paused=not rollout.paused))
        elif rollout.promoted and rollout.fast != _may_go_fast(cell, job, recent_crashes):
            self._put(job, structs.replace(rollout, fast=not rollout.fast))

    def _judge_steadiness(self, job: JobState, rollout: Rollout, doubtful: list[Assignment], since_s: float) -> None:
        """Judge a rollout that has reached every task. Each crash starts the wait for approval again."""
        now_s, update = self._cell.now_s, job.spec.update
        steady_s = now_s - max(since_s, 0, *map(_last_crash_s, doubtful))
        if (steady_s >= update.steady_s or not rollout.fallback_has_served) and job.healthy == _updated(job):
            self._put(job, None)
        # Among thousands of tasks there is always one that has just crashed, so the wait cannot be endless.
        elif now_s - since_s > 2 * update.steady_s + update.deadline_s:
            unsteady = [each for each in doubtful if _last_crash_s(each) > since_s or not each.progress.healthy]
            if _is_too_many(job, len(unsteady), _updated(job)):
                reason = f"it was never steady for {format_duration(update.steady_s)}"
                self._fail(job, rollout, f"{reason}{_example(unsteady[0])}")
            else:
                self._put(job, None)

    def _fail(self, job: JobState, rollout: Rollout, reason: str) -> None:
        """Revert the job to its last good version. Halt the rollout instead if reverting is off or is refused."""
        if job.spec.update.auto_revert:
            try:
                revert(self._ctx, job, rollout.fallback, Reversion(job.job.version, reason))
                return
            except RefusedError as refusal:
                reason += f", and going back was refused: {refusal}"
        halted = structs.replace(rollout, halted=reason)
        self._ctx.updates.put_job(structs.replace(job.job, rollout=halted, failed_versions=with_failure(job)))

    def _put(self, job: JobState, rollout: Rollout | None) -> None:
        """Record the rollout's new state. None approves the version, which also ends any floor under its charge."""
        floor = job.job.floor if rollout or not job.approved else None
        self._ctx.updates.put_job(structs.replace(job.job, rollout=rollout, floor=floor))


def promote(ctx: RuleContext, key: JobKey) -> None:
    """Let a rollout go past its canaries, or go on after a halt. The version stays on trial."""
    job, now_s = ctx.cell.job(key), ctx.cell.now_s
    if (rollout := job.job.rollout) is None or job.job.stopped:
        raise RefusedError(f"{key} is not being updated, so there is nothing to promote")
    rolled_s = None if rollout.halted else rollout.rolled_s
    going_on = structs.replace(rollout, promoted=True, halted="", paused=False, since_s=now_s, rolled_s=rolled_s)
    failed = tuple(version for version in job.job.failed_versions if version not in job.current)
    ctx.updates.put_job(structs.replace(job.job, rollout=going_on, failed_versions=failed))


def outdated(cell: Cell, job: JobState) -> int:
    """Count the tasks that are yet to be updated. A system task is left out while its machine takes no new tasks."""
    if not job.spec.kind.one_per_machine:
        return job.behind
    return int(np.count_nonzero(eligible(cell, job).take(job.rows_of(job.specs.keys() - job.current, set()))))


def _is_between_tasks(job: JobState) -> bool:
    """Return whether a system job has an old task that is stopping, whose successor may not be placed yet."""
    return job.spec.kind.one_per_machine and job.live_count > job.active


def canaries_are_healthy(cell: Cell, job: JobState) -> bool:
    """Return whether all canaries are healthy, and other tasks are waiting for their promotion."""
    rollout = job.job.rollout
    if rollout is None or rollout.promoted or rollout.halted:
        return False
    canaries = job.spec.update.canaries(size_of(cell, job))
    canaries = canaries if job.spec.kind.one_per_machine else min(canaries, job.spec.replicas)
    return canaries <= job.healthy == _updated(job) and outdated(cell, job) > 0


def _updated(job: JobState) -> int:
    return job.active - job.behind


def _doubtful_tasks(job: JobState) -> list[Assignment]:
    """Return the updated assignments that are not healthy or have had trouble. No other can count against a version."""

    def doubtful(task: int) -> list[Assignment]:
        updated = (each for each in job.of_task(task) if each.active and each.version in job.current)
        return [
            each
            for each in updated
            if each.last_error_at is not None or each.progress.new_check_fault or not each.progress.healthy
        ]

    tally = job.tally("judging", None, blank=False, end=0)
    tally.update(lambda task: bool(doubtful(task)))
    return sorted((each for task in tally.tasks(bool) for each in doubtful(task)), key=lambda each: each.id)


def _may_go_fast(cell: Cell, job: JobState, recent_crashes: int) -> bool:
    """Return whether the default surge may be the larger one.

    A task must have been healthy for the soak, and hardly any may have crashed lately. The update must also be behind
    a pace that would take the length of a trial, so that a release that crashes late has not yet reached every task.
    """
    update, tasks, updated = job.spec.update, job.spec.replicas, _updated(job)
    if update.surge(tasks) == update.surge(tasks, fast=False):
        return False
    healthy = (each for each in job.oldest_current(_PROVERS) if each.progress.healthy)
    proven_s = max((cell.now_s - (each.healthy_at or cell.now_s) for each in healthy), default=-1.0)
    is_behind = updated * update.steady_s <= tasks * proven_s
    return proven_s >= update.soak_s and is_behind and 100 * recent_crashes <= updated


def _is_too_many(job: JobState, tasks: int, of: int) -> bool:
    return 100 * tasks > job.spec.update.max_error_rate_percent * of


def _last_crash_s(assignment: Assignment) -> float:
    """Return when the task last failed or turned unhealthy, or 0. A clean exit after a long run is no crash."""
    progress = assignment.progress
    ended_well = progress.last_exit is not None and progress.last_exit.end is End.SUCCEEDED and progress.streak <= 1
    return 0 if ended_well and not progress.relapses else assignment.last_error_at or 0


def _health_fault(assignment: Assignment) -> str:
    progress = assignment.progress
    if progress.new_check_fault:
        return f"its new check fails: {progress.new_check_fault}"
    if progress.health_fault or not progress.last_exit:
        return progress.health_fault or (f"it is {progress.preparation.doing}" if progress.preparation else "")
    return f"it {exit_text(progress.last_exit)}"


def _example(assignment: Assignment) -> str:
    return f" (task {assignment.task}: {why})" if (why := _health_fault(assignment)) else ""


def _task_fault(cell: Cell, job: JobState, rollout: Rollout, doubtful: list[Assignment], since_s: float) -> str:
    """Return why the version fails because of its tasks, or "" if few enough of them are in trouble.

    Only what has happened during this trial counts. When only a health check has changed, the tasks are older than the
    trial.
    """
    check, since_s = job.spec.health, max(since_s, rollout.since_s)
    crashed_ids = {each.id for each in doubtful if _last_crash_s(each) > rollout.since_s}
    on_one_machine = len({(each.failed_on or (each.machine,))[0] for each in doubtful if each.id in crashed_ids}) == 1

    def is_troubled(task: Assignment) -> bool:
        progress = task.progress
        late = check is not None and cell.now_s - max(task.started_at or cell.now_s, since_s) > check.patience_s
        late &= cell.machines[task.machine].state is MachineState.READY  # otherwise its report may just be delayed
        # If all crashes began on one machine, a task that has left that machine and not crashed since is excused.
        excused = on_one_machine and task.failed_on and _last_crash_s(task) <= task.placed_at
        crashed = task.id in crashed_ids and not excused
        unwell = progress.phase is Phase.RUNNING and not progress.healthy and (late or (crashed and progress.relapses))
        failures = progress.failures if task.version > rollout.fallback else progress.streak
        return bool(unwell or progress.new_check_fault or (crashed and failures >= FAILING_STREAK))

    troubled, updated = list(filter(is_troubled, doubtful)), _updated(job)
    if not _is_too_many(job, len(troubled), updated):
        return ""
    if updated == 1:
        return f"its task kept failing or was unhealthy{_example(troubled[0])}"
    return f"{len(troubled):,} of its {updated:,} tasks kept failing or were unhealthy{_example(troubled[0])}"


def _pushed_fault(cell: Cell, job: JobState, rollout: Rollout) -> str:
    """Return why the version fails because of an error rate that monitoring has pushed during the trial, or ""."""
    pushed = cell.tenants[job.key.namespace].record.pushed_rate
    if pushed and pushed.at_s > rollout.since_s and pushed.percent > job.spec.update.max_error_rate_percent:
        return f"monitoring reported an error rate of {format_percent(pushed.percent)}"
    return ""
