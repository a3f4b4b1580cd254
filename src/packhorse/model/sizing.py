"""Defines how a job is sized: its own settings, and what the cell has learned of its use.

`control/usage/estimator.py` computes an `Estimate` from the job's history, and `cell/charge.py` turns that into a
charge.
"""

import math
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field

DAY_S = 86_400
HISTORY_DAYS = 30
HOURS, SWING_TERMS = 24, 32  # the lengths of a profile's vectors


def hour_of_day(time_s: float) -> int:
    """Return the index of a moment in a profile's hours."""
    return int(time_s % DAY_S // 3600)


class Sizing(StrEnum):
    """Whether a job's tasks are charged their measured use or their request."""

    OBSERVED = "observed"
    DECLARED = "declared"


class Observe(Struct, frozen=True):
    """A job's settings for observed sizing."""

    percentile: float = 95.0  # a task is charged this percentile of its CPU use
    window_s: float = HISTORY_DAYS * DAY_S  # how much history counts
    margin_percent: float = 10.0  # added to the peak of memory
    history_s: float = DAY_S  # a job is charged its request until it has been measured for this long


class CpuMemory(NamedTuple):
    """Amounts of the two resources that are sized by use."""

    cpu_milli: int
    memory_bytes: int


class Profile(Struct, frozen=True, cache_hash=True, array_like=True):
    """How one task's use of one resource varies over time. The profile of several tasks is the sum of their profiles.

    `hourly` holds the daily pattern. `swing` is a vector that stands for the *deviations*, which are the use in each
    five-minute interval minus the mean for that hour of the day.

    The length of the swing says how high the deviations go. With a compliance goal of 99.9%, it is the deviation that
    only 0.1% of the intervals exceed.

    The direction of the swing says when the deviations happened. It is a random projection of the last 8 days'
    deviations onto 32 terms: a hash of each interval's number picks one term and a sign, and the interval's deviation
    is added to that term. Every job uses the same hash. So jobs that peak in the same intervals get swings that point
    the same way, and unrelated jobs get swings that are nearly at right angles.

    For example, take two tasks that each use 1 core on average and have a swing of length 0.5. Each alone has a `peak`
    of 1.5 cores. If they peak together, their swings add up in full, and their sum peaks at 2 + 1 = 3 cores. If they
    are unrelated, it peaks at about 2 + sqrt(0.5² + 0.5²) = 2.7 cores.

    `hourly_peaks` is more cautious. Its sum over several tasks supposes that each has its worst day at the same time.
    """

    hourly: tuple[int, ...]  # the mean use in each hour of the day, by UTC
    swing: tuple[int, ...]
    hourly_peaks: tuple[int, ...] = ()  # the last week's highest use in each hour of the day; empty if it is not known

    @classmethod
    def flat(cls, amount: int) -> "Profile":
        return cls((amount,) * HOURS, (0,) * SWING_TERMS, (amount,) * HOURS)

    @property
    def peak(self) -> int:
        """The expected peak, which is the mean of the busiest hour plus the length of the swing."""
        return max(self.hourly) + round(math.hypot(*self.swing))


class Probation(Struct, frozen=True):
    """Marks new versions that have not yet shown that they use what the earlier versions did.

    Their tasks are charged more than the estimate until they have been measured for a while.
    """

    version: int  # the first such version
    asks_more: bool  # one of them requests more CPU or memory than the version before it
    memory_peak_bytes: int = 0  # their peak so far, which joins the job's history only if they pass


class Estimate(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one task of a job is expected to use. It steers placement, so it is part of the job's record."""

    cpu_milli: int  # at the job's percentile
    cpu_top_milli: int  # the p99.9; use above this is growth, and not one of the usual peaks
    memory_peak_bytes: int
    profiles: tuple[Profile, Profile]  # of CPU and memory
    grown_milli: int = 0  # the recent use of CPU, if that is well above `cpu_milli`
    largest: CpuMemory | None = None  # the highest charge with which the job could still start in an empty cell
    probation: Probation | None = field(default=None, name="trial")
    made_s: float = 0.0  # in cell time
