"""Estimates what one task of a job will use, from the job's history.

CPU is estimated at a percentile of all measurements in the job's window, since a task that lacks CPU only slows down.
Memory is estimated at the peak, since a task that lacks memory is killed. If the last day was much busier than the
window, the estimate also carries that day's CPU as growth. `cell/charge.py` turns an estimate into a charge.

An estimate also has a profile of each resource, which lets the scheduler keep apart the jobs that peak together. A
profile holds the mean for each hour of the day and a *swing*. The swing is a vector whose length is how far use goes
above the hour's mean, and whose direction encodes when it does so. Two jobs that each swing by 3 cores add up to 6 if
they peak together, and to about 4.2 if they are unrelated.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache, partial

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Dimension
from packhorse.control.usage.usage_days import Floats, histogram, level, series_of
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.sizing import DAY_S, HOURS, SWING_TERMS, CpuMemory, Estimate, Observe, Probation, Profile
from packhorse.model.usage import INTERVALS_A_DAY, UsageDay
from packhorse.scheduler.randomness import scramble
from packhorse.scheduler.static_filters import admitted, static_key

REVISED_EVERY_S = 3600.0
_TOP_PERCENTILE = 99.9
_GROWTH = 1.2  # a last day that is this much busier than the window counts as growth
_SHAPE_DAYS = 8  # today and the week before it give the hourly peaks and a swing's direction
_MOST_OF_A_MACHINE = 0.9  # the rest is for system jobs


def measured_s(cell: Cell, key: JobKey) -> float:
    """Return for how long the job has been measured, according to its stored history."""
    return sum(each.measured_s for each in cell.history.get(key, {}).values())


def days_in_window(cell: Cell, key: JobKey, observe: Observe) -> list[UsageDay]:
    first = (cell.now_s - observe.window_s) // DAY_S
    return [each for day, each in sorted(cell.history.get(key, {}).items()) if day >= first and each.cpu_histogram]


def percentiles(days: Iterable[UsageDay], *wanted: float) -> list[int]:
    """Return the wanted percentiles of CPU, over all tasks and all the time that they ran."""
    buckets = histogram(*days)
    order = buckets["level"].argsort(kind="stable")
    below = buckets["seconds"].take(order).cumsum(dtype=np.float64)
    reached = below.searchsorted(below[-1] * (np.array(wanted) / 100 - 1e-9))
    found: list[int] = buckets["level"].take(order.take(reached)).tolist()
    return found


def estimate(
    cell: Cell,
    spec: JobSpec,
    grown_milli: int = 0,
    probation: Probation | None = None,
    profiles: tuple[Profile, Profile] | None = None,
) -> Estimate | None:
    """Return the job's estimate, or None if it is not sized by its use or has too little history.

    The profiles are most of the work, so a caller that needs only the amounts can pass earlier ones.
    """
    if not spec.is_observed or spec.key not in cell.history or measured_s(cell, spec.key) < spec.observe.history_s:
        return None
    if not (days := days_in_window(cell, spec.key, spec.observe)):
        return None
    cpu_milli, top_milli = percentiles(days, spec.observe.percentile, _TOP_PERCENTILE)
    memory_peak_bytes = max(each.memory_peak_bytes for each in days)
    lately = level(round(_last_day(days, spec.observe.percentile)))
    if cpu_milli == level(spec.resources.cpu_milli):  # rounding must not cost a machine one of its tasks
        cpu_milli = spec.resources.cpu_milli
    sizing_key = "largest", static_key(cell, spec), spec.resources.sized, spec.kind, spec.gang and spec.replicas
    return Estimate(
        cpu_milli=cpu_milli,
        cpu_top_milli=top_milli,
        memory_peak_bytes=memory_peak_bytes,
        profiles=profiles or _profiles(days, memory_peak_bytes, cell.settings.goals_percent),
        grown_milli=max(grown_milli, lately if lately > _GROWTH * cpu_milli else 0),
        largest=cell.columns.derived_from_state(sizing_key, partial(_largest, cell, spec)),
        probation=probation,
        made_s=cell.now_s,
    )


def for_next_version(cell: Cell, known: JobState | None, spec: JobSpec, version: int) -> Estimate | None:
    """Return the estimate with which a job's next version starts.

    The history belongs to the job, so the version inherits it. But a version that runs something else may use more or
    less, so it is put on probation.
    """
    earlier = known.job.estimate if known else None
    probation = earlier.probation if earlier else None
    if known and not structs.replace(known.spec, pins={}).runs_like(structs.replace(spec, pins={})):
        asks_more = any(map(int.__gt__, spec.resources.sized, known.spec.resources.sized))
        probation = (
            Probation(probation.version, asks_more or probation.asks_more)
            if probation
            else Probation(version, asks_more)
        )
    if known and earlier and spec.is_observed and spec.observe == known.spec.observe:
        alike = spec.constraints == known.spec.constraints
        if alike and cell.now_s - earlier.made_s < REVISED_EVERY_S:
            return structs.replace(earlier, probation=probation)
    return estimate(cell, spec, earlier.grown_milli if earlier and known and known.live_count else 0, probation)


def _largest(cell: Cell, spec: JobSpec) -> CpuMemory | None:
    """Return the largest charge with which the job could still start, or None if no machine holds its request.

    A machine must hold one task, the machines together a whole gang, and every machine a system job's task.
    """
    whole = cell.columns.capacity[admitted(cell, spec).nonzero()[0], : Dimension.DISK]
    if not len(machines := whole[(whole >= spec.resources.sized).all(axis=1)] * _MOST_OF_A_MACHINE):
        return None
    if spec.kind.one_per_machine:
        return CpuMemory(*map(int, machines.min(axis=0) / 2))

    def for_each(sizes: Floats) -> int:
        return bisect_left(range(1, int(sizes.max()) + 1), True, key=lambda each: (sizes // each).sum() < spec.replicas)

    return CpuMemory(*map(for_each, machines.T)) if spec.gang else CpuMemory(*map(int, machines.max(axis=0)))


def _last_day(days: list[UsageDay], percentile: float) -> float:
    """Return a percentile of the CPU in the last day's worth of measured intervals."""
    for latest in (days[-2:], days):
        cpu = series_of(latest)[0]
        if len(measured := cpu[cpu >= 0][-INTERVALS_A_DAY:]) == INTERVALS_A_DAY:
            break
    return float(np.interp(percentile / 100 * (len(measured) - 1), np.arange(len(measured)), np.sort(measured)))


def _profiles(days: list[UsageDay], memory_peak_bytes: int, goals: tuple[float, float]) -> tuple[Profile, Profile]:
    (cpu, memory), numbers = series_of(days), tuple(each.day for each in days)
    # The series holds means over tasks and intervals. What one task has used beyond them, it may use at any time.
    beyond = max(memory_peak_bytes - max(each.scales[1] for each in days), 0)
    return _profile(cpu, numbers, goals[0]), _profile(memory + beyond, numbers, goals[1])


@lru_cache(64)
def _projection(days: tuple[int, ...]) -> tuple[Ints, Ints]:
    """Return the term of the swing that each interval of these days adds to, and its sign.

    Both are drawn from the interval's number, so they are the same for every job.
    """
    intervals = (np.array(days)[:, None] * INTERVALS_A_DAY + np.arange(INTERVALS_A_DAY)).ravel()
    draws = (scramble(intervals, 0) * 2 * SWING_TERMS).astype(np.int64)
    return draws // 2, draws % 2 * 2 - 1


def _profile(values: Floats, days: tuple[int, ...], goal_percent: float) -> Profile:
    """Build the profile of one resource from `values`, whose shape is (days, intervals).

    An hour in which the job has never run is taken to be like its busiest hour.
    """
    by_hour = values.reshape(len(days), HOURS, -1)
    is_measured, amounts = by_hour >= 0, np.fmax(by_hour, 0)
    counts = is_measured.sum(axis=0).sum(axis=1)
    hourly = amounts.sum(axis=0).sum(axis=1) / np.maximum(counts, 1)
    hourly[counts == 0] = hourly.max()
    residuals = (amounts - hourly[:, None]) * is_measured
    terms, signs = _projection(days[-_SHAPE_DAYS:])
    swing = np.bincount(terms, residuals[-_SHAPE_DAYS:].ravel() * signs, SWING_TERMS)
    if not swing.any():
        swing[0] = 1
    scale = _height(residuals[is_measured], goal_percent) / math.hypot(*swing.tolist())
    highest = amounts[-_SHAPE_DAYS:].max(axis=0).max(axis=1)
    highest = np.maximum(np.where(is_measured[-_SHAPE_DAYS:].any(axis=(0, 2)), highest, highest.max()), hourly)
    return Profile(_whole(hourly), tuple((swing * scale).astype(np.int64).tolist()), _whole(highest))


def _whole(amounts: Floats) -> tuple[int, ...]:
    return tuple(amounts.round().astype(np.int64).tolist())


def _height(residuals: Floats, goal_percent: float) -> float:
    """Return the level that the residuals exceed only as often as the compliance goal allows.

    A short history may have too few intervals to show that level. The tail is then extrapolated as an exponential,
    fitted to the highest hundredth of the residuals.
    """
    allowed_misses, top = len(residuals) * (1 - goal_percent / 100), np.sort(residuals)[::-1]
    if allowed_misses >= 1:
        return max(float(top[min(int(allowed_misses), len(top) - 1)]), 0)
    tail = top[: len(top) // 100 + 2]
    return max(float(top[0] + (tail.mean() - tail[-1]) * -math.log(max(allowed_misses, 1e-3))), 0)
