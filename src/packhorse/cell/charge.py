"""Computes a task's charge, which is the CPU and memory that it counts for on its machine.

The charge is the task's request until its job has an `Estimate`. After that it follows the measured use.
"""

import math

from msgspec import structs

from packhorse.model.job import Job, JobSpec
from packhorse.model.quantities import MIB
from packhorse.model.sizing import HOURS, CpuMemory, Estimate, Profile

LEAST = CpuMemory(10, 16 * MIB)  # the smallest charge, unless the request is smaller still
_SUDDEN_GROWTH = 0.5
_ON_PROBATION = 1.5  # a version on probation is charged this many times its estimate, up to its request


def measured(estimate: Estimate, margin_percent: float) -> CpuMemory:
    """Return the estimate's CPU, and its peak of memory plus the margin. Limits, growth and probation are ignored."""
    with_margin = estimate.memory_peak_bytes * (100 + margin_percent) / 100
    return CpuMemory(estimate.cpu_milli, math.ceil(round(with_margin / MIB, 6)) * MIB)


def can_move(job: Job, spec: JobSpec) -> bool:
    """Whether a task of the version `spec` can move to another machine.

    Volumes belong to that version. The other conditions change in place, so the job's newest spec decides them.
    """
    return job.spec.can_move and not spec.volumes


def charge_of(job: Job, spec: JobSpec, version: int) -> CpuMemory:
    """Return the charge for a task of one version of the job."""
    charge, floor = _by_sizing(job, spec, version), job.floor
    if floor and floor.first_version <= version <= floor.last_version:
        return CpuMemory(max(charge.cpu_milli, floor.cpu_milli), max(charge.memory_bytes, floor.memory_bytes))
    return charge


def _by_sizing(job: Job, spec: JobSpec, version: int) -> CpuMemory:
    """Return the charge before any floor. Sizing changes in place, so the job's newest spec decides it."""
    asked, estimate = spec.resources.sized, job.estimate
    if estimate is None or not (job.spec.is_observed and spec.purchase is job.spec.purchase):
        return asked
    probation = estimate.probation if estimate.probation and version >= estimate.probation.version else None
    if probation and probation.memory_peak_bytes > estimate.memory_peak_bytes:
        estimate = structs.replace(estimate, memory_peak_bytes=probation.memory_peak_bytes)
    cpu_milli, memory_bytes = measured(estimate, job.spec.observe.margin_percent)
    uses = max(cpu_milli, estimate.grown_milli), memory_bytes
    limits = _limits(spec)
    charges = []
    for at, (use, request) in enumerate(zip(uses, asked, strict=True)):
        cautious = (request if probation.asks_more else min(request, round(use * _ON_PROBATION))) if probation else 0
        # Memory can be taken back only by a kill, so a task that cannot move is charged at least its request.
        least = request if at == 1 and not can_move(job, spec) else min(LEAST[at], request)
        # A task that uses all that it can get must still fit on some machine after a restart.
        ceiling = min(limits[at], max(request, estimate.largest[at]) if estimate.largest else math.inf)
        charges.append(int(min(max(use, cautious, least), ceiling)))
    return CpuMemory(*charges)


def growth_of(spec: JobSpec, charge: CpuMemory) -> int:
    """Return the memory that a task may suddenly need beyond its charge. Its limit bounds that."""
    return int(max(min(charge.memory_bytes * _SUDDEN_GROWTH, _limits(spec)[1] - charge.memory_bytes), 0))


def profiles_of(job: Job, spec: JobSpec, charge: CpuMemory) -> tuple[Profile, Profile] | None:
    """Return a task's profiles of CPU and memory, or None if it is not sized by its use.

    Each profile is raised by as much as the charge exceeds the measured use, and scaled down to stay within the limit.
    """
    if job.estimate is None or not job.spec.is_observed:
        return None
    bases = measured(job.estimate, job.spec.observe.margin_percent)
    cpu, memory = map(_adjusted, job.estimate.profiles, charge, bases, _limits(spec))
    # No other task may count on any of the memory of a task that cannot move.
    return cpu, memory if can_move(job, spec) else Profile.flat(charge.memory_bytes)


def _limits(spec: JobSpec) -> tuple[float, float]:
    return spec.limits.cpu_milli or math.inf, spec.limits.memory_bytes or math.inf


def _adjusted(profile: Profile, charged: int, base: int, limit: float) -> Profile:
    lift, peak = max(charged - base, 0), profile.peak
    scale = min(limit / max(peak + lift, 1), 1)
    if not lift and scale == 1 and profile.hourly_peaks and max(profile.hourly_peaks) <= limit:
        return profile
    hourly = [int((each + lift) * scale) for each in profile.hourly]
    highest = zip(profile.hourly_peaks or (peak,) * HOURS, hourly, strict=True)
    return Profile(
        tuple(hourly),
        tuple([int(each * scale) for each in profile.swing]),
        tuple([max(int(min(each, limit)), mean) for each, mean in highest]),
    )
