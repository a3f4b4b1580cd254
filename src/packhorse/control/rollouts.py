"""Watches new versions: promotes canaries, and reverts or halts what does not work.

Which tasks to replace is `reconcile`'s business. The verdicts here are worked out from the tasks and the time, so
a new master reaches the same ones.
"""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.admission import revert
from packhorse.control.fetching import supplies_text, unsupplied
from packhorse.control.journal import Journal
from packhorse.control.story import exit_text
from packhorse.model.attempt import FAILING_STREAK, Assignment, Phase
from packhorse.model.event import RefusedError
from packhorse.model.job import JobKey, Kind
from packhorse.model.machine import MachineState
from packhorse.model.quantities import format_duration, format_percent
from packhorse.model.rollout import Promotion, Reversion, Rollout
from packhorse.scheduler.standing import eligible

_TASKS_JUDGED_A_SECOND = 5000
_ASK_AGAIN_S = 15.0


class Rollouts:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._cell = journal, journal.cell
        self._since_s = self._cell.now_s  # time without a master is not held against a version
        self._next_s: dict[JobKey, float] = {}
        self._paused_s: dict[JobKey, float] = {}  # when each last waited for promotion
        self._fetched: dict[JobKey, int] = {}
        self._asked: dict[JobKey, tuple[int, float]] = {}  # for which version's receipts, and when

    def review(self, job: JobState) -> None:
        if job.job.rollout:
            self._next_s.setdefault(job.key, 0.0)
            self._fetch_ahead(job)
            self._ask_for_receipts(job)

    def _fetch_ahead(self, job: JobState) -> None:
        """On the machines of the tasks to be replaced. Once warm, they are where the new tasks prefer to go."""
        if (job.spec.image or job.spec.artifacts) and self._fetched.get(job.key) not in job.current:
            self._fetched[job.key] = job.job.version
            old = (each.machine for each in job.live() if each.active and each.version not in job.current)
            for machine in dict.fromkeys(old):
                if eligible(self._cell, job)[self._cell.machines[machine].number]:
                    self._journal.dispatch.fetch_ahead(machine, job.key)

    def _ask_for_receipts(self, job: JobState) -> None:
        """Again and again, since the machine or the registry may have been away."""
        version, at_s = self._asked.get(job.key, (0, 0.0))
        if version != job.job.version or self._cell.now_s - at_s >= _ASK_AGAIN_S:
            self._asked[job.key] = job.job.version, self._cell.now_s
            for each in unsupplied(self._cell, job):
                self._journal.dispatch.fetch_ahead(each.machine, job.key)

    def tick(self) -> None:
        for key in [key for key, next_s in self._next_s.items() if next_s <= self._cell.now_s]:
            job = self._cell.jobs.get(key)
            if job is None or (rollout := job.job.rollout) is None or rollout.halted or job.job.stopped:
                del self._next_s[key]
                self._paused_s.pop(key, None)
                self._fetched.pop(key, None)
                self._asked.pop(key, None)
            else:
                self._next_s[key] = self._cell.now_s + job.live_count / _TASKS_JUDGED_A_SECOND
                self._ask_for_receipts(job)
                self._judge(job, rollout)

    def _judge(self, job: JobState, rollout: Rollout) -> None:
        cell, update, fresh = self._cell, job.spec.update, _fresh(job)
        quiet_s = cell.now_s - max(rollout.since_s, self._since_s, *(each.healthy_at or 0 for each in fresh))
        # A job that had too little room before the update need not have more after it.
        enough = min(rollout.healthy_before, job.spec.replicas) if job.spec.kind is not Kind.SYSTEM else 0
        if fault := _task_fault(cell, job, fresh, self._since_s) or _pushed_fault(cell, job, rollout):
            self._fail(job, rollout, fault)
        elif job.healthy == len(fresh) >= enough and not (outdated(cell, job) or _is_short(job)):
            if quiet_s >= update.soak_s:
                self._put(job, None)
        elif canaries_are_healthy(cell, job):
            self._paused_s[job.key] = cell.now_s
            if update.promote is Promotion.AUTO and quiet_s >= update.soak_s:
                self._put(job, structs.replace(rollout, promoted=True, since_s=cell.now_s))
        elif min(quiet_s, cell.now_s - self._paused_s.get(job.key, 0)) > update.deadline_s:
            why = "there was no room for it" if job.waiting else next(filter(None, map(_ailment, fresh)), "")
            if not why and (waiting := unsupplied(cell, job)):
                why = f"{waiting[0].machine} had not fetched {supplies_text(job)}; its agent's log may say why"
            reason = f"no task became healthy for {format_duration(update.deadline_s)}"
            self._fail(job, rollout, f"{reason} ({why})" if why else reason)

    def _fail(self, job: JobState, rollout: Rollout, reason: str) -> None:
        if job.spec.update.auto_revert:
            try:
                revert(self._journal, job, rollout.fallback, Reversion(job.job.version, reason))
                return
            except RefusedError as refusal:
                reason += f", and going back was refused: {refusal}"
        self._put(job, structs.replace(rollout, halted=reason))

    def _put(self, job: JobState, rollout: Rollout | None) -> None:
        self._journal.record(structs.replace(job.job, rollout=rollout))
        self._journal.revisit(job.key)


def promote(journal: Journal, key: JobKey) -> None:
    """Lets a rollout past its canaries, or go on after it has halted."""
    job = journal.cell.job(key)
    if (rollout := job.job.rollout) is None or job.job.stopped:
        raise RefusedError(f"{key} is not being updated, so there is nothing to promote")
    going_on = structs.replace(rollout, promoted=True, halted="", since_s=journal.cell.now_s)
    journal.record(structs.replace(job.job, rollout=going_on))
    journal.revisit(key)


def outdated(cell: Cell, job: JobState) -> int:
    """How many tasks are yet to be replaced. A system task cannot be while its machine takes no new tasks."""
    if job.spec.kind is not Kind.SYSTEM:
        return job.behind
    old = (each for each in job.live() if each.active and each.version not in job.current)
    return sum(bool(eligible(cell, job)[each.task]) for each in old)


def _is_short(job: JobState) -> bool:
    """A system job's old task has stopped, and its successor has yet to be placed."""
    return job.spec.kind is Kind.SYSTEM and job.live_count > job.active


def canaries_are_healthy(cell: Cell, job: JobState) -> bool:
    """And the rest wait for them to be promoted."""
    rollout = job.job.rollout
    if rollout is None or rollout.promoted or rollout.halted:
        return False
    return job.spec.update.canary <= job.healthy == len(_fresh(job)) and outdated(cell, job) > 0


def _fresh(job: JobState) -> list[Assignment]:
    return [each for each in job.live() if each.active and each.version in job.current]


def _ailment(assignment: Assignment) -> str:
    progress = assignment.progress
    if progress.healthy:
        return ""
    if progress.ailment or not progress.last_exit:
        return progress.ailment or (f"it is {progress.preparation.doing}" if progress.preparation else "")
    return f"it {exit_text(progress.last_exit)}"


def _task_fault(cell: Cell, job: JobState, fresh: list[Assignment], since_s: float) -> str:
    def is_troubled(each: Assignment) -> bool:
        progress, check = each.progress, job.spec.health
        late = check is not None and cell.now_s - max(each.started_at or cell.now_s, since_s) > check.startup_s
        late &= cell.machines[each.machine].state is MachineState.READY  # otherwise the news may be on its way
        unwell = progress.phase is Phase.RUNNING and (progress.relapses > 0 or late)
        return not progress.healthy and (unwell or progress.failures >= FAILING_STREAK)

    troubled = [each for each in fresh if is_troubled(each)]
    if 100 * len(troubled) <= job.spec.update.max_error_rate_percent * len(fresh):
        return ""
    example = f" (task {troubled[0].task}: {why})" if (why := _ailment(troubled[0])) else ""
    return f"{len(troubled):,} of its {len(fresh):,} tasks kept failing or were unhealthy{example}"


def _pushed_fault(cell: Cell, job: JobState, rollout: Rollout) -> str:
    pushed = cell.tenants[job.key.namespace].record.pushed_rate
    if pushed and pushed.at_s > rollout.since_s and pushed.percent > job.spec.update.max_error_rate_percent:
        return f"monitoring reported an error rate of {format_percent(pushed.percent)}"
    return ""
