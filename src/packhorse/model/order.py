"""Defines what the master tells a machine to run, and what the machine reports back."""

from msgspec import Struct, field, structs

from packhorse.model.assets import Assets
from packhorse.model.attempt import Exit, Progress
from packhorse.model.health import Check
from packhorse.model.job import Job, JobKey, JobSpec, Kind, Limits, Resources
from packhorse.model.parts import MAIN, Artifact, Command, Container, Part, PartRole
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.secret import SecretUse
from packhorse.model.sizing import CpuMemory
from packhorse.model.usage import Metering


class Peer(Struct, frozen=True, array_like=True):
    """Where one task of a gang can be reached."""

    address: str
    ports: tuple[int, ...]


class Template(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of a job version that an agent needs. Most fields are copied from the `JobSpec`."""

    job: JobKey
    version: int
    kind: Kind
    replicas: int
    image: str | None
    command: Command
    env: dict[str, str]
    resources: Resources
    limits: Limits
    port_names: tuple[str, ...]  # sorted, which is also the order of an assignment's ports
    retries: int | None
    max_runtime_s: float | None
    stop_grace_s: float
    files: dict[str, str] = {}
    secrets: dict[str, SecretUse] = {}
    secret_values: dict[str, bytes] = {}  # by name; they stay encrypted until they leave the master
    notice_s: float = 30.0
    health: Check | None = None
    liveness: Check | None = None
    stop_delay_s: float = 0.0
    peers: tuple[Peer, ...] = ()  # if the job is a gang, all its tasks in order of rank
    args: tuple[str, ...] = ()
    container: Container | None = None
    inner_ports: tuple[int | None, ...] = ()  # the ports inside a container, in the order of `port_names`
    before_main: tuple[Part, ...] = ()  # the init steps and sidecars, in the order in which they start
    artifacts: dict[str, Artifact] = {}
    volumes: dict[str, str] = {}
    assets: Assets | None = field(default=None, name="supplies")
    hides_machine: bool = False  # the task must not be told its machine's name
    # The remaining fields can change while a task runs.
    priority: int = PRODUCTION_PRIORITY
    charge: CpuMemory | None = None  # None if the charge equals the request
    can_move: bool = True
    declared: bool = False  # it is always charged its request, however little it uses
    at_most_once: bool = False
    secrets_revision: int = 0  # the revision of the newest secret in `secret_values`
    sets_settings: bool = False  # these time limits, retries and checks replace those of a task that already runs

    @property
    def shares_memory(self) -> bool:
        """Whether, as production, it may have been placed in room that other measured tasks need at other hours."""
        return self.charge is not None and self.can_move

    @property
    def charged(self) -> CpuMemory:
        return self.charge or self.resources.sized

    @property
    def parts(self) -> list[Part]:
        """All the task's parts in the order in which they start, each with its image and user filled in."""
        user = self.container.user if self.container else None
        main = Part(MAIN, PartRole.MAIN, self.image, self.command, self.args, user=user)
        # A part with its own image does not inherit the job's user, who may not exist in that image.
        others = (
            part if part.image else structs.replace(part, image=self.image, user=part.user or user)
            for part in self.before_main
        )
        return [*others, main]

    @classmethod
    def of(
        cls, spec: JobSpec, version: int, peers: tuple[Peer, ...] = (), sealed: dict[str, bytes] | None = None
    ) -> "Template":
        """Build the template for one version. `sealed` holds the encrypted values of secrets, by name."""
        early, late = ([each for each in spec.sidecars if each.early is early] for early in (True, False))
        return cls(
            job=spec.key,
            version=version,
            kind=spec.kind,
            replicas=spec.replicas,
            image=spec.image,
            command=spec.command,
            env=spec.env,
            resources=spec.resources,
            limits=spec.limits,
            port_names=tuple(sorted(spec.ports)),
            retries=spec.retries,
            max_runtime_s=spec.max_runtime_s,
            stop_grace_s=spec.stop_grace_s,
            files=spec.files,
            secrets=spec.secrets,
            secret_values={name: value for name, value in (sealed or {}).items() if name in spec.secrets},
            notice_s=spec.notice_s,
            health=spec.health,
            liveness=spec.liveness,
            stop_delay_s=spec.stop_delay_s,
            peers=peers,
            args=spec.args,
            container=spec.container,
            inner_ports=tuple(spec.ports[name].to for name in sorted(spec.ports)) if spec.image else (),
            before_main=(*early, *spec.init, *late),
            artifacts=spec.artifacts,
            volumes=spec.volumes,
            assets=assets_of(spec, sealed or {}),
            priority=spec.priority,
            can_move=spec.can_move,
            declared=not spec.is_observed,
            at_most_once=spec.at_most_once,
        )


def assets_of(spec: JobSpec, sealed: dict[str, bytes]) -> Assets | None:
    """Return the spec's assets with their encrypted registry login, or None if there is nothing to fetch."""
    if not (spec.image or spec.artifacts):
        return None
    assets = spec.assets
    return structs.replace(assets, secret_values={k: v for k, v in sealed.items() if k == assets.login})


class Prefetch(Assets, frozen=True, omit_defaults=True):
    """Assets that a machine should fetch ahead of a rollout."""

    receipt: str = ""  # a name that the machine lists in its inventory once it has all of them

    def names(self) -> list[str]:
        return super().names() + [self.receipt] * bool(self.receipt)


def receipt_for(job: Job) -> str:
    """Return the receipt that shows that a machine has prefetched the assets of the job's newest version."""
    return f"receipt {job.key.namespace}/{job.key.name} {job.created_revision}.{job.version}"


class AssignmentInfo(Struct, frozen=True, gc=False, omit_defaults=True):
    """The part of an assignment that an agent needs."""

    id: int
    task: int
    gpus: tuple[int, ...]
    ports: tuple[int, ...]
    attempt: int  # the number of its first attempt
    failures: int  # how many retries the task has already spent
    streak: int = 0  # failures in a row so far, so that moving a task does not reset its back-off
    last_exit: Exit | None = None
    volume: int | None = None  # the id of the task's volume
    volume_made: bool = False  # the volume should already exist on the machine
    volume_owner: str = ""  # the task that the volume was made for, if that was another task


class Order(Struct, frozen=True):
    """Tells a machine to run some assignments of one job version."""

    template: Template
    assignments: list[AssignmentInfo] = field(name="slots")


class Desired(Struct, tag="desired", omit_defaults=True):
    """The master's message to an agent about what its machine should run. Assignments are given by id."""

    whole: bool  # the message lists every assignment, and the agent must stop any other; otherwise it lists changes
    epoch: int  # with `revision`, it lets the agent refuse a message from a deposed master
    revision: int
    run: list[Order] = []
    stop: list[int] = []
    forget: list[int] = []  # assignments whose end is on record, which the agent need not report again
    evicted: list[int] = []  # those in `stop` that get their notice instead of their grace period
    withdrawn: list[int] = []  # those in `stop` whose clients are first given time to go elsewhere
    fetch: list[Prefetch] = []
    discard: list[int] = []  # the ids of volumes to delete
    metering: Metering | None = None

    @property
    def only_forgets(self) -> bool:
        """Whether it only lets the agent forget assignments, and so can wait for the next message."""
        return not (self.whole or self.run or self.stop or self.fetch or self.discard)


class Report(Struct, frozen=True, gc=False):
    """An agent's report of one assignment."""

    id: int
    progress: Progress
