"""Decisions: the immutable record of why a task is where it is. Reasons are data; words come later."""

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from packhorse.model.attempt import Exit, StopCause
from packhorse.model.job import JobKey


class Outcome(StrEnum):
    PLACED = "placed"
    PENDING = "pending"
    MIGRATED = "migrated"
    RELEASED = "released"
    PREEMPTED = "preempted"
    REJECTED_QUOTA = "rejected_quota"
    REJECTED_INFEASIBLE = "rejected_infeasible"

    @property
    def is_refusal(self) -> bool:
        return self in (Outcome.REJECTED_QUOTA, Outcome.REJECTED_INFEASIBLE)


# Causes of a wait that no filter accounts for.
ERROR, DECLINED = "error", "declined"


class Obstacle(StrEnum):
    """Why a task that would fit in the room of lower priorities does not get it."""

    BUDGET = "preemption_budget"
    ERROR_RATE = "error_rate"
    DECLINES = "declines_to_preempt"


class Shortfall(Struct, frozen=True):
    """One amount of a quota that a request would exceed."""

    amount: str  # a field of Usage
    asked: int
    used: int  # by other jobs
    limit: int


class Refusal(Struct, frozen=True, gc=False, omit_defaults=True):
    """One filter's part in a funnel. A machine counts under the first filter that removed it."""

    filter: str
    removed: int
    detail: str = ""  # the rule, as the job file has it
    needs: int | None = None  # for an amount: what the task needs, the most on offer, and where that is
    most: int | None = None
    on: str | None = None

    @property
    def cause(self) -> str:
        return f"{self.filter} {self.detail}".strip()


class Funnel(Struct, frozen=True, gc=False, omit_defaults=True):
    """How the cell's machines were narrowed down to those that fit."""

    machines: int
    examined: int
    refusals: tuple[Refusal, ...] = ()
    hopeless: bool = False  # the cell would not hold the task, or the gang, even if it were empty
    error: str = ""  # the scheduler raised this instead of answering
    declined: str = ""  # an outside scheduler gave this reason instead
    obstacle: Obstacle | None = None
    gang: tuple[int, int] | None = None  # how many of its tasks have room, and how many there are

    @property
    def cause(self) -> str:
        """The filter that removed the last machines. Counts drift all the time; this seldom does."""
        if self.error or self.declined:
            return ERROR if self.error else DECLINED
        if self.obstacle:
            return self.obstacle
        if self.gang:
            return "gang"
        return self.refusals[-1].cause if self.refusals else "no_machines"


class Ranked(Struct, frozen=True, gc=False, array_like=True):
    """A machine's score, by part. Lower is better."""

    machine: str
    parts: list[float]


class Grounds(Struct, frozen=True, gc=False, omit_defaults=True):
    """The facts behind a decision. Which are set depends on its outcome."""

    funnel: Funnel | None = None
    part_names: tuple[str, ...] = ()
    ranking: tuple[Ranked, ...] = ()
    ranked_by: tuple[str, ...] = ()
    narrowed_to: tuple[int, ...] = ()
    left: str | None = None  # the machine that a released or migrated task left
    stop: StopCause | None = None
    exit: Exit | None = None
    victims: int = 0  # how many tasks a placement preempted
    by: JobKey | None = None  # for whom a task was preempted or moved
    notice_s: float | None = None  # the notice that an evicted task was promised
    pool: str = ""  # the band whose quota fell short, or `reserved`
    shortfalls: tuple[Shortfall, ...] = ()
    tasks: int = 1  # how many a refused job had
    note: str = ""  # what else the reason needs, in words


class Site(NamedTuple):
    """Where its machine is. For a task that has none, where its constraints ask to be."""

    region: str | None = None
    zone: str | None = None
    physical_host: str | None = None


class Demand(NamedTuple):
    """What the task requests, and what it is charged. All is None in a decision from before format 0008."""

    cpu_milli: int | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    gpu_milli: int | None = None
    charged_cpu_milli: int | None = None
    charged_memory_bytes: int | None = None
    charged_gpu_milli: int | None = None
    constraints: str | None = None


class UnmetKind(NamedTuple):
    """One kind of unmet demand."""

    region: str | None
    zone: str | None
    cpu_milli: int | None
    memory_bytes: int | None
    gpu_milli: int | None
    cause: str
    refused: bool


class Decision(Struct, frozen=True, gc=False):
    seq: int
    id: str
    at: float
    revision: int
    job: JobKey
    version: int
    task: int
    outcome: Outcome
    cause: str
    grounds: Grounds
    assignment: int | None = None
    machine: str | None = None  # for PLACED and MIGRATED only
    scheduler: str | None = None
    policy: str | None = None
    feasible_count: int | None = None
    score: float | None = None
    priority: int | None = None
    purchase: str | None = None
    preempted_by: str | None = None  # the id of the placement
    site: Site = Site()
    demand: Demand = Demand()


def decision_id(at: float, salt: int, seq: int) -> str:
    """A UUIDv7: the millisecond, then 26 bits of the cell's random salt, then the sequence number."""
    return _id_head(int(at * 1000), salt) + seq.to_bytes(6).hex()


@lru_cache(1)
def _id_head(ms: int, salt: int) -> str:
    return f"{ms >> 16:08x}-{ms & 0xFFFF:04x}-7{salt & 0xFFF:03x}-{0x8000 | salt >> 12 & 0x3FFF:04x}-"
