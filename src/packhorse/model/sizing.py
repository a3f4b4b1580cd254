"""How a job is sized: its own terms, and what the cell has learned of its use."""

import math
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field

DAY_S = 86_400
HISTORY_DAYS = 30
HOURS, SWING_TERMS = 24, 32


class Sizing(StrEnum):
    OBSERVED = "observed"
    DECLARED = "declared"


class Observe(Struct, frozen=True):
    """The knobs of observed sizing."""

    percentile: float = 95.0  # of CPU
    window_s: float = HISTORY_DAYS * DAY_S
    margin_percent: float = 10.0  # over the peak of memory
    history_s: float = DAY_S  # until it has been measured for this long, it is charged its request


class CpuMemory(NamedTuple):
    """The two resources that are sized by use."""

    cpu_milli: int
    memory_bytes: int


class Profile(Struct, frozen=True, cache_hash=True, array_like=True):
    """How one task's use of a resource moves. The profile of several tasks is the sum of theirs.

    `swing` stands for what the hour does not explain. Its length is how far above the hour's mean the use goes, bar
    the share of intervals that the compliance goal forgives. Its direction is a random projection of when that
    happened, so the swings of tasks that peak together line up, and those of unrelated tasks are at right angles.
    """

    hourly: tuple[int, ...]  # the mean in each hour of the day
    swing: tuple[int, ...]

    @property
    def peak(self) -> int:
        return max(self.hourly) + round(math.hypot(*self.swing))


class Probation(Struct, frozen=True):
    """Versions from this one on have yet to show that they use what the earlier did."""

    version: int
    asks_more: bool
    memory_peak_bytes: int = 0  # it joins the job's history only if the version stays


class Estimate(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one task of a job is expected to use. It steers placement, so it is on record with the job."""

    cpu_milli: int  # at the job's percentile
    cpu_top_milli: int  # use above this is growth, not one of its usual peaks
    memory_peak_bytes: int
    profiles: tuple[Profile, Profile]  # of CPU and memory
    grown_milli: int = 0  # what it has been using lately, if that is well above `cpu_milli`
    largest: CpuMemory | None = None  # what the roomiest of its machines could give it
    probation: Probation | None = field(default=None, name="trial")
    made_s: float = 0.0  # in cell time
