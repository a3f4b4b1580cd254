"""The agent link: MessagePack over one WebSocket, which the agent opens."""

import msgspec
from msgspec import Struct

from packhorse.model.machine import MachineSpec
from packhorse.model.order import Desired, Report

JOIN_PATH = "/v1/agent/join"
LINK_PATH = "/v1/agent/link"
MAX_MESSAGE_BYTES = 64 * 2**20
MAX_LOG_CHUNK_BYTES = 2**20


class JoinRequest(Struct, frozen=True):
    """The agent makes its own credential, and the master only ever learns the hash."""

    machine: str
    credential_sha256: str


class Hello(Struct, tag="hello"):
    """The first message on every connection."""

    machine: MachineSpec
    reports: list[Report]


class Status(Struct, tag="status"):
    """Sent when there is news, and in answer to a poll."""

    reports: list[Report] = []


class LogChunk(Struct, tag="log"):
    request: int
    offset: int = 0
    data: bytes = b""
    error: str = ""


class Poll(Struct, tag="poll"):
    interval_s: float  # when to expect the next


class ReadLog(Struct, tag="read_log"):
    request: int
    assignment: int
    offset: int
    limit: int


class Goodbye(Struct, tag="goodbye"):
    """The master will not deal with this agent. Trying again would not help."""

    reason: str


FromAgent = Hello | Status | LogChunk
FromMaster = Desired | Poll | ReadLog | Goodbye

encode = msgspec.msgpack.Encoder().encode
from_agent: msgspec.msgpack.Decoder[FromAgent] = msgspec.msgpack.Decoder(FromAgent)
from_master: msgspec.msgpack.Decoder[FromMaster] = msgspec.msgpack.Decoder(FromMaster)
