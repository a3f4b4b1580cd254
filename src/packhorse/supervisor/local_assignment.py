"""Defines the agent's record of an assignment, the drivers' observations, and the actions that drivers are given."""

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct, field

from packhorse.model.attempt import Progress
from packhorse.model.health import Check
from packhorse.model.order import AssignmentInfo, Template


class LocalAssignment(Struct, kw_only=True):
    """The agent's record of one assignment: what to run, and the state of its current attempt.

    Only the supervisor changes it, apart from recovery and `--stop-tasks`. The agent saves it after every change, and
    before it acts on the change, so a restarted agent can resume from the saved record.

    - `progress` is the part that the master is told. It only moves forward, and the phase ENDED is final.
    - `launched` is true from the START action until the attempt's `Exited`, so at most one attempt runs at a time.
    - An attempt can be stopped for three reasons. With `stop_requested`, the assignment ends. With `failure_reason`,
      the attempt counts as a failure, and may be restarted. With `eviction_reason`, the task must be placed again.
    - Times are on the monotonic clock, which survives a restart of the agent but not a reboot.

    The encoded field names are part of agent state format 1, and must not change.
    """

    template: Template
    info: AssignmentInfo = field(name="slot")
    progress: Progress
    launched: bool = False  # the current attempt has been handed to a driver
    ready: bool = True
    stop_requested: bool = field(default=False, name="dismissed")  # the master has stopped the assignment
    failure_reason: str = field(default="", name="condemned")  # why the attempt is stopped as a failure
    eviction_reason: str = field(default="", name="ousted")  # why the agent evicts it, in a shortage
    evicted_for_excess: bool = field(default=False, name="ousted_for_excess")
    # Its memory charge before that began to rise, and the time of the last rise.
    memory_growth: tuple[int, float] | None = field(default=None, name="grown")
    cpu_ceiling_milli: int | None = None  # a cap below its own limit, while higher bands need the CPU
    start_at_s: float = 0.0
    retry_at_s: float | None = None  # an earlier start, if the master says that the retry is to be here
    checks_changed_s: float | None = None  # when its checks were changed during this attempt
    launched_s: float = 0.0
    started_s: float | None = None
    terminate_at_s: float | None = None  # when to send SIGTERM; its clients get until then to leave
    kill_at_s: float | None = None
    notice_began_s: float | None = field(default=None, name="evicted_s")  # when its eviction notice began

    @property
    def id(self) -> int:
        return self.info.id

    @property
    def port_pairs(self) -> list[tuple[int, int]]:
        """A container's ports, each as the port on the machine and the port inside the container."""
        return [(outer, to or outer) for outer, to in zip(self.info.ports, self.template.inner_ports, strict=True)]

    def settled_memory_bytes(self, now_s: float) -> int:
        """Return the memory charge without any rise of the last hour, because a leaking task's charge keeps rising."""
        charged = self.template.charged.memory_bytes
        return (
            min(self.memory_growth[0], charged)
            if self.memory_growth and 0 <= now_s - self.memory_growth[1] < 3600
            else charged
        )

    def check(self, verb: "Verb") -> Check | None:
        return self.template.health if verb is Verb.CHECK_HEALTH else self.template.liveness


class Preparing(Struct, frozen=True):
    """The attempt is at a step that comes before its main part, such as pulling an image."""

    id: int
    attempt: int
    doing: str
    resolved: dict[str, str] = {}


class Started(Struct, frozen=True):
    """The attempt's main part is running."""

    id: int
    attempt: int
    pid: int | None
    ready: bool = True  # if false, a `Ready` follows
    pull_s: float = 0.0


class Ready(Struct, frozen=True):
    """Whether the attempt can serve, in the driver's view. A check overrides this, unless `health_fault` is set."""

    id: int
    attempt: int
    ready: bool
    health_fault: str = ""


class Broken(Struct, frozen=True):
    """The attempt cannot go on, although some of its parts are still running."""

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
    displaced: bool = False  # its machine could not set it up, so the task should be placed again
    unobserved: bool = False  # it ended while nobody was watching, so it may have done its work


class Checked(Struct, frozen=True):
    """The result of one health or liveness check. `fault` is empty if the check passed."""

    id: int
    attempt: int
    verb: "Verb"
    fault: str = ""


Observation = Preparing | Started | Ready | Broken | Exited | Checked


class Verb(Enum):
    """What the supervisor can ask a driver to do with an assignment."""

    START = auto()  # or find the attempt if it has started; a driver never starts an attempt twice
    PROCEED = auto()  # more of its images have been pinned, so a waiting attempt can go on
    CHECK_HEALTH = auto()  # each check is answered by exactly one `Checked`
    CHECK_LIVENESS = auto()
    APPLY_PRIORITY = auto()  # its priority, its charge or its ceiling has changed
    TERMINATE = auto()
    KILL = auto()
    CLEAN_UP = auto()  # the assignment is over; only its log is still wanted
    FORGET = auto()


class Action(NamedTuple):
    """One instruction for a driver."""

    verb: Verb
    assignment: LocalAssignment


class SupervisorStep(Struct, frozen=True):
    """What the supervisor has decided since its last step.

    The caller must work in this order: clear the directories of the `new` assignments, save the `changed` ones, carry
    out the `actions`, and only then report to the master.
    """

    new: list[LocalAssignment]
    changed: list[LocalAssignment]
    actions: list[Action]
