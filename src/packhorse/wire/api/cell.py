"""The cell as a whole, errors, and watches."""

from typing import Literal

from msgspec import Struct

MAX_BODY_BYTES = 4 * 2**20
LONGEST_WATCH_S = 30.0
WATCH_PULSE_S = 2.0  # a watch with no news repeats its revision this often
MOST_ON_A_PAGE = 1000
KEY_HEADER, LEADER_HEADER, BUSY_HEADER = "Idempotency-Key", "Packhorse-Leader", "Packhorse-Busy"


class FieldProblem(Struct, frozen=True):
    field: str
    message: str


class ErrorReply(Struct, frozen=True):
    error: str
    problems: list[FieldProblem] = []


class MasterStatus(Struct, frozen=True, kw_only=True):
    url: str
    role: Literal["leader", "standby", "away"]
    version: str
    revision: int | None  # of the cell that it has in memory; a standby without one is still loading


class JobNews(Struct, frozen=True):
    namespace: str
    name: str
    version: int | None  # null once it is removed
    stopped: bool


class TaskNews(Struct, frozen=True, kw_only=True):
    """Of one assignment. During an update a task may have two."""

    namespace: str
    job: str
    index: int
    assignment: int
    machine: str
    version: int
    state: str
    attempt: int
    healthy: bool
    exit_code: int | None


class MachineNews(Struct, frozen=True):
    name: str
    state: str
    draining: bool
    cordoned: bool


class News(Struct, frozen=True):
    """One line of a watch: what one commit changed, or only how far the watch has come."""

    revision: int
    jobs: list[JobNews] = []
    tasks: list[TaskNews] = []
    machines: list[MachineNews] = []

    def __bool__(self) -> bool:
        return bool(self.jobs or self.tasks or self.machines)


class CellInfo(Struct, frozen=True, kw_only=True):
    version: str
    epoch: int
    revision: int
    policy: str
    policies: list[str]
    masters: list[MasterStatus] = []
