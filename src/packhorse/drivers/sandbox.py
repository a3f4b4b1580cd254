"""What a driver provides: a sandbox for each attempt, in which parts are started and commands are run."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from packhorse.drivers.linux.counters import UsageCounters
from packhorse.model.parts import Command, Part

CANNOT_START = 127

StatusCallback = Callable[[str], None]  # says what is being done, for `status`


class CannotStartError(Exception):
    """The message says why. With `displaced`, the fault is the machine's, and the task should go elsewhere."""

    def __init__(self, message: str, *, displaced: bool = False) -> None:
        super().__init__(message)
        self.displaced = displaced


class PartExit(NamedTuple):
    code: int | None  # None if nobody saw how it ended
    out_of_memory: bool = False
    detail: str = ""
    with_the_rest: bool = False  # what ended it will end every part, and is no fault of the task
    displaced: bool = False  # its machine could not set it up
    unobserved: bool = False  # it ended with nobody watching, and is not known to have been killed


class DnsConfig(NamedTuple):
    """How a namespace's containers find its jobs."""

    servers: list[str]
    search: list[str]
    hosts: dict[str, str]  # name: address


class Output(NamedTuple):
    data: bytes
    is_error: bool = False


class CommandSession(Protocol):
    """A command that runs beside a part. Its methods raise OSError."""

    async def read(self) -> Output | None:
        """None at the end."""

    async def write(self, data: bytes) -> None: ...

    async def end_input(self) -> None: ...

    async def resize(self, rows: int, columns: int) -> None: ...

    async def wait(self) -> int: ...

    async def close(self) -> None:
        """Kill it, if it still runs."""


class Sandbox(Protocol):
    """It may have been begun by an earlier agent."""

    # Called with why the attempt should get no traffic, and with an empty string once that is over.
    on_health_fault: StatusCallback

    def has_begun(self, part: Part) -> bool: ...

    async def resolve(self, tell: StatusCallback) -> dict[str, str]:
        """What the tags that are not pinned yet mean now."""

    async def fetch(self, tell: StatusCallback) -> None:
        """Its images. Like `resolve`, it may be cancelled."""

    async def start(self, part: Part, *, begun: bool) -> int | None:
        """Start the part, or if it has `begun`, only find it again. Returns its process id, or None if it has ended."""

    async def wait(self, part: Part) -> PartExit:
        """Until the part, and all that it spawned, is gone and its output is in the log. Call again on OSError."""

    def signal(self, part: Part, *, kill: bool) -> None: ...

    def read(self) -> UsageCounters | None:
        """Of all its parts together, without waiting. None if none of them can be read just now."""

    async def layer_bytes(self) -> int:
        """What its parts have written outside their scratch directory that goes when they do."""

    def apply_priority(self) -> None:
        """Give the parts that run its duty's standing. Those that start later take it then."""

    def addresses(self, port: str) -> list[tuple[str, int]]:
        """Where the named port may be listening, to be tried in order."""

    async def run_command(self, part: Part, command: Command, terminal: str | None) -> CommandSession:
        """As the part's user, with its variables and limits. `terminal` is a value for TERM, if it is to have one."""

    async def can_run_commands(self) -> bool:
        """False while a command beside a part would fail through no fault of the task."""

    async def close(self) -> None:
        """Kill whatever of it still runs, and remove the sandbox."""
