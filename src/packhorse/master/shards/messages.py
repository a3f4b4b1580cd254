"""What a shard and its leader tell each other. A link is named by a number that its shard never uses again.

What an agent sends and is sent is a `Message`, which the shard does not read.
"""

from typing import Generic, TypeVar

from msgspec import Struct

Message = TypeVar("Message")


class Opened(Struct, frozen=True, array_like=True):
    """A caller asks for a link. The leader answers with `Admit` or `Refuse`."""

    link: int
    path: str
    authorization: str
    secure: bool


class News(Struct, Generic[Message], array_like=True):
    """A batch for the leader, which takes the lists in this order."""

    opened: list[Opened] = []
    messages: list[tuple[int, Message]] = []
    heard: list[int] = []  # these links have answered a poll, and had nothing new to say
    closed: list[int] = []
    crowded: bool = False  # the shard has lately turned agents away
    behind: bool = False  # the leader takes messages more slowly than they come, so some have waited long


class _Instruction(Struct, array_like=True, tag=True):
    pass


class Admit(_Instruction):
    """Let the agent speak. Its link is closed unless it soon does."""

    link: int


class Refuse(_Instruction):
    """Answer the request for a link with an HTTP error."""

    link: int
    status: int
    body: str
    headers: dict[str, str]


class Send(_Instruction, Generic[Message]):
    """Send one message on some links."""

    links: list[int]
    message: Message
    can_wait: bool = False  # it goes with the next message or poll


class PollEvery(_Instruction):
    """Poll an agent this often from now on."""

    link: int
    interval_s: float


class Close(_Instruction):
    """Close a link once what it has been sent is written."""

    link: int


Instruction = Admit | Refuse | Send[Message] | PollEvery | Close


class Instructions(Struct, Generic[Message], array_like=True):
    """A batch for a shard. All the orders of one commit are in one batch, and an empty batch is a heartbeat."""

    poll: Message | None  # what to poll the agents with, or None while the master does not lead
    steps: list[Instruction[Message]] = []
