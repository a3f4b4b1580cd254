"""Records each job's measured use, and revises its estimate: every hour, and at once when its use grows.

A version that runs something new is on *probation* until it has been measured for a while. Its peak of memory is kept
apart until then, so that a version which is reverted leaves no peak in the job's history.
"""

from functools import partial

from msgspec import structs

from packhorse.cell.charge import LEAST, charge_of
from packhorse.cell.job_state import JobState
from packhorse.control.transaction.context import RuleContext
from packhorse.control.usage.estimator import REVISED_EVERY_S, estimate, measured_s
from packhorse.control.usage.usage_days import DayTally, level
from packhorse.model.attempt import Assignment
from packhorse.model.job import JobKey
from packhorse.model.sizing import DAY_S, HISTORY_DAYS, CpuMemory, Estimate
from packhorse.model.usage import INTERVAL_S, UsageExpired, Use

CHECKPOINT_S = 600.0  # the most history that is lost when a leader dies
PROBATION_S = 3600.0
_PROFILE_LASTS_S = 6 * 3600.0  # an estimate this old is replaced even if the charge stays the same
# Growth is charged for this long after it was last seen. Growth that lasts is in the last day's percentile by then.
_GROWN_FOR_S = 1800.0
# Use above these multiples of the usual counts as growth.
_CPU_GROWTH = 1.1
_MEMORY_GROWTH = 1.02
_STILL_GROWN = 0.8  # growth in CPU lasts while use stays above this share of the grown level
_AFTER_OOM = 1.5  # a killed task that has no memory limit is taken to need this multiple of its charge
# A tick does a bounded amount of work, in which a checkpoint counts as 1.
_WORK_A_TICK = 40
_WORK_TO_ESTIMATE = 5


class _RecentUse:
    """What the leader has measured of one job since its last checkpoint, and the state of its growth and probation."""

    def __init__(self, job: JobState, now_s: float, earlier_s: float) -> None:
        self.tally = DayTally(job.key, int(now_s // DAY_S))
        self.created_revision = job.job.created_revision
        self.earlier_s = earlier_s  # for how long the job had been measured before the tally began
        self.reported_s = 0.0
        self.due_s = now_s + CHECKPOINT_S
        self.revised_s = job.job.estimate.made_s if job.job.estimate else 0.0
        self.grown_milli = job.job.estimate.grown_milli if job.job.estimate else 0
        self.grown_s = now_s
        self.probation: tuple[int, float] | None = None  # the version on probation, and since when it has been measured
        self.probation_peak = 0, 0  # a version that is on trial or on probation, and its peak of memory
        # For the current round of reports: how many tasks have reported, and their total CPU and memory.
        self.round_sums = [0, 0, 0]

    def probation_peak_bytes(self, job: JobState) -> int:
        return self.probation_peak[1] if self.probation_peak[0] in job.current else 0

    def keep_peak(self, job: JobState, size_bytes: int = 0) -> None:
        """Raise the tally's peak of memory to this size, and to the current version's peak once that is accepted."""
        self.tally.memory_peak_bytes = max(self.tally.memory_peak_bytes, size_bytes)
        if self.probation_peak[1] and not job.job.rollout and not (job.job.estimate and job.job.estimate.probation):
            self.tally.memory_peak_bytes = max(self.tally.memory_peak_bytes, self.probation_peak_bytes(job))
            self.probation_peak = 0, 0


class Estimates:
    """Turns agents' measurements into each job's history and estimate. The charge follows from the estimate."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._recent: dict[JobKey, _RecentUse] = {}  # the soonest due first
        self._urgent: dict[JobKey, None] = {}  # the jobs whose estimates the next tick must revise
        self._today = int(self._cell.now_s // DAY_S) - 1
        for job in self._cell.jobs.values():
            if job.job.estimate and job.job.estimate.grown_milli:
                self._recent_use(job, self._today + 1)

    def take(self, machine: str, uses: list[Use]) -> None:
        """Add one machine's measurements to the tallies of their jobs."""
        now_s, residents = self._cell.now_s, self._cell.residents[machine]
        day, interval = int(now_s // DAY_S), int(now_s // INTERVAL_S)
        for use in uses:
            if (assignment := residents.get(use.assignment)) is None:
                continue
            job = self._cell.jobs[assignment.job]
            recent = self._recent_use(job, day)
            recent.tally.add(interval, use.seconds, use.wanted_milli, use.memory_bytes)
            if self._note_memory(job, recent, assignment.version, use.memory_bytes):
                self._urgent[job.key] = None
            recent.tally.measured_s += min(use.seconds, now_s - recent.reported_s)
            recent.reported_s = now_s
            self._note_regular_use(job, recent, assignment, use)

    def take_kills(self) -> None:
        """Raise the estimates of jobs whose tasks ran out of memory, since they needed more than was measured."""
        for assignment in self._ctx.wakeups.take_oom_kills():
            if (job := self._cell.jobs.get(assignment.job)) and (spec := job.specs.get(assignment.version)):
                recent = self._recent_use(job, int(self._cell.now_s // DAY_S))
                charged = job.needs[assignment.version].charge.memory_bytes
                needed = spec.limits.memory_bytes or min(round(charged * _AFTER_OOM), 2**50)
                if self._note_memory(job, recent, assignment.version, needed):
                    self.revise(job)

    def tick(self) -> None:
        """Expire old history, revise the urgent estimates, and write the checkpoints that are due."""
        cell, work = self._cell, _WORK_A_TICK
        if self._today != (today := int(cell.now_s // DAY_S)):
            self._today, oldest = today, today - HISTORY_DAYS
            if any(min(days) < oldest for days in cell.history.values()):
                self._ctx.log.record(UsageExpired(oldest))
        while self._urgent and work > 0:
            del self._urgent[key := next(iter(self._urgent))]
            if job := cell.jobs.get(key):
                self.revise(job)
                work -= _WORK_TO_ESTIMATE
        while self._recent and work > 0 and self._recent[key := next(iter(self._recent))].due_s <= cell.now_s:
            work -= self._checkpoint_and_revise(key)

    def checkpoint(self, key: JobKey) -> None:
        """Write the job's tally into its stored history."""
        job, recent = self._cell.jobs.get(key), self._recent.get(key)
        if job and recent and recent.created_revision == job.job.created_revision:
            before, tally = self._cell.history.get(key, {}).get(recent.tally.day), recent.tally
            if tally.measured_s or tally.memory_peak_bytes > (before.memory_peak_bytes if before else 0):
                self._ctx.log.record(tally.empty_into(before))
            recent.earlier_s = measured_s(self._cell, key)

    def revise(self, job: JobState, *, always: bool = False) -> None:
        """Compute the job's estimate again, and record it.

        A new estimate makes the cell recount every task of the job. So a slight change is skipped unless `always` is
        set.
        """
        now_s, recent, old = self._cell.now_s, self._recent.get(job.key), job.job.estimate
        probation = old.probation if old else None
        if probation and recent:
            probation = structs.replace(
                probation, memory_peak_bytes=max(probation.memory_peak_bytes, recent.probation_peak_bytes(job))
            )
            if self._has_passed_probation(job, recent):
                recent.keep_peak(job, probation.memory_peak_bytes)
                probation = None
        self.checkpoint(job.key)
        if recent:
            recent.revised_s = now_s
            recent.grown_milli *= now_s - recent.grown_s < _GROWN_FOR_S
        revised = partial(estimate, self._cell, job.spec, recent.grown_milli if recent else 0, probation)
        if old and not always and (amounts := revised(old.profiles)) and not self._differs(job, old, amounts):
            return
        new = revised()
        if new or old:
            self._ctx.updates.put_job(structs.replace(job.job, estimate=new))
        if new and not old:
            self._ctx.wakeups.note_arrivals(job.spec.resources.resized(job.need.charge), job.active)

    def _differs(self, job: JobState, old: Estimate, new: Estimate) -> bool:
        charge = charge_of(structs.replace(job.job, estimate=new), job.spec, job.job.version)
        return (
            _baselines(new) != _baselines(old)
            or charge != job.need.charge
            or new.made_s - old.made_s >= _PROFILE_LASTS_S
        )

    def _recent_use(self, job: JobState, day: int) -> _RecentUse:
        recent = self._recent.get(job.key)
        if recent is None or recent.created_revision != job.job.created_revision:
            self._recent.pop(job.key, None)
            recent = self._recent[job.key] = _RecentUse(job, self._cell.now_s, measured_s(self._cell, job.key))
        elif recent.tally.day != day:
            self.checkpoint(job.key)
            recent.tally = DayTally(job.key, day)
        return recent

    def _note_memory(self, job: JobState, recent: _RecentUse, version: int, size_bytes: int) -> bool:
        """Note a task's use of memory, and return whether it counts as growth.

        What a new version uses is kept apart, since that version may be reverted.
        """
        known = job.job.estimate
        usual_bytes = known.memory_peak_bytes if known else size_bytes
        if version in job.job.failed_versions:
            return False
        if (job.job.rollout or (known and known.probation)) and version in job.current:
            earlier_bytes = recent.probation_peak_bytes(job)
            recent.probation_peak = version, max(earlier_bytes, size_bytes)
            usual_bytes = max(
                usual_bytes, known.probation.memory_peak_bytes if known and known.probation else earlier_bytes
            )
        else:
            recent.keep_peak(job, size_bytes)
        return size_bytes > usual_bytes * _MEMORY_GROWTH

    def _note_regular_use(self, job: JobState, recent: _RecentUse, assignment: Assignment, use: Use) -> None:
        """Average the tasks' use over a round of reports, and mark the job as urgent if that calls for an estimate."""
        cell, known, round_sums = self._cell, job.job.estimate, recent.round_sums
        # Programs are busy while they start, so an attempt's first report is left out, as is its last.
        if use.final or cell.now_s - (assignment.started_at or 0) < 1.5 * cell.settings.usage_every_s:
            return
        if (
            known
            and known.probation
            and assignment.version in job.current
            and (recent.probation or (0,))[0] not in job.current
        ):
            recent.probation = job.job.version, cell.now_s
        round_sums[:] = round_sums[0] + 1, round_sums[1] + use.wanted_milli, round_sums[2] + use.memory_bytes
        if round_sums[0] >= job.live_count:
            cell.observed.recent_use.by_job[job.key] = mean = CpuMemory(
                round_sums[1] // round_sums[0], round_sums[2] // round_sums[0]
            )
            round_sums[:] = 0, 0, 0
            if self._calls_for_estimate(job, recent, mean.cpu_milli):
                self._urgent[job.key] = None

    def _calls_for_estimate(self, job: JobState, recent: _RecentUse, cpu_milli: int) -> bool:
        """Return whether the job has just gained enough history, grown in its use of CPU, or passed its probation."""
        if (known := job.job.estimate) is None:
            return job.spec.is_observed and recent.earlier_s + recent.tally.measured_s >= job.spec.observe.history_s
        usual_milli = max(known.cpu_top_milli, known.cpu_milli, known.grown_milli, LEAST.cpu_milli)
        if grown := cpu_milli > _CPU_GROWTH * usual_milli:
            recent.grown_milli = level(cpu_milli)
        if cpu_milli >= _STILL_GROWN * recent.grown_milli:
            recent.grown_s = self._cell.now_s
        return grown or self._has_passed_probation(job, recent)

    def _has_passed_probation(self, job: JobState, recent: _RecentUse) -> bool:
        if not (
            job.job.estimate and job.job.estimate.probation and recent.probation and recent.probation[0] in job.current
        ):
            return False
        return not job.job.rollout and self._cell.now_s - recent.probation[1] >= min(
            PROBATION_S, job.spec.observe.history_s
        )

    def _checkpoint_and_revise(self, key: JobKey) -> int:
        """Write the job's periodic checkpoint, and revise its estimate if that is due. Return the work done."""
        cell, recent, job = self._cell, self._recent[key], self._cell.jobs.get(key)
        self.checkpoint(key)
        lapsed = recent.grown_milli and cell.now_s - recent.grown_s >= _GROWN_FOR_S
        stale = job and job.job.estimate and cell.now_s - recent.revised_s >= REVISED_EVERY_S
        has_enough_history = (
            job and not job.job.estimate and job.spec.is_observed and recent.earlier_s >= job.spec.observe.history_s
        )
        if job and (revised := lapsed or stale or has_enough_history):
            self.revise(job)
        del self._recent[key]
        if job and (job.live_count or recent.grown_milli):  # growth must lapse even if it is why the job waits
            self._recent[key], recent.due_s = recent, cell.now_s + CHECKPOINT_S
        else:
            cell.observed.recent_use.by_job.pop(key, None)
        return _WORK_TO_ESTIMATE if job and revised else 1


def _baselines(known: Estimate) -> tuple[object, ...]:
    """Return the parts of an estimate against which growth and probation are judged."""
    return known.memory_peak_bytes, known.grown_milli, known.probation
