"""Starts the runs of scheduled jobs. The next time is committed with each run, so a failover cannot repeat a run."""

from heapq import heappop, heappush

from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.admission.job_requests import start_run
from packhorse.control.transaction.context import RuleContext
from packhorse.model.job import Awaiting, CronState, JobKey
from packhorse.model.schedule import Missed, Overlap, Schedule

_LATE_S = 60.0  # a run that is later than this counts as missed
# As in cron, setting the clock back by less than this repeats no run. A larger step counts as a correction, and the
# next time is computed afresh.
_CORRECTION_S = 3 * 3600


class Cron:
    """Keeps an alarm, by the wall clock, for the next run of each scheduled job."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._alarms: list[tuple[float, JobKey]] = []  # a heap, which may hold outdated entries
        self._set_for: dict[JobKey, float] = {}  # by job, the time of its valid alarm

    def before_reconcile(self, job: JobState) -> None:
        """Set the job's alarm, and start a queued run if the previous run has completed."""
        schedule, cron, wall_s = job.spec.schedule, job.job.cron, self._ctx.clock.now.wall_s
        if schedule is None or cron is None or job.job.stopped:
            return
        if cron.next_at and cron.next_at > (schedule.next_after(wall_s + _CORRECTION_S) or cron.next_at):
            self._put(job, cron := structs.replace(cron, next_at=schedule.next_after(wall_s)))
        if cron.owed and job.complete:
            start_run(self._ctx, job, structs.replace(cron, owed=False))
        if cron.next_at and self._set_for.get(job.key) != cron.next_at:
            self._set_for[job.key] = cron.next_at
            heappush(self._alarms, (cron.next_at, job.key))

    def clock_stepped(self) -> None:
        self._ctx.wakeups.revisit_all(self._set_for)

    def tick(self) -> None:
        while self._alarms and self._alarms[0][0] <= self._ctx.clock.now.wall_s:
            due_at, key = heappop(self._alarms)
            if self._set_for.get(key) == due_at:
                del self._set_for[key]
            job = self._ctx.cell.jobs.get(key)
            if job and job.spec.schedule and job.job.cron and job.job.cron.next_at == due_at:
                with self._ctx.guard.around("starting a scheduled run", key):
                    self._fall_due(job, job.spec.schedule, job.job.cron, due_at)

    def _fall_due(self, job: JobState, schedule: Schedule, before: CronState, due_at: float) -> None:
        """Start, queue or skip the run that is due, as the schedule's `overlap` and `missed` say."""
        if job.job.stopped:
            return
        wall_s = self._ctx.clock.now.wall_s
        after = structs.replace(before, next_at=schedule.next_after(wall_s))
        overlap = None if job.complete or job.job.awaiting is Awaiting.SCHEDULE else schedule.overlap
        missed = schedule.missed is Missed.SKIP and (schedule.next_after(wall_s - _LATE_S) or wall_s) > wall_s
        if missed or overlap is Overlap.SKIP:
            why = "it was missed" if missed else "the last was still going"
            self._put(job, structs.replace(after, last_skipped=f"{schedule.local_text(due_at)}, as {why}"))
        elif overlap is Overlap.QUEUE:
            self._put(job, structs.replace(after, owed=True))
        else:
            start_run(self._ctx, job, CronState(after.next_at))
        self._ctx.wakeups.revisit(job.key)

    def _put(self, job: JobState, cron: CronState) -> None:
        self._ctx.log.record(structs.replace(job.job, cron=cron))
