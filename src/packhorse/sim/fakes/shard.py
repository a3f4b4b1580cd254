"""A simulated link shard: the real logic of a shard on the virtual clock, in a process that can freeze."""

import math
from collections.abc import Callable
from functools import partial

from packhorse.master.shards.messages import Instruction, Instructions, News
from packhorse.master.shards.shard import STALLED_S, Shard, Sockets
from packhorse.sim.clock import VirtualClock
from packhorse.wire.link import FromAgent, FromMaster, Poll, Status

Message = FromAgent | FromMaster  # The simulator does not encode them.


class FakeShard:
    """It passes each piece of news to `tell` at once."""

    def __init__(self, clock: VirtualClock, sockets: Sockets[Message], tell: Callable[[News[Message]], None]) -> None:
        self._clock = clock
        self._tell = tell
        self._shard = Shard[Message](sockets, heartbeat=Status())
        self._alarm_s = self._frozen_at_s = math.inf
        self._inbox: list[Callable[[], None]] = []
        self._is_alive = True

    @property
    def is_frozen(self) -> bool:
        return self._frozen_at_s < math.inf

    @property
    def is_stalled(self) -> bool:
        return self._clock.now_s - self._frozen_at_s >= STALLED_S

    def open(self) -> int:
        return self._shard.open("", "", secure=True)

    def receive(self, link: int, message: Message) -> None:
        self._run(lambda: self._shard.receive(link, message, self._clock.now_s))

    def note_closed(self, link: int) -> None:
        self._run(partial(self._shard.note_closed, link))

    def obey(self, poll: Poll | None, steps: list[Instruction[Message]]) -> None:
        self._run(lambda: self._shard.obey(Instructions(poll, steps), self._clock.now_s))

    def freeze(self) -> None:
        self._frozen_at_s = min(self._frozen_at_s, self._clock.now_s)

    def thaw(self) -> None:
        self._frozen_at_s, inbox, self._inbox = math.inf, self._inbox, []
        for action in inbox:
            self._run(action)

    def kill(self) -> None:
        self._is_alive = False

    def _run(self, action: Callable[[], None]) -> None:
        if self.is_frozen:
            self._inbox.append(action)
        elif self._is_alive:
            action()
            if (news := self._shard.take_news(self._clock.now_s)).messages or news.heard or news.closed:
                self._tell(news)
            if self._shard.next_due_s < self._alarm_s:
                self._alarm_s = self._shard.next_due_s
                self._clock.at(self._alarm_s, partial(self._run, self._ring))

    def _ring(self) -> None:
        if self._alarm_s <= self._clock.now_s:
            self._alarm_s = math.inf
            self._shard.run_timers(self._clock.now_s)
