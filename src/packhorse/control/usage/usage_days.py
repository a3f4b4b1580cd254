"""Packs a job's history into one record of bounded size for each day, and unpacks it."""

import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from packhorse.model.job import JobKey
from packhorse.model.sizing import DAY_S
from packhorse.model.usage import INTERVALS_A_DAY, UsageDay

Floats = NDArray[np.float64]

_BUCKET = np.dtype([("level", "<u4"), ("seconds", "<f4")])
_PACKED = struct.Struct("<If")  # the same, for one bucket at a time
# A series has one byte for each interval. `_FULL` stands for the day's highest value.
_FULL = 254
_UNMEASURED = 255
_STEPS = np.append(np.arange(_FULL + 1.0), np.nan)  # what each byte stands for, in steps of 1 / `_FULL`


def level(milli: int) -> int:
    """Round CPU up to the upper end of its histogram bucket.

    Round numbers stay as they are. Above 100 millicores, each factor of ten has 130 buckets.
    """
    step = 1
    while milli > 1000 * step:
        step *= 10
    step *= 1 if milli <= 100 else 5 if milli <= 500 * step else 10
    return -(-milli // step) * step


def histogram(*days: UsageDay) -> NDArray[np.void]:
    """Return the task-seconds that were spent at each level of CPU. A level appears once for each day that has it."""
    return np.frombuffer(b"".join([each.cpu_histogram for each in days]), _BUCKET)


def series(day: UsageDay) -> Floats:
    """Return a task's mean CPU and memory in each interval, with the shape (2, intervals) and NaN where unmeasured."""
    return series_of([day])[:, 0]


def series_of(days: Sequence[UsageDay]) -> Floats:
    """Return the `series` of several days, with the shape (2, days, intervals)."""
    parts = np.frombuffer(b"".join([each.series for each in days]), np.uint8).reshape(-1, 2, INTERVALS_A_DAY)
    values: Floats = _STEPS.take(parts) * np.array([[(each / _FULL,) for each in day.scales] for day in days])
    return values.swapaxes(0, 1)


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
        packed, scales = (
            (before.series, before.scales) if before else (bytes([_UNMEASURED]) * 2 * INTERVALS_A_DAY, (1, 1))
        )
        (cpu, cpu_scale), (memory, memory_scale) = (
            _with_means(
                packed[at * INTERVALS_A_DAY : (at + 1) * INTERVALS_A_DAY],
                scale,
                {number % INTERVALS_A_DAY: sums[1 + at] / sums[0] for number, sums in self._intervals.items()},
            )
            for at, scale in enumerate(scales)
        )
        day = UsageDay(
            self.job,
            self.day,
            min(self.measured_s + (before.measured_s if before else 0), DAY_S),
            max(self.memory_peak_bytes, before.memory_peak_bytes if before else 0),
            self._merged(before.cpu_histogram if before else b""),
            cpu + memory,
            (cpu_scale, memory_scale),
        )
        self.measured_s, self._intervals = 0.0, dict(list(self._intervals.items())[-1:])
        self._seconds.clear()
        return day

    def _merged(self, packed: bytes) -> bytes:
        """Return a packed histogram with this tally's seconds added. A tally has few levels, and a day has many."""
        merged = bytearray(packed)
        levels = np.frombuffer(packed, _BUCKET)["level"].tolist()
        for bucket, seconds in sorted(self._seconds.items(), reverse=True):
            at = bisect_left(levels, bucket)
            start, is_known = at * _PACKED.size, levels[at : at + 1] == [bucket]
            earlier = _PACKED.unpack_from(packed, start)[1] if is_known else 0.0
            merged[start : start + _PACKED.size * is_known] = _PACKED.pack(bucket, earlier + seconds)
        return bytes(merged)


def _with_means(packed: bytes, scale: int, means: dict[int, float]) -> tuple[bytes, int]:
    """Put the means of some intervals into one resource's series. Return the series, and its new scale.

    Every job does this every few minutes, so it touches the other intervals only if the scale changes.
    """
    parts = bytearray(packed)
    for at in means:
        parts[at] = _UNMEASURED
    highest = _FULL if _FULL in parts else max(parts.replace(bytes([_UNMEASURED]), b""), default=0)
    if (new_scale := max(round(max((highest * scale / _FULL, *means.values()))), 1)) != scale:
        rescaled = np.minimum(np.rint(_STEPS[:-1] * (scale / new_scale)), _FULL).astype(np.uint8)
        parts = parts.translate(rescaled.tobytes() + bytes([_UNMEASURED]))
    for at, mean in means.items():
        parts[at] = min(round(mean * _FULL / new_scale), _FULL)
    return bytes(parts), new_scale
