"""What a shard does with its links. It has no sockets and no clock, so the simulator runs it too."""

import math
from collections import deque
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import Generic, Protocol, TypeVar

from packhorse.master.shards.messages import Admit, Instructions, Message, News, Opened, PollEvery, Refuse, Send

PATIENCE_S = 5.0  # a shard that is silent for this long is killed
STALLED_S = 1.0  # while a shard is silent or behind by this long, no machine's silence counts
_LEADER_SILENT_S = 2.0
_FIRST_MESSAGE_S = 15.0
_MESSAGES_IN_A_BATCH = 500
_GOLDEN_RATIO = (5**0.5 - 1) / 2

_Sent = TypeVar("_Sent", contravariant=True)


class Sockets(Protocol[_Sent]):
    """The connections of a shard's links."""

    def admit(self, link: int) -> None: ...

    def refuse(self, refusal: Refuse) -> None: ...

    def send(self, link: int, messages: Sequence[_Sent]) -> None: ...

    def close(self, link: int) -> None: ...


class _Link(Generic[Message]):
    __slots__ = ("due_s", "heard_s", "interval_s", "sent_s", "unsent")

    def __init__(self) -> None:
        self.interval_s = 0.0  # between polls, once the leader has greeted the agent
        self.due_s = math.inf  # the time of the next poll, or before the greeting the deadline for a message
        self.sent_s = self.heard_s = -math.inf
        self.unsent: list[Message] = []


class Shard(Generic[Message]):
    """Some of a master's links.

    It keeps nothing that could be lost with it. An agent whose link closes connects again, reports everything, and
    gets all its orders.

    It polls only while it hears from a master that leads. Otherwise it would keep agents with a frozen leader, when
    they should look for the next one.
    """

    def __init__(self, sockets: Sockets[Message], heartbeat: Message) -> None:
        """`heartbeat` is what an agent says when it has nothing new."""
        self._sockets = sockets
        self._heartbeat = heartbeat
        self._links: dict[int, _Link[Message]] = {}
        self._last_link = 0
        self._timers: list[tuple[float, int]] = []  # a heap; an entry is outdated unless it matches its link's `due_s`
        self._poll: Message | None = None
        self._instructed_s = -math.inf
        self._news = News[Message]()
        self._untold_since_s = deque[float]()  # when each message in the news came

    @property
    def has_urgent_news(self) -> bool:
        return bool(self._news.messages or self._news.opened or self._news.closed)

    @property
    def next_due_s(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def take_news(self, now_s: float) -> News[Message]:
        news, self._news = self._news, News()
        if len(news.messages) > _MESSAGES_IN_A_BATCH:  # a link's end must not overtake its messages
            self._news.messages, self._news.closed = news.messages[_MESSAGES_IN_A_BATCH:], news.closed
            news.messages, news.closed = news.messages[:_MESSAGES_IN_A_BATCH], []
        for _ in news.messages:
            self._untold_since_s.popleft()
        news.behind = bool(self._untold_since_s) and now_s - self._untold_since_s[0] >= STALLED_S
        return news

    def open(self, path: str, authorization: str, *, secure: bool) -> int:
        """Ask the leader to admit a caller, and return the number of its link."""
        self._last_link += 1
        self._links[self._last_link] = _Link()
        self._news.opened.append(Opened(self._last_link, path, authorization, secure))
        return self._last_link

    def receive(self, number: int, message: Message, now_s: float) -> None:
        if link := self._links.get(number):
            link.heard_s = now_s
            if not link.interval_s:  # now it is the leader's turn, however long that takes
                link.due_s = math.inf
            if link.interval_s and message == self._heartbeat:
                self._news.heard.append(number)
            else:
                self._news.messages.append((number, message))
                self._untold_since_s.append(now_s)

    def note_closed(self, number: int) -> None:
        if self._links.pop(number, None):
            self._news.closed.append(number)

    def obey(self, instructions: Instructions[Message], now_s: float) -> None:
        self._poll, self._instructed_s = instructions.poll, now_s
        for step in instructions.steps:
            if isinstance(step, Send):
                for number in step.links:
                    if link := self._links.get(number):
                        link.unsent.append(step.message)
                        if not step.can_wait:
                            self._flush(number, link, now_s)
            elif (link := self._links.get(step.link)) is None:
                continue
            elif isinstance(step, PollEvery):
                # Agents that connect together must not be polled together, so the first polls are spread evenly.
                first_s = step.interval_s * (1 if link.interval_s else step.link * _GOLDEN_RATIO % 1)
                self._set_timer(step.link, link, min(now_s + first_s, link.due_s))
                link.interval_s = step.interval_s
            elif isinstance(step, Admit):
                link.interval_s, link.unsent = 0.0, []
                self._set_timer(step.link, link, now_s + _FIRST_MESSAGE_S)
                self._sockets.admit(step.link)
            elif isinstance(step, Refuse):
                del self._links[step.link]
                self._sockets.refuse(step)
            else:
                del self._links[step.link]
                self._sockets.close(step.link)

    def run_timers(self, now_s: float) -> None:
        """Poll the agents that are due, and close the links on which nothing has come in time."""
        poll = self._poll if now_s - self._instructed_s <= _LEADER_SILENT_S else None
        while self.next_due_s <= now_s:
            due_s, number = heappop(self._timers)
            if (link := self._links.get(number)) is None or link.due_s != due_s:
                continue
            if not link.interval_s:
                self.note_closed(number)
                self._sockets.close(number)
            elif poll is None:
                self._set_timer(number, link, now_s + min(link.interval_s, _LEADER_SILENT_S))
            elif (quiet_s := now_s - min(link.sent_s, link.heard_s)) < link.interval_s / 2:
                # A recent order and its answer have already shown that both ends are alive.
                self._set_timer(number, link, now_s + link.interval_s - quiet_s)
            else:
                self._set_timer(number, link, now_s + link.interval_s)
                link.unsent.append(poll)
                self._flush(number, link, now_s)

    def _flush(self, number: int, link: _Link[Message], now_s: float) -> None:
        messages, link.unsent, link.sent_s = link.unsent, [], now_s
        self._sockets.send(number, messages)

    def _set_timer(self, number: int, link: _Link[Message], due_s: float) -> None:
        if due_s != link.due_s:
            link.due_s = due_s
            heappush(self._timers, (due_s, number))
