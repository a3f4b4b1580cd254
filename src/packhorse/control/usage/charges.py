"""Keeps each job's history, and its estimate in step with that: hourly, and at once when its use grows."""

from msgspec import structs

from packhorse.cell.charge import LEAST, charge_of
from packhorse.cell.job_state import JobState
from packhorse.control.transaction.transaction import Transaction
from packhorse.control.usage.estimator import REVISED_EVERY_S, estimate, measured_s
from packhorse.control.usage.usage_days import DayTally, level
from packhorse.model.attempt import Assignment
from packhorse.model.job import JobKey
from packhorse.model.sizing import DAY_S, HISTORY_DAYS, CpuMemory, Estimate
from packhorse.model.usage import INTERVAL_S, UsageExpired, Use

CHECKPOINT_S = 600.0  # the most history that a master's death loses
TRIAL_S = 3600.0
_PROFILE_LASTS_S = 6 * 3600.0  # if the charge stays as it is
_GROWN_FOR_S = 1800.0  # after it was last seen; growth that lasts is in the last day's percentile by then
_CPU_GROWTH, _STILL_GROWN, _MEMORY_GROWTH = 1.1, 0.8, 1.02
_AFTER_OOM = 1.5  # of its charge, if it has no limit to have reached
_WORK_A_TICK, _WORK_TO_ESTIMATE = 40, 5


class _Watch:
    """What the leader has heard of one job lately."""

    def __init__(self, job: JobState, now_s: float, earlier_s: float) -> None:
        self.tally, self.born = DayTally(job.key, int(now_s // DAY_S)), job.job.created_revision
        self.earlier_s = earlier_s  # for how long it had been measured before the tally
        self.heard_s, self.due_s = 0.0, now_s + CHECKPOINT_S
        self.revised_s = job.job.estimate.made_s if job.job.estimate else 0.0
        self.grown_milli, self.grown_s = job.job.estimate.grown_milli if job.job.estimate else 0, now_s
        self.trial: tuple[int, float] | None = None  # the job's version, and since when that has been measured
        self.trial_peak = 0, 0  # a version, and its memory
        self.turn = [0, 0, 0]  # since each task last reported: how many have, and their CPU and memory

    def trial_peak_bytes(self, job: JobState) -> int:
        return self.trial_peak[1] if self.trial_peak[0] in job.current else 0

    def keep_peak(self, job: JobState, size_bytes: int = 0) -> None:
        """With that of the present version, if it has passed its trial."""
        self.tally.memory_peak_bytes = max(self.tally.memory_peak_bytes, size_bytes)
        if self.trial_peak[1] and not job.job.rollout and not (job.job.estimate and job.job.estimate.probation):
            self.tally.memory_peak_bytes = max(self.tally.memory_peak_bytes, self.trial_peak_bytes(job))
            self.trial_peak = 0, 0


class Charges:
    def __init__(self, txn: Transaction) -> None:
        self._txn, self._cell = txn, txn.cell
        self._watches: dict[JobKey, _Watch] = {}  # the soonest due first
        self._urgent: dict[JobKey, None] = {}
        self._today = int(self._cell.now_s // DAY_S) - 1
        for job in self._cell.jobs.values():
            if job.job.estimate and job.job.estimate.grown_milli:
                self._watch(job, self._today + 1)

    def take(self, machine: str, uses: list[Use]) -> None:
        now_s, residents = self._cell.now_s, self._cell.residents[machine]
        day, interval = int(now_s // DAY_S), int(now_s // INTERVAL_S)
        for use in uses:
            if (assignment := residents.get(use.assignment)) is None:
                continue
            job = self._cell.jobs[assignment.job]
            watch = self._watch(job, day)
            watch.tally.add(interval, use.seconds, use.wanted_milli, use.memory_bytes)
            if self._note_memory(job, watch, assignment.version, use.memory_bytes):
                self._urgent[job.key] = None
            watch.tally.measured_s += min(use.seconds, now_s - watch.heard_s)
            watch.heard_s = now_s
            self._mind(job, watch, assignment, use)

    def take_kills(self) -> None:
        """A task that ran out of memory needed more than it was last seen to use."""
        for assignment in self._txn.wakeups.take_oom_kills():
            if (job := self._cell.jobs.get(assignment.job)) and (spec := job.specs.get(assignment.version)):
                watch = self._watch(job, int(self._cell.now_s // DAY_S))
                charged = job.needs[assignment.version].charge.memory_bytes
                needed = spec.limits.memory_bytes or min(round(charged * _AFTER_OOM), 2**50)
                if self._note_memory(job, watch, assignment.version, needed):
                    self.revise(job)

    def tick(self) -> None:
        cell, work = self._cell, _WORK_A_TICK
        if self._today != (today := int(cell.now_s // DAY_S)):
            self._today, oldest = today, today - HISTORY_DAYS
            if any(min(days) < oldest for days in cell.history.values()):
                self._txn.log.record(UsageExpired(oldest))
        while self._urgent and work > 0:
            del self._urgent[key := next(iter(self._urgent))]
            if job := cell.jobs.get(key):
                self.revise(job)
                work -= _WORK_TO_ESTIMATE
        while self._watches and work > 0 and self._watches[key := next(iter(self._watches))].due_s <= cell.now_s:
            work -= self._visit(key)

    def checkpoint(self, key: JobKey) -> None:
        job, watch = self._cell.jobs.get(key), self._watches.get(key)
        if job and watch and watch.born == job.job.created_revision:
            before, tally = self._cell.history.get(key, {}).get(watch.tally.day), watch.tally
            if tally.measured_s or tally.memory_peak_bytes > (before.memory_peak_bytes if before else 0):
                self._txn.log.record(tally.empty_into(before))
            watch.earlier_s = measured_s(self._cell, key)

    def revise(self, job: JobState, *, always: bool = False) -> None:
        """Recounting every task of a job is dear, so unless `always`, a slight change waits."""
        now_s, watch, old = self._cell.now_s, self._watches.get(job.key), job.job.estimate
        trial = old.probation if old else None
        if trial and watch:
            trial = structs.replace(trial, memory_peak_bytes=max(trial.memory_peak_bytes, watch.trial_peak_bytes(job)))
            if self._is_proven(job, watch):
                watch.keep_peak(job, trial.memory_peak_bytes)
                trial = None
        self.checkpoint(job.key)
        if watch:
            watch.revised_s = now_s
            watch.grown_milli *= now_s - watch.grown_s < _GROWN_FOR_S
        new = estimate(self._cell, job.spec, watch.grown_milli if watch else 0, trial)
        if new and old and not always and not self._differs(job, old, new):
            return
        if new or old:
            self._txn.updates.put_job(structs.replace(job.job, estimate=new))
        if new and not old:
            self._txn.wakeups.note_arrivals(job.spec.resources.resized(job.need.charge), job.active)

    def _differs(self, job: JobState, old: Estimate, new: Estimate) -> bool:
        charge = charge_of(structs.replace(job.job, estimate=new), job.spec, job.job.version)
        return _signs(new) != _signs(old) or charge != job.need.charge or new.made_s - old.made_s >= _PROFILE_LASTS_S

    def _watch(self, job: JobState, day: int) -> _Watch:
        watch = self._watches.get(job.key)
        if watch is None or watch.born != job.job.created_revision:
            self._watches.pop(job.key, None)
            watch = self._watches[job.key] = _Watch(job, self._cell.now_s, measured_s(self._cell, job.key))
        elif watch.tally.day != day:
            self.checkpoint(job.key)
            watch.tally = DayTally(job.key, day)
        return watch

    def _note_memory(self, job: JobState, watch: _Watch, version: int, size_bytes: int) -> bool:
        """Returns whether it is growth. What a new version uses is kept apart, since that version may be taken back."""
        known = job.job.estimate
        usual_bytes = known.memory_peak_bytes if known else size_bytes
        if version in job.job.failed_versions:
            return False
        if (job.job.rollout or (known and known.probation)) and version in job.current:
            earlier_bytes = watch.trial_peak_bytes(job)
            watch.trial_peak = version, max(earlier_bytes, size_bytes)
            usual_bytes = max(
                usual_bytes, known.probation.memory_peak_bytes if known and known.probation else earlier_bytes
            )
        else:
            watch.keep_peak(job, size_bytes)
        return size_bytes > usual_bytes * _MEMORY_GROWTH

    def _mind(self, job: JobState, watch: _Watch, assignment: Assignment, use: Use) -> None:
        cell, known, turn = self._cell, job.job.estimate, watch.turn
        # Programs are busy as they start.
        if use.final or cell.now_s - (assignment.started_at or 0) < 1.5 * cell.settings.usage_every_s:
            return
        if (
            known
            and known.probation
            and assignment.version in job.current
            and (watch.trial or (0,))[0] not in job.current
        ):
            watch.trial = job.job.version, cell.now_s
        turn[:] = turn[0] + 1, turn[1] + use.wanted_milli, turn[2] + use.memory_bytes
        if turn[0] >= job.live_count:
            cell.observed.recent_use.by_job[job.key] = mean = CpuMemory(turn[1] // turn[0], turn[2] // turn[0])
            turn[:] = 0, 0, 0
            if self._calls_for_estimate(job, watch, mean.cpu_milli):
                self._urgent[job.key] = None

    def _calls_for_estimate(self, job: JobState, watch: _Watch, cpu_milli: int) -> bool:
        if (known := job.job.estimate) is None:
            return job.spec.is_observed and watch.earlier_s + watch.tally.measured_s >= job.spec.observe.history_s
        usual_milli = max(known.cpu_top_milli, known.cpu_milli, known.grown_milli, LEAST.cpu_milli)
        if grown := cpu_milli > _CPU_GROWTH * usual_milli:
            watch.grown_milli = level(cpu_milli)
        if cpu_milli >= _STILL_GROWN * watch.grown_milli:
            watch.grown_s = self._cell.now_s
        return grown or self._is_proven(job, watch)

    def _is_proven(self, job: JobState, watch: _Watch) -> bool:
        if not (job.job.estimate and job.job.estimate.probation and watch.trial and watch.trial[0] in job.current):
            return False
        return not job.job.rollout and self._cell.now_s - watch.trial[1] >= min(TRIAL_S, job.spec.observe.history_s)

    def _visit(self, key: JobKey) -> int:
        """Returns the work that it took."""
        cell, watch, job = self._cell, self._watches[key], self._cell.jobs.get(key)
        self.checkpoint(key)
        lapsed = watch.grown_milli and cell.now_s - watch.grown_s >= _GROWN_FOR_S
        stale = job and job.job.estimate and cell.now_s - watch.revised_s >= REVISED_EVERY_S
        ripe = job and not job.job.estimate and job.spec.is_observed and watch.earlier_s >= job.spec.observe.history_s
        if job and (revised := lapsed or stale or ripe):
            self.revise(job)
        del self._watches[key]
        if job and (job.live_count or watch.grown_milli):  # growth must lapse even if it is why the job waits
            self._watches[key], watch.due_s = watch, cell.now_s + CHECKPOINT_S
        else:
            cell.observed.recent_use.by_job.pop(key, None)
        return _WORK_TO_ESTIMATE if job and revised else 1


def _signs(known: Estimate) -> tuple[object, ...]:
    """What growth and trials are judged against."""
    return known.memory_peak_bytes, known.grown_milli, known.probation
