"""Describes one job's use for the API, and suggests a request from its history."""

from datetime import UTC, datetime
from statistics import fmean

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.charge import LEAST, measured
from packhorse.cell.job_state import JobState
from packhorse.control.usage.estimator import days_in_window, measured_s, percentiles
from packhorse.master.views.charge_text import basis_of, history_text
from packhorse.model.attempt import Assignment, Phase
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.quantities import MIB
from packhorse.model.sizing import DAY_S, CpuMemory, Estimate, Observe, Profile
from packhorse.model.usage import UsageDay
from packhorse.wire import api

_NO_PROFILE = Profile((), ())


def observed(cell: Cell, key: JobKey, observe: Observe) -> CpuMemory | None:
    """Return the percentile of CPU and the peak of memory over the job's window, or None without history."""
    if not (days := days_in_window(cell, key, observe)):
        return None
    return CpuMemory(percentiles(days, observe.percentile)[0], max(each.memory_peak_bytes for each in days))


def suggested(use: CpuMemory, observe: Observe) -> CpuMemory:
    """Return a request for this use, rounded up: CPU to two digits, and memory by at most a sixteenth."""
    estimate = Estimate(
        cpu_milli=use.cpu_milli,
        cpu_top_milli=use.cpu_milli,
        memory_peak_bytes=use.memory_bytes,
        profiles=(_NO_PROFILE, _NO_PROFILE),
    )
    cpu_milli, memory_bytes = map(max, measured(estimate, observe.margin_percent), LEAST)
    cpu_step = 10 ** max(len(str(cpu_milli)) - 2, 1)
    memory_step = max(1 << memory_bytes.bit_length() - 5, MIB)
    return CpuMemory(-(-cpu_milli // cpu_step) * cpu_step, -(-memory_bytes // memory_step) * memory_step)


_MOST_TASKS = 5000  # A mean uses at most this many tasks. A larger job is sampled at even steps.


def effort(cell: Cell, key: JobKey) -> int:
    """Estimate the cost of `job_usage`, in the unit of tasks that paging uses."""
    job = cell.jobs.get(key)
    return 20 + 2 * len(cell.history.get(key, ())) + (len(job.assignments) if job else 0)


def job_usage(cell: Cell, key: JobKey) -> api.JobUsage:
    """Describe the use of a job, or the seeded history of a job that has not been submitted."""
    job = cell.jobs.get(key) if key in cell.history else cell.job(key)
    observe = job.spec.observe if job else Observe()
    history_s = measured_s(cell, key)
    tasks = list(job.live())[:: 1 + job.live_count // _MOST_TASKS] if job else []
    use = observed(cell, key, observe)
    suggestion = suggested(use, observe) if use else None
    kept, lent = _kept_and_lent(cell, job, tasks) if job and tasks else (None, None)
    basis, reason = basis_of(cell, job) if job else ("not_run", "seeded, and not yet run")
    return api.JobUsage(
        name=key.name,
        namespace=key.namespace,
        tasks=job.live_count if job else 0,
        request=api.Size(*job.spec.resources.sized) if job else None,
        charge=api.Size(*job.need.charge) if job else None,
        basis=basis,
        reason=reason,
        now=_current(cell, tasks),
        kept=kept,
        lent=lent,
        percentile=observe.percentile,
        window_s=observe.window_s,
        observed=api.Size(*use) if use else None,
        history_s=history_s,
        history_needed_s=observe.history_s,
        suggested=api.Size(*suggestion) if suggestion else None,
        caveat=_caveat(job.spec if job else JobSpec(name=key.name), suggestion, history_s) if suggestion else "",
    )


def job_usage_detail(cell: Cell, key: JobKey) -> api.JobUsageDetail:
    usage = job_usage(cell, key)
    days = sorted(cell.history.get(key, {}).items())
    return api.JobUsageDetail(**structs.asdict(usage), days=[_day(each, usage.percentile) for _, each in days])


def _day(day: UsageDay, percentile: float) -> api.DayUsage:
    median, usual, peak = percentiles([day], 50, percentile, 100) if day.cpu_histogram else (0, 0, 0)
    return api.DayUsage(
        day=datetime.fromtimestamp(day.day * DAY_S, UTC).date(),
        measured_s=day.measured_s,
        cpu_median_milli=median,
        cpu_percentile_milli=usual,
        cpu_peak_milli=peak,
        memory_peak_bytes=day.memory_peak_bytes,
    )


def _current(cell: Cell, tasks: list[Assignment]) -> api.CurrentUse | None:
    heard = (each for each in tasks if each.progress.phase is not Phase.STARTING and cell.columns.ready[cell.row(each)])
    if not (uses := [use for each in heard if (use := cell.observed.recent_use.of(each))]):
        return None
    return api.CurrentUse(
        tasks=len(uses),
        cpu_milli=round(fmean(each.cpu_milli for each in uses)),
        wanted_milli=round(fmean(each.wanted_milli for each in uses)),
        memory_bytes=round(fmean(each.memory_bytes for each in uses)),
        disk_bytes=round(fmean(each.disk_bytes for each in uses)),
        throttled=round(fmean(each.throttled for each in uses), 4),
        memory_pressure=round(fmean(each.memory_pressure for each in uses), 4),
        io_pressure=round(fmean(each.io_pressure for each in uses), 4),
    )


def _kept_and_lent(cell: Cell, job: JobState, tasks: list[Assignment]) -> tuple[api.Size, api.Size]:
    kept = [round(fmean(each)) for each in zip(*(cell.held_by(each).charge for each in tasks), strict=True)]
    charged = [round(fmean(each)) for each in zip(*(job.needs[each.version].charge for each in tasks), strict=True)]
    return api.Size(*kept), api.Size(*map(int.__sub__, charged, kept))


def _caveat(spec: JobSpec, suggestion: CpuMemory, history_s: float) -> str:
    notes = []
    if history_s < spec.observe.history_s:
        notes.append(f"its history is still short, {history_text(history_s, spec.observe.history_s)}")
    if (limit := spec.limits.cpu_milli) and suggestion.cpu_milli > limit:
        notes.append("raise limits.cpu with it")
    # A limit that equals the request most likely follows it.
    if (limit := spec.limits.memory_bytes) and suggestion.memory_bytes > limit != spec.resources.memory_bytes:
        notes.append("raise limits.memory with it")
    return "; ".join(notes)
