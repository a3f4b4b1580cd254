"""Machines: what an agent offers, and the cell's record of it."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

from packhorse.model.taint import Effect, Taint

MAX_GPUS = 64
MAX_LABELS = 100

_FLAPPING = (Taint("flapping", Effect.AVOID),)
_SUSPECT = (Taint("suspect", Effect.AVOID),)

# Checked when a spec is decoded, so no agent can put a number in the columns that they cannot hold.
_Amount = Annotated[int, Meta(ge=0, le=2**56)]
_Port = Annotated[int, Meta(ge=1, le=65_535)]
_Text = Annotated[str, Meta(max_length=253)]


class Driver(StrEnum):
    PROCESS = "process"
    CONTAINER = "container"


class MachineState(StrEnum):
    READY = "ready"
    UNREACHABLE = "unreachable"  # takes no new tasks; those it has are presumed to run
    LOST = "lost"  # its tasks are placed elsewhere


class MachineSpec(Struct, frozen=True, kw_only=True):
    """A machine as its agent describes it. Amounts are what tasks may use."""

    name: _Text
    cpu_milli: _Amount
    memory_bytes: _Amount
    disk_bytes: _Amount = 0
    network_bps: _Amount = 0
    gpus: Annotated[int, Meta(ge=0, le=MAX_GPUS)] = 0
    gpu_model: _Text = ""
    gpu_memory_bytes: _Amount = 0  # of each device; 0 if unknown
    first_port: _Port = 20_000  # the range that dynamic ports come from
    last_port: _Port = 31_999
    region: _Text = ""
    zone: _Text = ""
    rack: _Text = ""
    physical_host: _Text = ""  # if it is a virtual machine
    arch: _Text = ""
    os: _Text = ""
    labels: Annotated[dict[_Text, _Text], Meta(max_length=MAX_LABELS)] = field(default_factory=dict)
    custom: Annotated[dict[_Text, _Amount], Meta(max_length=MAX_LABELS)] = field(default_factory=dict)
    taints: Annotated[tuple[Taint, ...], Meta(max_length=MAX_LABELS)] = ()
    dedicated_to: _Text = ""  # a namespace
    address: _Text = ""
    drivers: tuple[Driver, ...] = (Driver.PROCESS,)
    runtimes: Annotated[tuple[_Text, ...], Meta(max_length=MAX_LABELS)] = ()  # that containers may ask for
    limits_enforced: bool = True
    warnings: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()  # why it cannot start tasks just now, such as a full disk, each as a clause
    installation: _Text = ""  # stands for the host and the agent's directory, and differs for a copy of either

    @property
    def port_range(self) -> range:
        return range(self.first_port, self.last_port + 1)

    def attributes(self) -> dict[str, str]:
        """Everything a rule can ask about. What is empty is absent."""
        built_in = {key: getattr(self, name) for key, name in BUILT_IN_ATTRIBUTES.items()}
        return self.labels | {key: value for key, value in built_in.items() if value}


BUILT_IN_ATTRIBUTES = {"machine": "name"} | {key: key for key in ("region", "zone", "rack", "arch", "os", "gpu_model")}


class AgentVersion(Struct, frozen=True):
    """The Packhorse release that an agent runs, and the version of the link protocol that it speaks.

    The defaults describe an agent from before agents reported either.
    """

    release: _Text = ""
    protocol: int = 1


class Quarantine(Struct, frozen=True):
    """A time out of service, for a machine that fails tasks which do well elsewhere."""

    failures: int  # how many attempts it failed
    for_s: float
    until_s: float  # in cell time


class Machine(Struct, frozen=True, kw_only=True):
    spec: MachineSpec
    number: int  # in order of joining: its row in the columns, and the index of its system tasks
    agent: AgentVersion = AgentVersion()  # as of its last connection; not in the spec, as no placement depends on it
    state: MachineState = MachineState.READY
    silent_for_s: float = 0.0  # brought up to date only when it is lost, or outlasts the patience of a job on it
    flapping: bool = False
    suspect: bool = False  # it has failed several jobs in a row, and it is not yet known how they do elsewhere
    quarantine: Quarantine | None = None
    draining: bool = False
    drain_by: float | None = None  # in cell time
    cordoned: bool = False
    removed: bool = False  # it is lost, too
    agentless: bool = False  # a host that an operator registered; it is ready until they say otherwise
    taints: tuple[Taint, ...] = ()  # the operator's, besides those that the agent declares

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def is_faulty(self) -> bool:
        """If so, it keeps the tasks that run there, and takes no others."""
        return bool(self.spec.faults or self.quarantine)

    @property
    def all_taints(self) -> tuple[Taint, ...]:
        return self.spec.taints + self.taints + _FLAPPING * self.flapping + _SUSPECT * self.suspect


class MassSilence(Struct, frozen=True):
    """So many machines are silent that they are called lost only slowly, or if `stopped`, not at all."""

    silent: int
    machines: int
    stopped: bool

    def __str__(self) -> str:
        return (
            f"{self.silent:,} of {self.machines:,} machines are silent, so replacement has "
            f"{'stopped' if self.stopped else 'slowed'}; if they are truly gone, see `packhorse abandon`"
        )
