"""Defines the types that report resource use, and that seed a job's usage history."""

from datetime import date, datetime
from typing import Literal

from msgspec import Struct

from packhorse.model.usage import Sample

Basis = Literal["declared", "learning", "observed", "grown", "trial", "not_run"]


class Size(Struct, frozen=True):
    """An amount of CPU and memory, the two resources that are sized by measured use."""

    cpu_milli: int
    memory_bytes: int


class CurrentUse(Struct, frozen=True, kw_only=True):
    """The means of the tasks' last reports. Throttling and pressure are shares of the time, from 0 to 1."""

    tasks: int  # tasks that have reported
    cpu_milli: int
    wanted_milli: int  # CPU use plus the time that the tasks waited for CPU
    memory_bytes: int
    disk_bytes: int
    throttled: float
    memory_pressure: float
    io_pressure: float


class JobUsage(Struct, frozen=True, kw_only=True):
    """A job's request, charge and use.

    Every amount is for one task. A job that has been seeded but never submitted has no request or charge.
    """

    name: str
    namespace: str
    tasks: int  # tasks that hold room
    request: Size | None
    charge: Size | None
    basis: Basis
    reason: str  # the reason for the charge
    now: CurrentUse | None
    kept: Size | None  # the average part of the charge that is not lent
    lent: Size | None
    percentile: float
    window_s: float
    observed: Size | None  # that percentile of CPU, and the peak of memory, over the window
    history_s: float  # how long the job has been measured
    history_needed_s: float
    suggested: Size | None  # the suggested request
    caveat: str  # a warning about the suggestion


class DayUsage(Struct, frozen=True, kw_only=True):
    """A job's use on one day."""

    day: date  # in UTC
    measured_s: float
    cpu_median_milli: int
    cpu_percentile_milli: int  # at the job's own percentile
    cpu_peak_milli: int
    memory_peak_bytes: int


class JobUsageDetail(JobUsage, frozen=True, kw_only=True):
    """A job's use, with each day of its history."""

    days: list[DayUsage]  # oldest first


class UsageTotals(Struct, frozen=True, kw_only=True):
    """Totals of CPU and memory over the ready machines."""

    capacity: Size
    requested: Size
    allocated: Size  # what tasks are charged
    used: Size
    reclaimed: Size  # the part of their charges that tasks lend to the lower bands
    headroom: Size  # room that is kept for production's peaks beyond its charges
    stranded: Size


class MissedInterval(Struct, frozen=True, kw_only=True):
    """A 5-minute interval in which one machine could not give production all that it wanted."""

    at: datetime
    machine: str
    namespace: str  # of the job that had the largest part in it
    job: str
    cause: str  # `too_large`, `over_request`, `growth` or `coincidence`
    reason: str


class ComplianceStatus(Struct, frozen=True, kw_only=True):
    """How often production got all that it asked for.

    It counts the 5-minute intervals in which a machine ran production.
    """

    goal_percent: float
    achieved_percent: float | None  # null until an interval has been counted
    intervals: int
    intervals_short: int
    met: bool = True  # false only once the goal has been missed
    reason: str = ""  # if the goal is missed, the main cause and what to do
    headroom_percent: int = 100  # the room that is kept for peaks, relative to what the forecasts alone ask for
    misses: list[MissedInterval] = []  # the latest 20, newest first


class CellCompliance(Struct, frozen=True, kw_only=True):
    """How well the cell meets its two compliance goals."""

    cpu: ComplianceStatus
    memory: ComplianceStatus


class Savings(Struct, frozen=True, kw_only=True):
    """The machines that the cell could do without."""

    idle: list[str]  # machines that run no tasks except system tasks
    could_be_emptied: list[str]  # machines that rebalancing could empty
    # These two numbers of machines are estimated from total CPU and memory and the size of an average machine.
    needed_as_charged: int
    needed_as_suggested: int
    complete: bool  # If this is false, the cell was too large to examine fully, and more may be saved.


class CellUsage(Struct, frozen=True, kw_only=True):
    """The use of the whole cell."""

    machines: int  # ready machines
    totals: UsageTotals
    cpu_compliance: ComplianceStatus
    memory_compliance: ComplianceStatus
    savings: Savings


class SeedRequest(Struct, frozen=True, forbid_unknown_fields=True):
    samples: list[Sample]


class Seeded(Struct, frozen=True, kw_only=True):
    """How many samples were added to a job's history, and how many were skipped."""

    name: str
    namespace: str
    added: int
    known: int  # samples for intervals that had already been measured or seeded
    out_of_range: int  # samples that are older than the history that is kept, or in the future
    history_s: float  # how much history the job now has
