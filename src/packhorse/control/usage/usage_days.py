"""Packs a job's history into one record of bounded size for each day, and unpacks it."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from packhorse.model.job import JobKey
from packhorse.model.sizing import DAY_S
from packhorse.model.usage import INTERVALS_A_DAY, UsageDay

Floats = NDArray[np.float64]

_BUCKET = np.dtype([("level", "<u4"), ("seconds", "<f4")])
# A series has one byte for each interval. `_FULL` stands for the day's highest value.
_FULL = 254
_UNMEASURED = 255


def level(milli: int) -> int:
    """Round CPU up to the upper end of its histogram bucket.

    Round numbers stay as they are. Above 100 millicores, each factor of ten has 130 buckets.
    """
    step = 1
    while milli > 1000 * step:
        step *= 10
    step *= 1 if milli <= 100 else 5 if milli <= 500 * step else 10
    return -(-milli // step) * step


def histogram(day: UsageDay) -> NDArray[np.void]:
    """Return the task-seconds that were spent at each level of CPU."""
    return np.frombuffer(day.cpu_histogram, _BUCKET)


def series(day: UsageDay) -> Floats:
    """Return a task's mean CPU and memory in each interval, with the shape (2, intervals) and NaN where unmeasured."""
    parts = np.frombuffer(day.series, np.uint8).reshape(2, INTERVALS_A_DAY)
    return np.where(parts == _UNMEASURED, np.nan, parts * (np.array(day.scales)[:, None] / _FULL))


class DayTally:
    """The measurements of one job in one day that have yet to be written to its history."""

    def __init__(self, job: JobKey, day: int) -> None:
        self.job = job
        self.day = day
        self.measured_s = 0.0
        self.memory_peak_bytes = 0
        self._seconds: defaultdict[int, float] = defaultdict(float)  # by level of CPU
        self._intervals: dict[int, list[float]] = {}  # the task-seconds, and CPU and memory weighted by them

    def add(self, interval: int, seconds: float, cpu_milli: int, memory_bytes: int) -> None:
        """Add one measurement. The caller keeps `memory_peak_bytes` and `measured_s` up to date."""
        self._seconds[level(cpu_milli)] += seconds
        sums = self._intervals.get(interval) or self._intervals.setdefault(interval, [0.0, 0.0, 0.0])
        sums[0] += seconds
        sums[1] += seconds * cpu_milli
        sums[2] += seconds * memory_bytes

    def empty_into(self, before: UsageDay | None) -> UsageDay:
        """Return the day's record with this tally merged in, and empty the tally.

        The sums of the last interval are kept, because that interval may not be over.
        """
        values = series(before) if before else np.full((2, INTERVALS_A_DAY), np.nan)
        for interval, (seconds, *sums) in self._intervals.items():
            values[:, interval % INTERVALS_A_DAY] = sums[0] / seconds, sums[1] / seconds
        for bucket, seconds in histogram(before).tolist() if before else ():
            self._seconds[bucket] += seconds
        scales = np.nan_to_num(values).max(axis=1).round().clip(1)
        parts = np.nan_to_num((values / scales[:, None] * _FULL).round().clip(max=_FULL), nan=_UNMEASURED)
        day = UsageDay(
            self.job,
            self.day,
            min(self.measured_s + (before.measured_s if before else 0), DAY_S),
            max(self.memory_peak_bytes, before.memory_peak_bytes if before else 0),
            np.array(sorted(self._seconds.items()), _BUCKET).tobytes(),
            parts.astype(np.uint8).tobytes(),
            (int(scales[0]), int(scales[1])),
        )
        self.measured_s, self._intervals = 0.0, dict(list(self._intervals.items())[-1:])
        self._seconds.clear()
        return day
