"""Namespaces: what the operator allows a team, and the cell's record of it."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field

from packhorse.model.constraint import Constraint
from packhorse.model.job import DEFAULT_NAMESPACE, BookedRoom, Preemption, Resources
from packhorse.model.priority import MAX_PRIORITY, Band

HIDDEN_MACHINE = "hidden"  # what every machine is called, in a namespace that hides them


class Grant(StrEnum):
    PROCESS = "process"
    CONTAINER = "container"
    HOST_PORTS = "host-ports"
    HOST_NETWORK = "host-network"
    HOST_MOUNTS = "host-mounts"
    PRIVILEGED = "privileged"
    SLOTS = "slots"


class Usage(NamedTuple):
    """What quota counts."""

    cpu_milli: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0
    gpu_milli: int = 0
    tasks: int = 0

    @classmethod
    def of_task(cls, resources: Resources, gpu_milli: int | None = None) -> "Usage":
        gpu_milli = resources.gpu_milli if gpu_milli is None else gpu_milli
        return cls(resources.cpu_milli, resources.memory_bytes, resources.disk_bytes, gpu_milli, 1)

    def plus(self, other: "Usage", times: int = 1) -> "Usage":
        return Usage._make([mine + times * theirs for mine, theirs in zip(self, other, strict=True)])

    def times(self, count: int) -> "Usage":
        return Usage._make([amount * count for amount in self])

    def at_least(self, other: "Usage") -> "Usage":
        return Usage(*map(max, self, other))


class Quota(Struct, frozen=True):
    """For one band. None is unlimited."""

    cpu_milli: int | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    gpu_milli: int | None = None
    tasks: int | None = None
    valid_from: float | None = None
    valid_until: float | None = None

    @property
    def limits(self) -> tuple[int | None, ...]:
        """In the order of Usage."""
        return self.cpu_milli, self.memory_bytes, self.disk_bytes, self.gpu_milli, self.tasks

    def valid_at(self, wall_s: float) -> bool:
        return (self.valid_from or 0) <= wall_s and (self.valid_until is None or wall_s < self.valid_until)


class Reservation(Struct, frozen=True):
    """Room for `count` tasks of one size, held while it is idle."""

    count: int
    resources: Resources
    constraints: tuple[Constraint, ...] = ()


class JobBounds(Struct, frozen=True):
    """How much more protection a job file may ask for. None allows no more than the namespace has."""

    min_budget_percent: float | None = None
    max_window_s: float | None = None
    min_error_rate_percent: float | None = None
    max_notice_s: float = 300.0


class Protection(NamedTuple):
    """The terms on which one job's tasks may be preempted."""

    budget_percent: float
    window_s: float
    error_rate_percent: float


class InstanceShape(Struct, frozen=True):
    cpu_milli: int
    memory_bytes: int
    gpu_milli: int = 0


class NamespaceSpec(Struct, frozen=True, kw_only=True):
    name: str
    max_priority: int = Band.PRODUCTION.highest
    grants: tuple[Grant, ...] = (Grant.CONTAINER,)
    default_memory_limit_bytes: int | None = None
    quota: dict[Band, Quota] = field(default_factory=dict)
    reserved: tuple[Reservation, ...] = ()
    budget_percent: float = 15.0
    strict_budget: bool = False
    window_s: float = 300.0
    stateful_window_s: float = 600.0
    error_rate_percent: float = 20.0  # 100 turns the guard off, since no rate is above that
    spot_notice_s: float = 120.0
    bounds: JobBounds = JobBounds()
    refuse_infeasible: bool = False
    hide_machines: bool = False
    own_machines: bool = False
    runtime: str | None = None  # the sandbox that all its tasks run in
    shapes: tuple[InstanceShape, ...] = ()  # the only sizes that it may ask for, if there are any

    def usual_protection(self, *, stateful: bool) -> Protection:
        return Protection(
            self.budget_percent, self.stateful_window_s if stateful else self.window_s, self.error_rate_percent
        )

    def most_protection(self, *, stateful: bool) -> Protection:
        usual, bounds = self.usual_protection(stateful=stateful), self.bounds
        return Protection(
            min(usual.budget_percent, _or(bounds.min_budget_percent, 100)),
            max(usual.window_s, _or(bounds.max_window_s, 0)),
            min(usual.error_rate_percent, _or(bounds.min_error_rate_percent, 100)),
        )

    def protection(self, asked: Preemption, *, stateful: bool) -> Protection:
        """The bounds may have narrowed since the job was admitted, so they are applied again."""
        usual, most = self.usual_protection(stateful=stateful), self.most_protection(stateful=stateful)
        return Protection(
            max(_or(asked.budget_percent, usual.budget_percent), most.budget_percent),
            min(_or(asked.window_s, usual.window_s), most.window_s),
            max(_or(asked.error_rate_percent, usual.error_rate_percent), most.error_rate_percent),
        )

    @property
    def reserved_total(self) -> Usage:
        total = Usage()
        for each in self.reserved:
            total = total.plus(Usage.of_task(each.resources), each.count)
        return total


def _or(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value


def unrestricted(name: str = DEFAULT_NAMESPACE) -> NamespaceSpec:
    """As `default` starts."""
    return NamespaceSpec(name=name, max_priority=MAX_PRIORITY, grants=tuple(Grant))


class PushedRate(Struct, frozen=True):
    percent: float
    at_s: float  # in cell time


class Namespace(Struct, frozen=True, kw_only=True):
    spec: NamespaceSpec
    created_revision: int = 0  # decisions from before it are about an earlier namespace of the same name
    reserved_room: tuple[tuple[BookedRoom, ...], ...] = field(default=(), name="slots")
    pushed_rate: PushedRate | None = None

    @property
    def name(self) -> str:
        return self.spec.name


class Eviction(Struct, frozen=True, gc=False):
    """A preemption, for as long as it counts against a namespace's budget. Times are in cell time."""

    assignment: int
    namespace: str
    at_s: float
    expires_s: float
