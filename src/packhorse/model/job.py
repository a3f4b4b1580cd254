"""Jobs: what a user asks for, and the cell's record of it."""

from enum import StrEnum
from typing import Annotated, NamedTuple, Self

from msgspec import Struct, field, structs

from packhorse.model.assets import Assets
from packhorse.model.constraint import Constraint
from packhorse.model.health import Check
from packhorse.model.hosting import SlotTerms
from packhorse.model.marks import Mark, marked
from packhorse.model.parts import Artifact, Command, Container, Part
from packhorse.model.priority import Band
from packhorse.model.quantities import MIB, WHOLE_GPU_MILLI
from packhorse.model.rollout import Floor, Reversion, Rollout, Update
from packhorse.model.rules import Affinity, Preference, Spread, Strategy, Together
from packhorse.model.schedule import Schedule
from packhorse.model.secret import SecretUse
from packhorse.model.sizing import CpuMemory, Estimate, Observe, Sizing

DEFAULT_NAMESPACE = "default"
BUILT_IN_SCHEDULER = "default"
MAX_REPLICAS = 100_000
MAX_GANG = 2048


class JobKey(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return self.name if self.namespace == DEFAULT_NAMESPACE else f"{self.name} in {self.namespace}"


class Kind(StrEnum):
    """A kind of job, with the traits in which the kinds differ. A rule asks for the trait that it depends on."""

    runs_to_completion: bool  # each task ends with a result; otherwise it serves, and is restarted if it ends
    one_per_machine: bool  # it has a task on each machine that suits it, and task N belongs on the machine in row N

    SERVICE = "service", False, False
    BATCH = "batch", True, False
    SYSTEM = "system", False, True

    def __new__(cls, name: str, runs_to_completion: bool = False, one_per_machine: bool = False) -> Self:
        kind = str.__new__(cls, name)
        kind._value_ = name
        kind.runs_to_completion = runs_to_completion
        kind.one_per_machine = one_per_machine
        return kind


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
    def sized(self) -> CpuMemory:
        return CpuMemory(self.cpu_milli, self.memory_bytes)

    def resized(self, amounts: CpuMemory) -> "Resources":
        return structs.replace(self, cpu_milli=amounts.cpu_milli, memory_bytes=amounts.memory_bytes)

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
    service: int | None = None  # the port on the job's service address

    @property
    def on_service_address(self) -> int | None:
        return self.service or self.to or self.host


def port_variable(name: str) -> str:
    return "PORT_" + name.upper().replace("-", "_")


class Purchase(StrEnum):
    ON_DEMAND = "on_demand"
    SPOT = "spot"
    RESERVED = "reserved"
    INTERNAL = "internal"


class Preemption(Struct, frozen=True, cache_hash=True):
    """None follows the namespace, apart from the notice, which admission fills in."""

    budget_percent: float | None = None
    window_s: float | None = None
    error_rate_percent: float | None = None
    notice_s: float | None = None
    evict_others: bool = True


class OverQuota(StrEnum):
    REFUSE = "refuse"
    QUEUE = "queue"


class Until(StrEnum):
    SUCCEEDED = "succeeded"
    HEALTHY = "healthy"


class Dependency(Struct, frozen=True):
    job: str  # in the same namespace
    until: Until | None = None  # None: a batch job must have succeeded, and any other be healthy


class JobSpec(Struct, frozen=True, kw_only=True):
    """A job as admitted, with every default filled in.

    A change to a field restarts the job's tasks, unless the field's `Mark` says otherwise.
    """

    name: str
    namespace: str = DEFAULT_NAMESPACE
    kind: Kind = Kind.SERVICE
    replicas: Annotated[int, Mark.WHOLE_JOB] = 1
    priority: Annotated[int, Mark.WHOLE_JOB] = Band.BATCH.lowest
    labels: dict[str, str] = field(default_factory=dict)
    image: str | None = None
    pins: dict[str, str] = field(default_factory=dict)  # image: what its tag means in this version, once known
    command: Annotated[Command, Mark.SECRET] = ()
    args: Annotated[tuple[str, ...], Mark.SECRET] = ()
    container: Container | None = None
    init: tuple[Part, ...] = ()
    sidecars: tuple[Part, ...] = ()
    artifacts: dict[str, Artifact] = field(default_factory=dict)  # by path
    volumes: dict[str, str] = field(default_factory=dict)  # name: path
    env: Annotated[dict[str, str], Mark.SECRET] = field(default_factory=dict)
    files: Annotated[dict[str, str], Mark.SECRET] = field(default_factory=dict)
    secrets: dict[str, SecretUse] = field(default_factory=dict)
    resources: Resources = Resources()
    limits: Limits = Limits()
    sizing: Annotated[Sizing, Mark.WHOLE_JOB] = Sizing.OBSERVED
    observe: Annotated[Observe, Mark.WHOLE_JOB] = Observe()
    movable: Annotated[bool | None, Mark.IN_PLACE] = None  # by rebalancing; None is true for a service
    ports: dict[str, Port] = field(default_factory=dict)
    aliases: Annotated[tuple[str, ...], Mark.IN_PLACE] = ()  # further names by which it is found in its namespace
    constraints: tuple[Constraint, ...] = ()
    preferences: Annotated[tuple[Preference, ...], Mark.IN_PLACE] = ()
    tolerations: Annotated[tuple[str, ...], Mark.IN_PLACE] = ()
    affinity: tuple[Affinity, ...] = ()
    anti_affinity: tuple[Affinity, ...] = ()
    max_per_machine: int | None = None
    spread: Annotated[Spread, Mark.IN_PLACE] = Spread()
    together: Annotated[Together, Mark.IN_PLACE] = Together()
    policy: Annotated[str | tuple[Strategy, ...] | None, Mark.IN_PLACE] = None  # None follows the cell's
    scheduler: Annotated[str, Mark.WHOLE_JOB] = BUILT_IN_SCHEDULER
    retries: Annotated[int | None, Mark.TASK_SETTING] = None  # for each task; None restarts it for ever
    max_runtime_s: Annotated[float | None, Mark.TASK_SETTING] = None
    update: Annotated[Update, Mark.WHOLE_JOB] = Update()
    health: Annotated[Check | None, Mark.TASK_SETTING] = None
    liveness: Annotated[Check | None, Mark.TASK_SETTING] = None
    stop_delay_s: Annotated[float, Mark.TASK_SETTING] = 2.0
    stop_grace_s: Annotated[float, Mark.TASK_SETTING] = 30.0
    purchase: Purchase = Purchase.ON_DEMAND
    stateful: Annotated[bool, Mark.WHOLE_JOB] = False
    lost_after_s: Annotated[float | None, Mark.WHOLE_JOB] = (
        None  # how long its machine may be silent; None follows the cell
    )
    at_most_once: Annotated[bool, Mark.WHOLE_JOB] = False
    preemption: Annotated[Preemption, Mark.WHOLE_JOB] = Preemption()
    over_quota: Annotated[OverQuota, Mark.IN_PLACE] = OverQuota.REFUSE
    gang: bool = False
    parallelism: Annotated[int | None, Mark.IN_PLACE] = None
    after: Annotated[tuple[Dependency, ...], Mark.IN_PLACE] = ()
    schedule: Annotated[Schedule | None, Mark.IN_PLACE] = None
    vm: bool = False  # its tasks go on hosts that have no agent
    slots: SlotTerms | None = None

    @property
    def placed_only(self) -> bool:
        """Whether somebody other than our agents runs its tasks."""
        return self.vm or self.slots is not None

    @property
    def key(self) -> JobKey:
        return JobKey(self.namespace, self.name)

    @property
    def assets(self) -> Assets:
        images = dict.fromkeys(filter(None, (self.image, *(each.image for each in self.init + self.sidecars))))
        login = self.container.login if self.container else None
        return Assets(self.namespace, tuple(images), self.pins, tuple(self.artifacts.values()), login)

    @property
    def secret_names(self) -> list[str]:
        return [*self.secrets, *([self.container.login] if self.container and self.container.login else [])]

    @property
    def notice_s(self) -> float:
        """The time between SIGTERM and SIGKILL when a task is evicted."""
        return self.stop_grace_s if self.preemption.notice_s is None else self.preemption.notice_s

    @property
    def is_observed(self) -> bool:
        return self.sizing is Sizing.OBSERVED and self.purchase is not Purchase.RESERVED

    @property
    def can_move(self) -> bool:
        """Whether a task that is evicted can start again on another machine, with nothing lost but its progress."""
        return not (self.stateful or self.volumes or self.at_most_once or self.kind.one_per_machine)

    @property
    def may_move(self) -> bool:
        """Whether rebalancing may take a task of it to another machine."""
        tied = self.kind.one_per_machine or self.volumes or self.gang or self.at_most_once
        tied = tied or (self.stateful and not self.vm)  # a virtual machine takes its state along
        ours = self.scheduler == BUILT_IN_SCHEDULER
        return ours and not tied and (self.kind is Kind.SERVICE if self.movable is None else self.movable)

    @property
    def queues_for_quota(self) -> bool:
        """Nobody would be there to see a scheduled run refused."""
        return self.over_quota is OverQuota.QUEUE or self.schedule is not None

    def longest_stay_s(self, failures: int = 0) -> float | None:
        """How long a task can hold its room, over the attempts that are left to it."""
        if not self.kind.runs_to_completion or self.max_runtime_s is None:
            return None
        attempts = max((self.retries or 0) - failures, 0) + 1
        return attempts * (self.max_runtime_s + self.stop_grace_s)

    def at_size(self, replicas: int) -> "JobSpec":
        """For going back to this version. A gang's size is part of what it runs, so it keeps its own."""
        return self if self.gang else structs.replace(self, replicas=replicas)

    def runs_like(self, other: "JobSpec") -> bool:
        """Whether a task started from one spec serves for the other, with no restart."""
        if self.gang and self.replicas != other.replicas:
            return False
        return structs.replace(self, **{name: getattr(other, name) for name in IN_PLACE_FIELDS}) == other

    def behaves_like(self, other: "JobSpec") -> bool:
        """Whether it runs like the other, and its tasks also have the same time limits, retries and checks."""
        return self.runs_like(other) and all(getattr(self, name) == getattr(other, name) for name in TASK_SETTINGS)


TASK_SETTINGS = marked(JobSpec, Mark.TASK_SETTING)
WHOLE_JOB_FIELDS = marked(JobSpec, Mark.WHOLE_JOB)
IN_PLACE_FIELDS = marked(JobSpec, Mark.IN_PLACE, Mark.WHOLE_JOB, Mark.TASK_SETTING)


class Awaiting(StrEnum):
    """What keeps a job from the queue. A run passes them in this order."""

    SCHEDULE = "schedule"
    DEPENDENCY = "dependency"
    QUOTA = "quota"


class BookedRoom(Struct, frozen=True, array_like=True):
    """Room for one task."""

    machine: str
    gpus: tuple[int, ...] = ()


class Booking(Struct, frozen=True):
    """Room that is kept for a blocked job as it comes free."""

    spots: tuple[BookedRoom, ...]
    start_s: int | None  # in cell time; None if a task in the way has no max_runtime
    since: int  # the count of assignments when it was first made, which orders bookings
    behind: tuple[str, ...]  # namespaces that have been behind the job's by fair share since then


class CronState(Struct, frozen=True):
    """Where a scheduled job stands."""

    next_at: float | None
    owed: bool = False  # a run is to follow the one that is going
    last_skipped: str = ""  # when and why, in words


class Job(Struct, frozen=True, kw_only=True):
    """The cell's record of a job. Every change to `spec` makes a new version."""

    spec: JobSpec
    version: int
    created_revision: int  # decisions from before it are about an earlier job of the same name
    submitted_at: float
    arrival: int  # its place in the order of submissions
    run_since: int = 1  # the first version of this run; tasks of earlier runs count for nothing
    stopped: bool = False
    given_up: bool = False  # this run had failed before this version was made, so more retries do not revive it
    skipped: tuple[int, ...] = ()  # task indexes that scaling down left out
    avoided: tuple[str, ...] = field(default=(), name="troubled")  # machines that it uses last
    excluded: tuple[str, ...] = field(default=(), name="barred")  # machines that it does not use
    awaiting: Awaiting | None = None
    quota_gpu_milli: int | None = None  # what a task counts for, if its GPU is given as memory
    booking: Booking | None = None
    cron: CronState | None = field(default=None, name="timetable")
    rollout: Rollout | None = None
    floor: Floor | None = None
    next_run: JobSpec | None = None  # an edit to a scheduled job that came while a run was under way
    failed_versions: tuple[int, ...] = ()  # the latest that failed their trial
    reversion: Reversion | None = None  # if this version takes back one that failed
    estimate: Estimate | None = None  # once it has enough history, if it is sized by that

    @property
    def key(self) -> JobKey:
        return self.spec.key
