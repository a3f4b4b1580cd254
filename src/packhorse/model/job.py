"""Jobs: what a user asks for, and the cell's record of it."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field, structs

from packhorse.model.constraint import Constraint
from packhorse.model.quantities import MIB, WHOLE_GPU_MILLI
from packhorse.model.rules import Affinity, Preference, Spread, Strategy, Together

DEFAULT_NAMESPACE = "default"
MAX_REPLICAS = 100_000
BANDS = {"best-effort": 0, "batch": 100, "production": 200, "monitoring": 300}  # each band's lowest priority
MAX_PRIORITY = 399


class JobKey(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return self.name if self.namespace == DEFAULT_NAMESPACE else f"{self.name} in {self.namespace}"


class Kind(StrEnum):
    SERVICE = "service"
    BATCH = "batch"
    SYSTEM = "system"


class Resources(Struct, frozen=True, cache_hash=True):
    """One task's request. `gpu_milli` is part of one device, or a whole number of devices."""

    cpu_milli: int = 100
    memory_bytes: int = 128 * MIB
    disk_bytes: int = 0
    network_bps: int = 0
    gpu_milli: int = 0
    gpu_memory_bytes: int = 0
    gpu_models: tuple[str, ...] = ()
    custom: tuple[tuple[str, int], ...] = ()  # counted resources that machines declare, by name

    @property
    def gpu_devices(self) -> int:
        """How many devices the task touches."""
        if self.gpu_milli or self.gpu_memory_bytes:
            return max(1, self.gpu_milli // WHOLE_GPU_MILLI)
        return 0


class Limits(Struct, frozen=True):
    """Ceilings that the kernel enforces. None is no ceiling."""

    cpu_milli: int | None = None
    memory_bytes: int | None = None
    processes: int = 4096


class Port(Struct, frozen=True):
    host: int | None = None  # None takes any free port
    to: int | None = None  # the port inside a container


def port_variable(name: str) -> str:
    return "PORT_" + name.upper().replace("-", "_")


class Update(Struct, frozen=True):
    """How fast a new version replaces the old."""

    max_surge: int = 1
    max_unavailable: int | None = None  # None: no task, or one when the surge cannot be placed


class JobSpec(Struct, frozen=True, kw_only=True):
    """A job as admitted, with every default filled in."""

    name: str
    namespace: str = DEFAULT_NAMESPACE
    kind: Kind = Kind.SERVICE
    replicas: int = 1
    priority: int = BANDS["batch"]
    labels: dict[str, str] = field(default_factory=dict)
    image: str | None = None
    command: tuple[str, ...] | str = ()  # a string is for the shell
    env: dict[str, str] = field(default_factory=dict)
    resources: Resources = Resources()
    limits: Limits = Limits()
    ports: dict[str, Port] = field(default_factory=dict)
    constraints: tuple[Constraint, ...] = ()
    preferences: tuple[Preference, ...] = ()
    tolerations: tuple[str, ...] = ()
    affinity: tuple[Affinity, ...] = ()
    anti_affinity: tuple[Affinity, ...] = ()
    max_per_machine: int | None = None
    spread: Spread = Spread()
    together: Together = Together()
    policy: str | tuple[Strategy, ...] | None = None  # None follows the cell's
    retries: int | None = None  # for each task; None restarts it for ever
    max_runtime_s: float | None = None
    update: Update = Update()
    stop_grace_s: float = 30.0

    @property
    def key(self) -> JobKey:
        return JobKey(self.namespace, self.name)

    def runs_like(self, other: "JobSpec") -> bool:
        """Whether a task started from one spec serves for the other, with no restart."""
        return structs.replace(self, **{name: getattr(other, name) for name in _CHANGED_IN_PLACE}) == other


_CHANGED_IN_PLACE = ("replicas", "priority", "preferences", "tolerations", "spread", "together", "policy", "update")


class Job(Struct, frozen=True, kw_only=True):
    """The cell's record of a job. Every change to `spec` makes a new version."""

    spec: JobSpec
    version: int
    created_revision: int  # decisions from before it are about an earlier job of the same name
    submitted_at: float
    arrival: int  # its place in the order of submissions
    run_since: int = 1  # the first version of this run; tasks of earlier runs count for nothing
    stopped: bool = False
    skipped: tuple[int, ...] = ()  # task indexes that scaling down left out
    troubled: tuple[str, ...] = ()  # machines on which its tasks keep failing

    @property
    def key(self) -> JobKey:
        return self.spec.key
