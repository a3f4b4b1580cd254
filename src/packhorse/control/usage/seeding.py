"""Imports a job's history of use from another system's records."""

from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.control.transaction.context import RuleContext
from packhorse.control.usage.estimates import Estimates
from packhorse.control.usage.usage_days import DayTally, series
from packhorse.model.event import RefusedError, Seed
from packhorse.model.sizing import DAY_S, HISTORY_DAYS
from packhorse.model.usage import INTERVAL_S, INTERVALS_A_DAY, MAX_SAMPLES, Sample

MAX_JOBS_TO_COME = 1000  # per namespace, the jobs that have history but have never been submitted


class ClassifiedSamples(NamedTuple):
    """The samples of a request that add to the history, and how many samples there were of each sort."""

    new: list[tuple[int, Sample]]  # a sample is listed once for each interval that it adds, in cell time
    added: int
    known: int  # samples of times that have already been measured
    out_of_range: int


def classify_samples(cell: Cell, request: Seed) -> ClassifiedSamples:
    """Find the samples that cover times with no measurement yet. Raise RefusedError if the request is over a limit."""
    key, days = request.job, cell.history.get(request.job, {})
    cell.tenant(key.namespace)
    if len(request.samples) > MAX_SAMPLES:
        raise RefusedError(f"{len(request.samples):,} samples in one request is over the limit of {MAX_SAMPLES:,}")
    if not (days or key in cell.jobs):
        to_come = sum(each.namespace == key.namespace and each not in cell.jobs for each in cell.history)
        if to_come >= MAX_JOBS_TO_COME:
            raise RefusedError(f"{to_come:,} jobs of {key.namespace} have history but have never run; run them first")
    taken = {
        day * INTERVALS_A_DAY + at for day, each in days.items() for at in np.flatnonzero(series(each)[0] >= 0).tolist()
    }
    first, last = (int(cell.now_s // DAY_S) - HISTORY_DAYS) * INTERVALS_A_DAY, int(cell.now_s // INTERVAL_S)
    shift, new, counts = round(cell.counters.clock_skew_s / INTERVAL_S), list[tuple[int, Sample]](), [0, 0, 0]
    for sample in request.samples:
        in_range = [each + shift for each in sample.intervals if first <= each + shift <= last]
        new += (fresh := [(each, sample) for each in in_range if each not in taken])
        counts[0 if fresh else 1 if in_range else 2] += 1
    return ClassifiedSamples(new, *counts)


def seed(ctx: RuleContext, charges: Estimates, request: Seed) -> None:
    """Add the new samples to the job's history, and revise its estimate."""
    cell, tallies = ctx.cell, dict[int, DayTally]()
    charges.checkpoint(request.job)  # even with no samples, so that `classify_samples` then sees all that is known
    new = classify_samples(cell, request).new
    for interval, sample in new:
        day = interval // INTERVALS_A_DAY
        tally = tallies.get(day) or tallies.setdefault(day, DayTally(request.job, day))
        tally.add(interval, sample.seconds / len(sample.intervals), sample.cpu_milli, sample.memory_bytes)
        tally.memory_peak_bytes = max(tally.memory_peak_bytes, sample.memory_bytes)
    for interval in {interval for interval, _ in new}:
        tallies[interval // INTERVALS_A_DAY].measured_s += INTERVAL_S
    for day, tally in sorted(tallies.items()):
        ctx.log.record(tally.empty_into(cell.history.get(request.job, {}).get(day)))
    if new and (job := cell.jobs.get(request.job)):
        charges.revise(job, always=True)
