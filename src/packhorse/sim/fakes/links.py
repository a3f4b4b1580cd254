"""A simulated master's side of its links: its shards, and what its leader does with their news."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from packhorse.master.agents.news import events_of, poll_interval_s
from packhorse.master.shards.messages import Admit, Close, Instruction, News, PollEvery, Refuse, Send
from packhorse.master.shards.shard import PATIENCE_S
from packhorse.model import event as events
from packhorse.model.order import Desired
from packhorse.sim.clock import VirtualClock
from packhorse.sim.fakes.master import FakeMaster
from packhorse.sim.fakes.shard import FakeShard, Message
from packhorse.wire.link import Hello, Poll, Status

_SHARDS = 2


class Wire(Protocol):
    """The network between a shard and one agent."""

    def send_down(self, message: Message) -> None: ...

    def hang_up(self) -> None: ...


class _Sockets:
    """The links of one shard."""

    def __init__(self, clock: VirtualClock, tell: Callable[["_Sockets", News[Message]], None]) -> None:
        self.shard = FakeShard(clock, self, partial(tell, self))
        self.wires: dict[int, Wire] = {}
        self.machines: dict[int, str] = {}  # of the links that the leader has greeted

    def admit(self, link: int) -> None:
        pass

    def refuse(self, refusal: Refuse) -> None:
        self.close(refusal.link)

    def send(self, link: int, messages: Sequence[Message]) -> None:
        for message in messages:
            self.wires[link].send_down(message)

    def close(self, link: int) -> None:
        self.wires.pop(link).hang_up()


class FakeLinks:
    """It stands in for `master/agents/links.py`, without the credentials and the requests for logs."""

    def __init__(self, clock: VirtualClock, master: FakeMaster) -> None:
        self._clock = clock
        self._master = master
        self._shards = [self._new_shard() for _ in range(_SHARDS)]
        self._greeted: dict[str, tuple[_Sockets, int]] = {}
        self._intervals_s: dict[str, float] = {}
        self._accepted = 0

    @property
    def is_stalled(self) -> bool:
        return any(each.shard.is_stalled for each in self._shards)

    def accept(self, wire: Wire) -> tuple[FakeShard, int]:
        """Give a new connection to the next shard that runs, and return that shard and the link's number."""
        self._accepted += 1
        running = [each for each in self._shards if not each.shard.is_frozen]
        sockets = running[self._accepted % len(running)]
        sockets.wires[link := sockets.shard.open()] = wire
        self._instruct(sockets, Admit(link))
        return sockets.shard, link

    def send_heartbeats(self) -> None:
        for sockets in self._shards:
            self._instruct(sockets)

    def deliver(self, messages: Mapping[str, Desired]) -> None:
        for name, desired in messages.items():
            if name in self._greeted:
                sockets, link = self._greeted[name]
                self._instruct(sockets, Send([link], desired, can_wait=desired.only_forgets))

    def end_term(self, *, hold: bool) -> None:
        self._greeted = {}
        for sockets in self._shards:
            sockets.machines = {}
            self._instruct(sockets, *(Close(link) for link in sockets.wires if not hold))

    def begin_term(self) -> None:
        for sockets in self._shards:
            links = list(sockets.wires)
            self._instruct(sockets, *map(Admit, links), Send(links, Poll(0, hello=True)))

    def exit(self) -> None:
        """The master's process has ended, and its shards end with it."""
        self._greeted = {}
        for sockets in list(self._shards):
            self._replace(sockets)

    def kill_a_shard(self) -> list[str]:
        """Return the machines whose links it held."""
        machines = list(self._shards[0].machines.values())
        self._kill(self._shards[0])
        return machines

    def freeze_a_shard(self, duration_s: float) -> list[str]:
        """Return the machines whose links it holds."""
        sockets = self._shards[0]
        sockets.shard.freeze()
        end = (
            sockets.shard.thaw if duration_s < PATIENCE_S else partial(self._master.soon, partial(self._kill, sockets))
        )
        self._clock.after(min(duration_s, PATIENCE_S), end)
        return list(sockets.machines.values())

    def _new_shard(self) -> _Sockets:
        return _Sockets(self._clock, lambda *told: self._master.soon(partial(self._take_news, *told)))

    def _kill(self, sockets: _Sockets) -> None:
        if sockets in self._shards:
            self._master.tell(events.LinksLost(machines := list(sockets.machines.values())))
            for name in machines:
                del self._greeted[name]
            self._replace(sockets)

    def _replace(self, sockets: _Sockets) -> None:
        self._shards[self._shards.index(sockets)] = self._new_shard()
        sockets.shard.kill()
        for link in list(sockets.wires):
            sockets.close(link)

    def _instruct(self, sockets: _Sockets, *steps: Instruction[Message]) -> None:
        controller = self._master.controller
        sockets.shard.obey(Poll(controller.settings.poll_interval_s) if controller else None, list(steps))

    def _take_news(self, sockets: _Sockets, news: News[Message]) -> None:
        if not (self._master.controller and sockets in self._shards):
            return
        for link, message in news.messages:
            if isinstance(message, Hello):
                self._greet(sockets, link, message.machine.name)
            if (name := sockets.machines.get(link)) and isinstance(message, Hello | Status):
                for each in events_of(self._master.controller.cell, name, message):
                    self._master.tell(each)
                self._set_interval(name)
        if heard := [sockets.machines[link] for link in news.heard if link in sockets.machines]:
            self._master.tell(events.Heard(heard))
            for name in heard:
                self._set_interval(name)
        for name in filter(None, (sockets.machines.pop(link, None) for link in news.closed)):
            del self._greeted[name]
            self._master.tell(events.Disconnected(name))

    def _greet(self, sockets: _Sockets, link: int, name: str) -> None:
        theirs, earlier = self._greeted.get(name, (sockets, link))
        self._greeted[name], sockets.machines[link], self._intervals_s[name] = (sockets, link), name, 0.0
        if (theirs, earlier) != (sockets, link):
            del theirs.machines[earlier]
            self._instruct(theirs, Close(earlier))

    def _set_interval(self, name: str) -> None:
        assert self._master.controller, "only a leader takes news"
        if (interval_s := poll_interval_s(self._master.controller.cell, name)) != self._intervals_s[name]:
            sockets, link = self._greeted[name]
            self._intervals_s[name] = interval_s
            self._instruct(sockets, PollEvery(link, interval_s))
