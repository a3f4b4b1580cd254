"""Defines decisions, the immutable records of why a task is where it is.

A decision holds its reasons as data. They are put into words only when somebody reads it.
"""

from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from packhorse.model.attempt import Exit, StopCause
from packhorse.model.job import JobKey


class Outcome(StrEnum):
    """What a decision did with a task or a job."""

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


# Two causes of a wait that come from no filter: the scheduler raised an error, or declined to place the task.
ERROR, DECLINED = "error", "declined"


class Obstacle(StrEnum):
    """Why a task does not preempt, though it would fit in the room of lower priorities."""

    BUDGET = "preemption_budget"  # the victims' namespace has used up its preemption budget
    ERROR_RATE = "error_rate"  # too many service tasks in the victims' namespace are failing
    DECLINES = "declines_to_preempt"  # the job has `evict_others: false`
    MOVES = "awaits_moves"  # the tasks in its way are being moved instead


class Shortfall(Struct, frozen=True):
    """One limit of a quota that a request would exceed."""

    amount: str  # the name of a field of `Usage`
    asked: int
    used: int  # by other jobs
    limit: int


class Refusal(Struct, frozen=True, gc=False, omit_defaults=True):
    """The machines that one filter removed. A machine counts only under the first filter that removed it."""

    filter: str
    removed: int  # how many machines
    detail: str = ""  # the rule, as the job file writes it
    needs: int | None = None  # for a resource, how much the task needs
    most: int | None = None  # the most of that resource that one of these machines offers
    on: str | None = None  # the name of that machine

    @property
    def cause(self) -> str:
        return f"{self.filter} {self.detail}".strip()


class Funnel(Struct, frozen=True, gc=False, omit_defaults=True):
    """How the filters narrowed the cell's machines down to those that fit."""

    machines: int  # how many the cell has
    examined: int  # how many were filtered, which is fewer if they were sampled
    refusals: tuple[Refusal, ...] = ()  # in the order in which the filters ran
    hopeless: bool = False  # the cell would not hold the task, or the gang, even if it were empty
    error: str = ""  # the error that the scheduler raised instead of answering
    declined: str = ""  # the reason that an outside scheduler gave instead of a placement
    obstacle: Obstacle | None = None
    gang: tuple[int, int] | None = None  # how many of a gang's tasks have room, and how many tasks it has

    @property
    def cause(self) -> str:
        """A short name for why the task waits, which is usually the filter that removed the last machines.

        The counts change all the time, but the cause seldom does.
        """
        if self.error or self.declined:
            return ERROR if self.error else DECLINED
        if self.obstacle:
            return self.obstacle
        if self.gang:
            return "gang"
        return self.refusals[-1].cause if self.refusals else "no_machines"


class Ranked(Struct, frozen=True, gc=False, array_like=True):
    """One machine's cost for a task, split into the policy's parts. The lowest sum wins."""

    machine: str
    parts: list[float]


class Grounds(Struct, frozen=True, gc=False, omit_defaults=True):
    """The facts behind a decision. Its outcome determines which of them are set."""

    funnel: Funnel | None = None
    part_names: tuple[str, ...] = ()  # the names of the parts of each cost in `ranking`
    ranking: tuple[Ranked, ...] = ()  # the chosen machine, then the runners-up
    ranked_by: tuple[str, ...] = ()  # the soft rules that narrowed the machines down before they were scored
    narrowed_to: tuple[int, ...] = ()  # how many machines were left after each of those rules
    left: str | None = None  # the machine that a released, preempted or migrated task left
    stop: StopCause | None = None
    exit: Exit | None = None
    victims: int = 0  # how many tasks a placement preempted
    by: JobKey | None = None  # the job for which a task was preempted or moved
    notice_s: float | None = None  # the notice that an evicted task was promised
    pool: str = ""  # the band whose quota fell short, or `reserved`
    shortfalls: tuple[Shortfall, ...] = ()
    tasks: int = 1  # how many tasks a refused job had
    note: str = ""  # anything else that the reason needs, in words


class Site(NamedTuple):
    """Where a decision's machine is. For a task without a machine, it is where the task's constraints ask to be."""

    region: str | None = None
    zone: str | None = None
    physical_host: str | None = None


class Demand(NamedTuple):
    """What a task requests, and what it is charged. Every field is None in a decision that predates them."""

    cpu_milli: int | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    gpu_milli: int | None = None
    charged_cpu_milli: int | None = None
    charged_memory_bytes: int | None = None
    charged_gpu_milli: int | None = None
    constraints: str | None = None


class UnmetKind(NamedTuple):
    """The key by which unmet demand is grouped: where it was wanted, the task's size, and why it was not met."""

    region: str | None
    zone: str | None
    cpu_milli: int | None
    memory_bytes: int | None
    gpu_milli: int | None
    cause: str
    refused: bool  # the job was refused at admission; otherwise its tasks had to wait


class Decision(Struct, frozen=True, gc=False):
    """The record of one placement, move, release, preemption, refusal or reason for waiting.

    A decision never changes, and it outlives its job. It copies all that it needs from the job and the machine, so that
    it can be read without them. A waiting task gets a new decision only when the cause of its wait changes.
    """

    seq: int  # its position among all the cell's decisions
    id: str  # a UUID; see `decision_id`
    at: float  # in wall time
    revision: int  # the revision of the commit that holds it
    job: JobKey
    version: int
    task: int
    outcome: Outcome
    cause: str  # a short name for the reason, by which decisions can be grouped
    grounds: Grounds
    assignment: int | None = None  # the id of the assignment that it made or ended
    machine: str | None = None  # for PLACED and MIGRATED only
    scheduler: str | None = None
    policy: str | None = None
    feasible_count: int | None = None  # how many machines passed the filters
    score: float | None = None  # the chosen machine's cost
    priority: int | None = None
    purchase: str | None = None
    preempted_by: str | None = None  # the id of the decision that placed the preempting task
    site: Site = Site()
    demand: Demand = Demand()


def decision_id(at: float, salt: int, seq: int) -> str:
    """Return a UUIDv7 made of the millisecond, 26 bits of the cell's random salt, and the sequence number."""
    return decision_ids(at, salt, [seq])[0]


def decision_ids(at: float, salt: int, seqs: Iterable[int]) -> list[str]:
    head = _id_head(int(at * 1000), salt)
    return [head + seq.to_bytes(6).hex() for seq in seqs]


@lru_cache(1)
def _id_head(ms: int, salt: int) -> str:
    return f"{ms >> 16:08x}-{ms & 0xFFFF:04x}-7{salt & 0xFFF:03x}-{0x8000 | salt >> 12 & 0x3FFF:04x}-"
