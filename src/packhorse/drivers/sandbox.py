"""Defines the interface of a driver: a sandbox for each attempt, in which parts are started and commands are run."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from packhorse.drivers.linux.counters import UsageCounters
from packhorse.model.parts import Command, Part

CANNOT_START = 127

StatusCallback = Callable[[str], None]  # takes a short description, which `packhorse status` shows


class CannotStartError(Exception):
    """An attempt cannot start. If `displaced` is set, the machine is at fault, and the task should be placed again."""

    def __init__(self, message: str, *, displaced: bool = False) -> None:
        super().__init__(message)
        self.displaced = displaced


class PartExit(NamedTuple):
    """How one part of an attempt ended."""

    code: int | None  # None if nobody saw how it ended
    out_of_memory: bool = False
    detail: str = ""
    with_the_rest: bool = False  # the cause, such as a stopping engine, ends the other parts too
    displaced: bool = False  # its machine could not set it up
    unobserved: bool = False  # it ended with nobody watching, and is not known to have been killed


class DnsConfig(NamedTuple):
    """The DNS settings with which a namespace's containers find its jobs."""

    servers: list[str]
    search: list[str]
    hosts: dict[str, str]  # name: address


class Output(NamedTuple):
    """A chunk of a command's standard output or standard error."""

    data: bytes
    is_error: bool = False


class CommandSession(Protocol):
    """A command that runs in a part's environment, for a check or for `exec`. Its methods raise OSError."""

    async def read(self) -> Output | None:
        """Return the next chunk of output, or None at the end."""

    async def write(self, data: bytes) -> None: ...

    async def end_input(self) -> None: ...

    async def resize(self, rows: int, columns: int) -> None: ...

    async def wait(self) -> int: ...

    async def close(self) -> None:
        """Kill the command if it is still running."""


class Sandbox(Protocol):
    """The processes or containers of one attempt. An earlier agent may already have started some of its parts."""

    # Called with the reason that the attempt should get no traffic, and with "" when that is over.
    on_health_fault: StatusCallback

    def has_begun(self, part: Part) -> bool: ...

    async def resolve(self, tell: StatusCallback) -> dict[str, str]:
        """Return a pin for each image tag that has none yet. The call may be cancelled."""

    async def fetch(self, tell: StatusCallback) -> None:
        """Pull the attempt's images. The call may be cancelled."""

    async def start(self, part: Part, *, begun: bool) -> int | None:
        """Start the part, or only find it if it has `begun`. Return its process id, or None if it has ended."""

    async def wait(self, part: Part) -> PartExit:
        """Wait until the part and its descendants are gone and its output is in the log.

        Call again after an OSError.
        """

    def signal(self, part: Part, *, kill: bool) -> None: ...

    def read(self) -> UsageCounters | None:
        """Return the usage of all parts together, without blocking, or None if no part can be read."""

    async def layer_bytes(self) -> int:
        """Return the size of what the parts have written outside the scratch directory that is deleted with them."""

    def apply_priority(self) -> None:
        """Apply the assignment's CPU weight, ceiling and priority to the running parts.

        Later parts get them at start.
        """

    def addresses(self, port: str) -> list[tuple[str, int]]:
        """Return the addresses at which the named port may be listening, in the order in which to try them."""

    async def run_command(self, part: Part, command: Command, terminal: str | None) -> CommandSession:
        """Run a command with the part's user, variables and limits. `terminal` is the TERM of its terminal, if any."""

    async def can_run_commands(self) -> bool:
        """Return False while a command would fail through no fault of the task."""

    async def close(self) -> None:
        """Kill everything that is still running, and remove the sandbox."""
