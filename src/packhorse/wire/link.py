"""Defines the messages between an agent and a master. They are MessagePack, on one WebSocket that the agent opens."""

import zlib

import msgspec
from msgspec import Struct, field

from packhorse import __version__
from packhorse.model.directory import Service
from packhorse.model.inventory import Inventory
from packhorse.model.job import JobKey
from packhorse.model.machine import AgentVersion, MachineSpec
from packhorse.model.network import Listeners, MachinePorts, NetworkPolicy
from packhorse.model.order import Desired, Report
from packhorse.model.parts import MAIN
from packhorse.model.usage import Loans, Use

# The version of the link protocol that this release speaks. Raise it by one in a release that sends anything which the
# previous release would fail on or would wrongly ignore: a new kind of message, a new enum value, a new meaning for a
# field, or a field that the receiver must act on. A new field that the receiver can safely ignore needs no new version.
#   1  The agent does not report its version.
#   2  Adds `Incompatible`, `PortMap`, `Poll.hello`, and orders that change the time limits, retries and checks of a
#      running task.
PROTOCOL = 2
HELLO_AGAIN_PROTOCOL = 2
# A master speaks every version from this one to PROTOCOL. Never raise it above the previous release's PROTOCOL, because
# masters are upgraded before agents.
OLDEST_PROTOCOL = 1
THIS_AGENT = AgentVersion(__version__, PROTOCOL)

JOIN_PATH = "/v1/agent/join"
LINK_PATH = "/v1/agent/link"
MAX_MESSAGE_BYTES = 64 * 2**20
MAX_LOG_CHUNK_BYTES = 2**20
EXEC_WAIT_S = 5.0  # the longest that an agent waits before it answers an exec request


class JoinRequest(Struct, frozen=True):
    """An agent's request to join the cell. The agent makes its own credential, and sends only the hash."""

    machine: str
    credential_sha256: str


class Hello(Struct, tag="hello"):
    """The agent's first message on every connection. It is sent again when the machine's spec changes."""

    machine: MachineSpec
    reports: list[Report]
    inventory: Inventory | None = field(default=None, name="holdings")
    wants_directory: bool = False
    incarnation: str = ""  # new each time that the agent starts
    loans: Loans | None = None
    agent: AgentVersion = AgentVersion()
    listeners: Listeners = ()
    # An agent that keeps a firewall asks for the port map. It gives the digests of the buckets that it already has.
    port_map: dict[int, int] | None = None


class _VersionOnly(Struct):
    """The one field of a hello that keeps its name and shape in every version of the protocol."""

    agent: AgentVersion = AgentVersion()


class Status(Struct, tag="status", omit_defaults=True):
    """What has changed on a machine. The agent sends it when it has news, and in answer to a poll."""

    reports: list[Report] = []
    inventory: Inventory | None = field(default=None, name="holdings")
    uses: list[Use] = []
    loans: Loans | None = None
    listeners: Listeners | None = None


class LogChunk(Struct, tag="log"):
    """The agent's answer to `ReadLog`."""

    request: int
    offset: int = 0
    data: bytes = b""
    error: str = ""


class ExecReply(Struct, tag="exec_reply", omit_defaults=True):
    """The agent's answer to any `ExecRequest`."""

    request: int
    session: str = ""
    output: bytes = b""
    errors: bytes = b""
    code: int | None = None
    busy: bool = False
    error: str = ""


class Poll(Struct, tag="poll"):
    """The master's heartbeat, which the agent answers with a `Status`."""

    interval_s: float  # when to expect the next poll
    spread_s: float = 0.0  # if the link breaks, agents spread their reconnections over this time
    hello: bool = False  # the master has reloaded the cell, and the answer must be a `Hello`


class ReadLog(Struct, tag="read_log"):
    """A request for a range of one part's log. A negative offset counts from the end."""

    request: int
    assignment: int
    offset: int
    limit: int
    part: str = MAIN


class ExecOpen(Struct, tag="exec_open"):
    """A request to run a command inside a task. The reply names the new session."""

    request: int
    assignment: int
    part: str
    command: tuple[str, ...]
    terminal: str | None
    size: tuple[int, int] | None  # rows and columns


class ExecRead(Struct, tag="exec_read"):
    """A request for a command's new output, and for its exit code once it has ended."""

    request: int
    assignment: int
    session: str


class ExecWrite(Struct, tag="exec_write"):
    """Input for a command, the end of its input, or a new size for its terminal."""

    request: int
    assignment: int
    session: str
    data: bytes
    end: bool
    size: tuple[int, int] | None


class ExecClose(Struct, tag="exec_close"):
    """A request to kill a command and end its session."""

    request: int
    assignment: int
    session: str


class Directory(Struct, tag="directory"):
    """The jobs that have ports, for an agent that asked for them.

    The first message is whole, and the rest are changes.
    """

    whole: bool
    services: list[Service]
    removed: list[JobKey] = []


class PortMap(Struct, tag="port_map", kw_only=True, omit_defaults=True):
    """Who may connect to each task's ports, for an agent that keeps a firewall.

    The first message on a connection has what the agent's hello lacked. The rest have what has changed since. The
    entries are divided into buckets by `bucket_of`, so that a hello stays small in a cell of any size.
    """

    epoch: int  # it lets the agent ignore a deposed master
    policy: NetworkPolicy | None = None
    machines: list[MachinePorts] = []
    removed: list[str] = []
    whole: list[int] = []  # the buckets whose entries are all in `machines`
    digests: dict[int, int] = {}  # of the buckets that this message changes


class Goodbye(Struct, tag="goodbye"):
    """The master refuses this agent, and trying again would not help. The agent exits."""

    reason: str


class Incompatible(Struct, tag="incompatible"):
    """The master does not speak this agent's protocol. The agent keeps its tasks running, and keeps trying.

    Agents of any later version must be able to read this message, so its shape never changes.
    """

    reason: str


ExecRequest = ExecOpen | ExecRead | ExecWrite | ExecClose
FromAgent = Hello | Status | LogChunk | ExecReply
FromMaster = Desired | Poll | ReadLog | ExecRequest | Directory | PortMap | Goodbye | Incompatible

encode = msgspec.msgpack.Encoder().encode
from_agent: msgspec.msgpack.Decoder[FromAgent] = msgspec.msgpack.Decoder(FromAgent)
from_master: msgspec.msgpack.Decoder[FromMaster] = msgspec.msgpack.Decoder(FromMaster)


def bucket_of(machine: str) -> int:
    return zlib.crc32(machine.encode()) % 256


def version_in(hello: bytes) -> AgentVersion:
    """Read the agent's version from an encoded hello, even if the rest of the hello is in an unknown protocol."""
    return msgspec.msgpack.decode(hello, type=_VersionOnly).agent


def incompatibility(agent: AgentVersion) -> str:
    """Return why a master of this release cannot work with the agent and what to do, or "" if it can."""
    if OLDEST_PROTOCOL <= agent.protocol <= PROTOCOL:
        return ""
    fix = (
        "upgrade the masters, and the agent will connect by itself"
        if agent.protocol > PROTOCOL
        else "upgrade the agent"
    )
    return (
        f"the agent (Packhorse {agent.release or 'of an unknown release'}) speaks link protocol {agent.protocol}, but "
        f"the master (Packhorse {__version__}) speaks only protocols {OLDEST_PROTOCOL} to {PROTOCOL}; {fix}"
    )
