"""An assignment as the agent keeps it, what drivers observe about it, and what they are asked to do."""

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct, field

from packhorse.model.attempt import Progress
from packhorse.model.health import Check
from packhorse.model.order import AssignmentInfo, Template


class LocalAssignment(Struct, kw_only=True):
    """Saved on every change. Times are on the monotonic clock, which outlives the agent but not a reboot."""

    template: Template
    info: AssignmentInfo = field(name="slot")
    progress: Progress
    launched: bool = False  # the driver has the current attempt
    ready: bool = True
    stop_requested: bool = field(default=False, name="dismissed")  # the master wants no more of it
    failure_reason: str = field(default="", name="condemned")  # why the attempt is being stopped as a failure
    eviction_reason: str = field(default="", name="ousted")  # why the agent is evicting it
    evicted_for_excess: bool = field(default=False, name="ousted_for_excess")
    memory_growth: tuple[int, float] | None = field(default=None, name="grown")
    cpu_ceiling_milli: int | None = None  # below its own limit, while higher bands need the CPU
    start_at_s: float = 0.0
    retry_at_s: float | None = None  # an earlier start, if the master says that the retry is to be here
    checks_changed_s: float | None = None  # when its checks were changed under this attempt
    launched_s: float = 0.0
    started_s: float | None = None
    terminate_at_s: float | None = None  # while its clients are given time to leave
    kill_at_s: float | None = None
    notice_began_s: float | None = field(default=None, name="evicted_s")  # when its notice began

    @property
    def id(self) -> int:
        return self.info.id

    @property
    def port_pairs(self) -> list[tuple[int, int]]:
        """A container's ports: each on the machine, and inside."""
        return [(outer, to or outer) for outer, to in zip(self.info.ports, self.template.inner_ports, strict=True)]

    def settled_memory_bytes(self, now_s: float) -> int:
        """A charge follows a leak, so a rise counts only once it has stood for an hour."""
        charged = self.template.charged.memory_bytes
        return (
            min(self.memory_growth[0], charged)
            if self.memory_growth and 0 <= now_s - self.memory_growth[1] < 3600
            else charged
        )

    def check(self, verb: "Verb") -> Check | None:
        return self.template.health if verb is Verb.CHECK_HEALTH else self.template.liveness


class Preparing(Struct, frozen=True):
    """The attempt is busy with something that comes before its main part."""

    id: int
    attempt: int
    doing: str
    resolved: dict[str, str] = {}


class Started(Struct, frozen=True):
    id: int
    attempt: int
    pid: int | None
    ready: bool = True  # if not, a Ready follows
    pull_s: float = 0.0


class Ready(Struct, frozen=True):
    """Whether the attempt can serve, in the driver's view. A health check overrules it, unless it names a fault."""

    id: int
    attempt: int
    ready: bool
    health_fault: str = ""


class Broken(Struct, frozen=True):
    """The attempt cannot go on, though some of it still runs."""

    id: int
    attempt: int
    reason: str


class Exited(Struct, frozen=True):
    """The attempt and everything it spawned are gone. `code` is None if nobody saw how it ended."""

    id: int
    attempt: int
    code: int | None
    out_of_memory: bool = False
    detail: str = ""
    displaced: bool = False  # its machine could not set it up, so it should go elsewhere
    unobserved: bool = False  # it ended by itself with nobody watching, so it may have done its work


class Checked(Struct, frozen=True):
    id: int
    attempt: int
    verb: "Verb"
    fault: str = ""


Observation = Preparing | Started | Ready | Broken | Exited | Checked


class Verb(Enum):
    START = auto()  # or find again: a driver never starts one attempt twice
    PROCEED = auto()  # more of its images are pinned
    CHECK_HEALTH = auto()  # each is answered by one Checked
    CHECK_LIVENESS = auto()
    APPLY_PRIORITY = auto()  # its priority, its charge or its ceiling has changed
    TERMINATE = auto()
    KILL = auto()
    CLEAN_UP = auto()  # the assignment is over; only its log is still wanted
    FORGET = auto()


class Action(NamedTuple):
    verb: Verb
    assignment: LocalAssignment


class SupervisorStep(Struct, frozen=True):
    """The caller makes a clean place for the `new`, saves the `changed`, carries out `actions`, then reports."""

    new: list[LocalAssignment]
    changed: list[LocalAssignment]
    actions: list[Action]
