"""What the master tells a machine to run, and what the machine reports back."""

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
    """A task of a gang."""

    address: str
    ports: tuple[int, ...]


class Template(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of a job version that an agent needs."""

    job: JobKey
    version: int
    kind: Kind
    replicas: int
    image: str | None
    command: Command
    env: dict[str, str]
    resources: Resources
    limits: Limits
    port_names: tuple[str, ...]
    retries: int | None
    max_runtime_s: float | None
    stop_grace_s: float
    files: dict[str, str] = {}
    secrets: dict[str, SecretUse] = {}
    secret_values: dict[str, bytes] = {}  # sealed until they leave the master
    notice_s: float = 30.0
    health: Check | None = None
    liveness: Check | None = None
    stop_delay_s: float = 0.0
    peers: tuple[Peer, ...] = ()  # by rank, if it is a gang
    args: tuple[str, ...] = ()
    container: Container | None = None
    inner_ports: tuple[int | None, ...] = ()  # a container's, in the order of `port_names`
    before_main: tuple[Part, ...] = ()  # in the order that they start
    artifacts: dict[str, Artifact] = {}
    volumes: dict[str, str] = {}
    assets: Assets | None = field(default=None, name="supplies")
    hides_machine: bool = False
    # These change while it runs.
    priority: int = PRODUCTION_PRIORITY
    charge: CpuMemory | None = None  # if it is not the request
    can_move: bool = True
    at_most_once: bool = False
    secrets_revision: int = 0  # of the newest of `secret_values`
    sets_settings: bool = False  # its time limits, retries and checks replace those that a running task has

    @property
    def charged(self) -> CpuMemory:
        return self.charge or self.resources.sized

    @property
    def parts(self) -> list[Part]:
        user = self.container.user if self.container else None
        main = Part(MAIN, PartRole.MAIN, self.image, self.command, self.args, user=user)
        # Another image may well not have the job's user.
        others = (
            each if each.image else structs.replace(each, image=self.image, user=each.user or user)
            for each in self.before_main
        )
        return [*others, main]

    @classmethod
    def of(
        cls, spec: JobSpec, version: int, peers: tuple[Peer, ...] = (), sealed: dict[str, bytes] | None = None
    ) -> "Template":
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
            at_most_once=spec.at_most_once,
        )


def assets_of(spec: JobSpec, sealed: dict[str, bytes]) -> Assets | None:
    if not (spec.image or spec.artifacts):
        return None
    assets = spec.assets
    return structs.replace(assets, secret_values={k: v for k, v in sealed.items() if k == assets.login})


class Prefetch(Assets, frozen=True, omit_defaults=True):
    """Supplies to fetch ahead of a rollout."""

    receipt: str = ""  # a name for the machine to list among its holdings once it has them all

    def names(self) -> list[str]:
        return super().names() + [self.receipt] * bool(self.receipt)


def receipt_for(job: Job) -> str:
    return f"receipt {job.key.namespace}/{job.key.name} {job.created_revision}.{job.version}"


class AssignmentInfo(Struct, frozen=True, gc=False, omit_defaults=True):
    """The part of an assignment that an agent needs."""

    id: int
    task: int
    gpus: tuple[int, ...]
    ports: tuple[int, ...]
    attempt: int  # the number to start from
    failures: int  # retries already spent
    streak: int = 0  # failures in a row so far, so that moving a task does not reset its back-off
    last_exit: Exit | None = None
    volume: int | None = None
    volume_made: bool = False
    volume_owner: str = ""  # whom the volume was made for, if that was another task


class Order(Struct, frozen=True):
    template: Template
    assignments: list[AssignmentInfo] = field(name="slots")


class Desired(Struct, tag="desired", omit_defaults=True):
    """A machine's assignments. When `whole`, whatever is not named here is to be stopped."""

    whole: bool
    epoch: int
    revision: int
    run: list[Order] = []
    stop: list[int] = []
    forget: list[int] = []  # their end is on record, so the agent need not report it again
    evicted: list[int] = []  # those of `stop` that get their notice in place of their grace
    withdrawn: list[int] = []  # those of `stop` whose clients are given time to go elsewhere first
    fetch: list[Prefetch] = []
    discard: list[int] = []  # volumes
    metering: Metering | None = None


class Report(Struct, frozen=True, gc=False):
    id: int
    progress: Progress
