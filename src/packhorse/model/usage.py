"""Defines measured use, both as machines report it and as the cell stores it."""

from enum import StrEnum
from functools import reduce
from typing import Annotated, Literal

from msgspec import Meta, Struct

from packhorse.model.job import JobKey
from packhorse.model.sizing import DAY_S, HISTORY_DAYS

INTERVAL_S = 300  # history is kept by intervals of this length, and compliance goals count them
INTERVALS_A_DAY = DAY_S // INTERVAL_S
MAX_SAMPLES = 20_000  # in one request

# These bounds are checked when a report is decoded, so no agent can send a number that overflows the sums.
_Milli = Annotated[int, Meta(ge=0, le=10**9)]
_Bytes = Annotated[int, Meta(ge=0, le=2**50)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class Metering(Struct, frozen=True):
    """The settings by which agents measure and lend. The master sends them when an agent connects."""

    report_every_s: float = 60.0
    lend_after_s: float | None = 300.0  # None lends nothing


class Use(Struct, frozen=True, gc=False, array_like=True):
    """What one attempt has used since the last report. CPU is a mean, and memory is the highest working set."""

    assignment: int
    seconds: Annotated[float, Meta(gt=0, le=DAY_S)]  # the time that the report covers
    cpu_milli: _Milli
    wanted_milli: _Milli  # `cpu_milli` plus the time that it was ready to run and had to wait, up to its limit
    memory_bytes: _Bytes
    disk_bytes: _Bytes = 0
    throttled: _Share = 0.0  # the share of the time that its limit or its band's ceiling held it back
    memory_pressure: _Share = 0.0  # the share of the time that it was stalled for memory
    io_pressure: _Share = 0.0
    final: bool = False  # the attempt has ended, and this is sent apart from its machine's regular report


class Loans(Struct, frozen=True, omit_defaults=True):
    """The attempts on one machine that keep less than their charge. The difference is lent to the lower bands."""

    machine: str
    reservations: dict[int, tuple[_Milli, _Bytes]] = {}  # by assignment: the CPU and memory that it keeps
    # After an eviction, the memory that tasks use beyond their charges. It must not count as free, or the evicted task
    # would be placed there again.
    excess_bytes: _Bytes = 0


class UsageDay(Struct, frozen=True, gc=False, array_like=True):
    """One job's use in one UTC day. `control/usage/usage_days.py` packs and unpacks the bytes."""

    job: JobKey
    day: int  # counted from 1970
    measured_s: float  # for how much of the day any of its tasks was measured
    memory_peak_bytes: int
    cpu_histogram: bytes  # the task-seconds spent at each level of CPU use
    series: bytes  # a task's mean CPU in each interval, then its mean memory, as fractions of `scales`
    scales: tuple[int, int]


class UsageExpired(Struct, frozen=True):
    """A change that deletes the usage history from before this day."""

    before_day: int


class Sample(Struct, frozen=True, gc=False, array_like=True):
    """What one task used over a short period, from another system's records."""

    at: Annotated[float, Meta(ge=0, le=2**35)]  # when the period ended, in seconds since 1970
    seconds: Annotated[float, Meta(gt=0, le=3600)]
    cpu_milli: _Milli
    memory_bytes: _Bytes

    @property
    def intervals(self) -> range:
        """The intervals that the sample counts for, numbered from 1970."""
        last = int((self.at - min(self.seconds, INTERVAL_S) / 2) // INTERVAL_S)
        return range(last + 1 - max(round(self.seconds / INTERVAL_S), 1), last + 1)


class Intervals(Struct, frozen=True, array_like=True):
    """Counts of five-minute intervals, summed over the machines that ran production tasks."""

    measured: int = 0
    cpu_short: int = 0  # those in which production wanted more CPU than the machine has
    memory_short: int = 0

    def plus(self, other: "Intervals") -> "Intervals":
        return Intervals(
            self.measured + other.measured, self.cpu_short + other.cpu_short, self.memory_short + other.memory_short
        )


def meets_goal(goal_percent: float, intervals: int, short: int) -> bool:
    return 100 * short <= round((100 - goal_percent) * intervals, 6)


class MissCause(StrEnum):
    """Why a machine could not give production what it wanted."""

    TOO_LARGE = "too_large"  # one task alone wanted more than the machine has
    OVER_REQUEST = "over_request"  # tasks that are charged their requests wanted more
    GROWTH = "growth"  # measured tasks wanted more than at that hour in the last week
    COINCIDENCE = "coincidence"  # known peaks came at the same time


class Miss(Struct, frozen=True):
    """One interval in which a machine was short of one resource."""

    at: float  # in wall time
    machine: str
    resource: Literal["cpu", "memory"]
    cause: MissCause
    job: JobKey  # the job that had the largest part in it
    could_move: bool  # whether rebalancing may move any of the machine's production tasks


class Compliance(Struct, frozen=True):
    """How well the cell has met its compliance goals, and the headroom that it keeps as a result."""

    days: dict[int, Intervals] = {}
    misses: tuple[Miss, ...] = ()  # the latest few of each resource, oldest first
    headroom: tuple[float, float] = (1.0, 1.0)  # for CPU and memory, the factor on the room kept above hourly means

    def counted(self, now_s: float) -> Intervals:
        """Return the counts over the days of history that are kept."""
        first_day = now_s // DAY_S - HISTORY_DAYS
        return reduce(Intervals.plus, (each for day, each in self.days.items() if day >= first_day), Intervals())
