"""Defines jobs. A `JobSpec` is what a user asks for, and a `Job` is the cell's record of it."""

from enum import StrEnum
from typing import Annotated, NamedTuple, Self

from msgspec import Struct, field, structs

from packhorse.model.assets import Assets
from packhorse.model.constraint import Constraint
from packhorse.model.health import Check
from packhorse.model.hosting import SlotTerms
from packhorse.model.marks import Mark, marked
from packhorse.model.network import Allow
from packhorse.model.parts import Artifact, Command, Container, Part
from packhorse.model.priority import Band
from packhorse.model.quantities import MIB, WHOLE_GPU_MILLI
from packhorse.model.rollout import Floor, Reversion, Rollout, Update
from packhorse.model.route import Route
from packhorse.model.rules import Affinity, Preference, Spread, Strategy, Together
from packhorse.model.schedule import Schedule
from packhorse.model.secret import SecretUse
from packhorse.model.sizing import CpuMemory, Estimate, Observe, Sizing

DEFAULT_NAMESPACE = "default"
BUILT_IN_SCHEDULER = "default"
MAX_REPLICAS = 100_000
MAX_GANG = 2048  # the most tasks in a gang


class JobKey(NamedTuple):
    """Identifies a job in the cell."""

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
    """What one task requests."""

    cpu_milli: int = 100
    memory_bytes: int = 128 * MIB
    disk_bytes: int = 0
    network_bps: int = 0
    gpu_milli: int = 0  # a part of one device, or a whole number of devices
    gpu_memory_bytes: int = 0  # on each device
    gpu_models: tuple[str, ...] = ()  # the models that it accepts; empty accepts any
    custom: tuple[tuple[str, int], ...] = ()  # the name and amount of each custom resource, which machines declare

    @property
    def sized(self) -> CpuMemory:
        """The CPU and memory, which are the two amounts that measured use can replace."""
        return CpuMemory(self.cpu_milli, self.memory_bytes)

    def resized(self, amounts: CpuMemory) -> "Resources":
        return structs.replace(self, cpu_milli=amounts.cpu_milli, memory_bytes=amounts.memory_bytes)

    @property
    def gpu_devices(self) -> int:
        """How many devices the task uses, wholly or in part."""
        if self.gpu_milli or self.gpu_memory_bytes:
            return max(1, self.gpu_milli // WHOLE_GPU_MILLI)
        return 0


class Limits(Struct, frozen=True):
    """The ceilings that the kernel enforces on a task. None means no ceiling."""

    cpu_milli: int | None = None
    memory_bytes: int | None = None
    processes: int = 4096


class Port(Struct, frozen=True):
    """One named port of a task."""

    host: int | None = None  # the port on the machine; None takes any free port
    to: int | None = None  # the port inside a container
    service: int | None = None  # the port on the job's service address

    @property
    def on_service_address(self) -> int | None:
        return self.service or self.to or self.host


def port_variable(name: str) -> str:
    """Return the name of the environment variable that tells a task the number of this port."""
    return "PORT_" + name.upper().replace("-", "_")


class Purchase(StrEnum):
    """How a job's room is bought."""

    ON_DEMAND = "on_demand"
    SPOT = "spot"  # it runs below the production band, and may borrow idle reserved room
    RESERVED = "reserved"  # it runs only in its namespace's reserved room, and is never preempted
    INTERNAL = "internal"  # it behaves as ON_DEMAND, and is only reported separately


class Preemption(Struct, frozen=True, cache_hash=True):
    """A job's own terms for preemption.

    A field that is None follows the namespace. The exception is the notice, which admission fills in.
    """

    budget_percent: float | None = None
    window_s: float | None = None
    error_rate_percent: float | None = None
    notice_s: float | None = None
    evict_others: bool = True  # whether this job may preempt others


class OverQuota(StrEnum):
    """What happens to a job that does not fit in its namespace's quota."""

    REFUSE = "refuse"
    QUEUE = "queue"


class Until(StrEnum):
    """The state that a job must reach before the jobs that depend on it start."""

    SUCCEEDED = "succeeded"
    HEALTHY = "healthy"


class Dependency(Struct, frozen=True):
    """Another job that this job waits for."""

    job: str  # in the same namespace
    until: Until | None = None  # None means SUCCEEDED for a batch job, and HEALTHY for any other


class JobSpec(Struct, frozen=True, kw_only=True):
    """One version of a job as it was admitted, with every default filled in.

    A change to a field restarts the job's tasks, unless the field's `Mark` says otherwise. `docs/reference/job-file.md`
    describes the fields that users write.
    """

    name: str
    namespace: str = DEFAULT_NAMESPACE
    kind: Kind = Kind.SERVICE
    replicas: Annotated[int, Mark.WHOLE_JOB] = 1
    priority: Annotated[int, Mark.WHOLE_JOB] = Band.BATCH.lowest
    labels: dict[str, str] = field(default_factory=dict)
    image: str | None = None
    pins: dict[str, str] = field(default_factory=dict)  # for each image, the digest that its tag means in this version
    command: Annotated[Command, Mark.SECRET] = ()
    args: Annotated[tuple[str, ...], Mark.SECRET] = ()
    container: Container | None = None
    init: tuple[Part, ...] = ()
    sidecars: tuple[Part, ...] = ()
    artifacts: dict[str, Artifact] = field(default_factory=dict)  # by path
    volumes: dict[str, str] = field(default_factory=dict)  # the path of each volume, by name
    env: Annotated[dict[str, str], Mark.SECRET] = field(default_factory=dict)
    files: Annotated[dict[str, str], Mark.SECRET] = field(default_factory=dict)
    secrets: dict[str, SecretUse] = field(default_factory=dict)
    resources: Resources = Resources()
    limits: Limits = Limits()
    sizing: Annotated[Sizing, Mark.WHOLE_JOB] = Sizing.OBSERVED
    observe: Annotated[Observe, Mark.WHOLE_JOB] = Observe()
    # Whether rebalancing may move it; None means only if it is a service.
    movable: Annotated[bool | None, Mark.IN_PLACE] = None
    ports: dict[str, Port] = field(default_factory=dict)
    routes: Annotated[tuple[Route, ...], Mark.WHOLE_JOB] = ()
    allow: Annotated[Allow, Mark.WHOLE_JOB] = Allow()
    aliases: Annotated[tuple[str, ...], Mark.IN_PLACE] = ()  # further names for it in its namespace's DNS
    constraints: tuple[Constraint, ...] = ()
    preferences: Annotated[tuple[Preference, ...], Mark.IN_PLACE] = ()
    tolerations: Annotated[tuple[str, ...], Mark.IN_PLACE] = ()
    affinity: tuple[Affinity, ...] = ()
    anti_affinity: tuple[Affinity, ...] = ()
    max_per_machine: int | None = None
    spread: Annotated[Spread, Mark.IN_PLACE] = Spread()
    together: Annotated[Together, Mark.IN_PLACE] = Together()
    policy: Annotated[str | tuple[Strategy, ...] | None, Mark.IN_PLACE] = None  # None uses the cell's policy
    scheduler: Annotated[str, Mark.WHOLE_JOB] = BUILT_IN_SCHEDULER
    retries: Annotated[int | None, Mark.TASK_SETTING] = None  # for each task; None means no limit
    max_runtime_s: Annotated[float | None, Mark.TASK_SETTING] = None
    update: Annotated[Update, Mark.WHOLE_JOB] = Update()
    health: Annotated[Check | None, Mark.TASK_SETTING] = None  # decides whether a task gets traffic
    liveness: Annotated[Check | None, Mark.TASK_SETTING] = None  # decides whether a task is restarted
    stop_delay_s: Annotated[float, Mark.TASK_SETTING] = 2.0  # for clients to go elsewhere before SIGTERM
    stop_grace_s: Annotated[float, Mark.TASK_SETTING] = 30.0  # between SIGTERM and SIGKILL
    purchase: Purchase = Purchase.ON_DEMAND
    stateful: Annotated[bool, Mark.WHOLE_JOB] = False
    # How long a task's machine may be silent before the task is replaced. None uses the cell's setting.
    lost_after_s: Annotated[float | None, Mark.WHOLE_JOB] = None
    at_most_once: Annotated[bool, Mark.WHOLE_JOB] = False  # two copies of a task must never run at the same time
    preemption: Annotated[Preemption, Mark.WHOLE_JOB] = Preemption()
    over_quota: Annotated[OverQuota, Mark.IN_PLACE] = OverQuota.REFUSE
    gang: bool = False  # all its tasks are placed, started and stopped together
    parallelism: Annotated[int | None, Mark.IN_PLACE] = None  # the most tasks that may run at once
    after: Annotated[tuple[Dependency, ...], Mark.IN_PLACE] = ()
    schedule: Annotated[Schedule | None, Mark.IN_PLACE] = None
    vm: bool = False  # its tasks are virtual machines, which go on hosts that have no agent
    slots: SlotTerms | None = None  # set if the job is a function

    @property
    def placed_only(self) -> bool:
        """Whether the cell only places its tasks, and something other than an agent runs them."""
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
        """Whether its tasks are charged by their measured use, once there is enough history."""
        return self.sizing is Sizing.OBSERVED and self.purchase is not Purchase.RESERVED

    @property
    def needs_headroom(self) -> bool:
        """Whether, as production, it may go only where the machine's expected peak still fits.

        Monitoring, system jobs, gangs and reserved work are exempt, because the rule could keep them out for good.
        """
        exempt = self.kind.one_per_machine or self.gang or self.purchase is Purchase.RESERVED
        return self.priority < Band.MONITORING.lowest and not exempt

    @property
    def can_move(self) -> bool:
        """Whether an evicted task can start again on another machine, and lose nothing but its progress."""
        return not (self.stateful or self.volumes or self.at_most_once or self.kind.one_per_machine)

    @property
    def may_move(self) -> bool:
        """Whether rebalancing may move its tasks to other machines."""
        tied = self.kind.one_per_machine or self.volumes or self.gang or self.at_most_once
        tied = tied or (self.stateful and not self.vm)  # a virtual machine takes its state along
        ours = self.scheduler == BUILT_IN_SCHEDULER
        return ours and not tied and (self.kind is Kind.SERVICE if self.movable is None else self.movable)

    @property
    def may_move_unasked(self) -> bool:
        """Whether the default settings may move its tasks.

        Unless the job says `movable: true`, the master must be able to start each replacement first, and by itself.
        """
        return self.may_move and bool(self.movable or (self.update.max_surge != 0 and not self.placed_only))

    @property
    def queues_for_quota(self) -> bool:
        """Whether it waits for quota instead of being refused.

        A scheduled job always waits, since nobody would be there to see its run refused.
        """
        return self.over_quota is OverQuota.QUEUE or self.schedule is not None

    def longest_stay_s(self, failures: int = 0) -> float | None:
        """Return how long a task can hold its room over its remaining attempts, or None if there is no limit."""
        if not self.kind.runs_to_completion or self.max_runtime_s is None:
            return None
        attempts = max((self.retries or 0) - failures, 0) + 1
        return attempts * (self.max_runtime_s + self.stop_grace_s)

    def at_size(self, replicas: int) -> "JobSpec":
        """Return this spec with the job's present number of replicas, for a rollback to it.

        A gang's size is part of what it runs, so a gang keeps the size of this version.
        """
        return self if self.gang else structs.replace(self, replicas=replicas)

    def runs_like(self, other: "JobSpec") -> bool:
        """Whether a task that was started from one of the two specs can serve for the other without a restart."""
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
    """What a job waits for before it joins the queue. A run passes these in order."""

    SCHEDULE = "schedule"
    DEPENDENCY = "dependency"
    QUOTA = "quota"


class BookedRoom(Struct, frozen=True, array_like=True):
    """Room for one task on one machine, in a booking or in a namespace's reserved room."""

    machine: str
    gpus: tuple[int, ...] = ()  # the indexes of the devices


class Booking(Struct, frozen=True):
    """Room that is kept for a blocked job as it comes free, so that smaller jobs cannot starve that job."""

    spots: tuple[BookedRoom, ...]
    start_s: int | None  # when the room will be free, in cell time; None if a task in the way has no max_runtime
    since: int  # the cell's assignment counter when the booking was first made, which orders bookings
    behind: tuple[str, ...]  # the namespaces that have ranked behind this job's by fair share, and so must respect it


class CronState(Struct, frozen=True):
    """The state of a job's schedule."""

    next_at: float | None  # when the next run is due, in wall time
    owed: bool = False  # a run fell due during the present run, and will follow it
    last_skipped: str = ""  # when and why a run was last skipped, in words


class Job(Struct, frozen=True, kw_only=True):
    """The cell's record of a job: its newest spec, and the state that cannot be worked out from its assignments.

    Every change to `spec` makes a new version, except that image digests are pinned in place. A *run* is the series of
    versions since the job last started afresh, as it does with `run --again`. A task or a result from an earlier run
    never counts for the present one. `JobState` joins this record to the job's assignments and earlier versions.
    """

    spec: JobSpec
    version: int
    created_revision: int  # decisions from before this revision are about an earlier job of the same name
    submitted_at: float  # in wall time
    arrival: int  # its position in the order of submissions, which orders the queue
    run_since: int = 1  # the first version of this run
    stopped: bool = False
    given_up: bool = False  # this run had failed before this version was made, so raising `retries` does not revive it
    skipped: tuple[int, ...] = ()  # the gaps that scaling down has left in the task indexes
    # Machines on which its tasks have failed. It uses them only when no other machine has room.
    avoided: tuple[str, ...] = field(default=(), name="troubled")
    # The avoided machines that it does not use at all, since its tasks do well elsewhere.
    excluded: tuple[str, ...] = field(default=(), name="barred")
    awaiting: Awaiting | None = None  # set while it may not join the queue
    quota_gpu_milli: int | None = None  # a task's GPU as quota counts it, if the request gives only GPU memory
    booking: Booking | None = None
    awaits_moves: bool = False  # tasks are being moved to make room for it, so it preempts none meanwhile
    cron: CronState | None = field(default=None, name="timetable")
    rollout: Rollout | None = None  # set while a new version is on trial
    floor: Floor | None = None  # set while some versions must be charged enough to allow a revert
    next_run: JobSpec | None = None  # an edit to a scheduled job that came while a run was under way
    failed_versions: tuple[int, ...] = ()  # the latest few versions that failed their trial
    reversion: Reversion | None = None  # set if this version reverts one that failed
    estimate: Estimate | None = None  # set if it is sized by its use, and has enough history

    @property
    def key(self) -> JobKey:
        return self.spec.key
