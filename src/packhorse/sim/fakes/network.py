"""Simulates the network between agents and masters, with lost, delayed and repeated messages.

Like a TCP connection, a link keeps its messages in order, and is dead once one is lost. Unlike TCP, it may deliver an
old message again, even after it has closed.
"""

import random
from collections.abc import Callable, Iterable
from functools import partial

from packhorse.formats.scenario.events import NetworkFaults
from packhorse.model.order import Desired
from packhorse.model.settings import Settings
from packhorse.sim.clock import VirtualClock
from packhorse.sim.fakes.links import FakeLinks
from packhorse.sim.fakes.master import FakeMaster
from packhorse.sim.fakes.shard import Message
from packhorse.sim.machines.machine import FakeMachine
from packhorse.supervisor.supervisor import StaleOrderError
from packhorse.wire.link import THIS_AGENT, Hello, Poll, Status

_LATEST_REPEAT_S = 60.0
_REDIAL_S = 0.25


class _Wire:
    """One connection. Either end may have closed it without the other's knowing."""

    def __init__(self, network: "FakeNetwork", machine: FakeMachine, links: FakeLinks, now_s: float) -> None:
        self._network = network
        self.machine = machine
        self.heard_s = now_s  # when the agent last got a message
        self.arrives_s = 0.0  # when the last message that was sent will arrive
        self.dead = False
        self.shard, self.link = links.accept(self)

    def send_down(self, message: Message) -> None:
        self._network.send(self, partial(self._network.arrive_at_agent, self, message), later=True)

    def send_up(self, message: Message) -> None:
        self._network.send(self, partial(self.shard.receive, self.link, message))

    def hang_up(self) -> None:
        self._network.note_hung_up(self)


class FakeNetwork:
    """All the connections, and what the agents do at their ends."""

    def __init__(
        self,
        clock: VirtualClock,
        settings: Settings,
        seed: int,
        masters: Iterable[FakeMaster],
        leader: Callable[[], FakeMaster | None],
    ) -> None:
        self._clock = clock
        self._settings = settings
        self._random = random.Random(seed)
        self._leader = leader
        self.faults = NetworkFaults()
        self.links = {master: FakeLinks(clock, master) for master in masters}
        self.blameless_until_s: dict[str, float] = {}  # for the machines whose only trouble is a fault of their shard
        self._agents_ends: dict[str, _Wire] = {}

    def is_sound(self, name: str) -> bool:
        """Return whether the machine has a connection on which nothing is lost or late."""
        wire = self._agents_ends.get(name)
        return wire is not None and not (wire.dead or self.faults.drop_percent or self.faults.delay_s)

    def dial(self, machines: Iterable[FakeMachine]) -> None:
        """Connect the machines that have no link. Without a leader, they try again at a takeover or the next poll."""
        leader = self._leader()
        for machine in machines:
            if leader and machine.can_talk and machine.spec.name not in self._agents_ends:
                wire = _Wire(self, machine, self.links[leader], self._clock.now_s)
                self._agents_ends[machine.spec.name] = wire
                wire.send_up(_hello(machine))

    def report(self, machine: FakeMachine) -> None:
        if wire := self._agents_ends.get(machine.spec.name):
            reports = machine.supervisor.take_reports()
            wire.send_up(Status(reports, machine.inventory(), *machine.supervisor.monitor.take_news()))
            self._maybe_repeat(partial(wire.shard.receive, wire.link, Status(reports)))

    def give_up_on_silence(self, machines: Iterable[FakeMachine]) -> None:
        """Have the agents that have missed two polls connect again."""
        overdue_s = self._clock.now_s - 2 * self._settings.poll_interval_s
        for wire in [each for each in self._agents_ends.values() if each.heard_s <= overdue_s]:
            self.close(wire.machine, tell_master=False)
        self.dial(machines)

    def close(self, machine: FakeMachine, *, tell_master: bool) -> None:
        """Close a link from the agent's end."""
        if wire := self._agents_ends.pop(machine.spec.name, None):
            if tell_master:
                self.blameless_until_s.pop(machine.spec.name, None)
                self.send(wire, partial(wire.shard.note_closed, wire.link))
            wire.dead = True

    def note_hung_up(self, wire: _Wire) -> None:
        if not wire.dead and self._agents_ends.get(wire.machine.spec.name) is wire:
            del self._agents_ends[wire.machine.spec.name]
            self._clock.after(_REDIAL_S, partial(self.dial, [wire.machine]))
        wire.dead = True

    def send(self, wire: _Wire, arrive: Callable[[], None], *, later: bool = False) -> None:
        faults, now_s = self.faults, self._clock.now_s
        if faults.drop_percent and self._random.uniform(0, 100) < faults.drop_percent:
            wire.dead = True
        if wire.dead:
            return
        wire.arrives_s = max(wire.arrives_s, now_s + faults.delay_s * self._random.random() ** 3)
        self._clock.at(wire.arrives_s, arrive) if later or wire.arrives_s > now_s else arrive()

    def arrive_at_agent(self, wire: _Wire, message: Message, *, repeat: bool = False) -> None:
        machine, own = wire.machine, self._agents_ends.get(wire.machine.spec.name)
        if own is wire and not repeat:
            wire.heard_s = self._clock.now_s
        if own is wire and isinstance(message, Poll):
            wire.send_up(_hello(machine) if message.hello else Status())
        elif isinstance(message, Desired) and (own is wire or (repeat and own)):
            self._maybe_repeat(partial(self.arrive_at_agent, wire, message, repeat=True))
            try:
                machine.apply_order(message)
            except StaleOrderError:
                self.close(machine, tell_master=True)
                self._clock.after(self._random.uniform(0.1, 3), partial(self.dial, [machine]))

    def _maybe_repeat(self, arrive: Callable[[], None]) -> None:
        """Sometimes deliver a message again, late enough that it cannot overtake the original."""
        if self.faults.repeat_percent and self._random.uniform(0, 100) < self.faults.repeat_percent:
            self._clock.after(self.faults.delay_s + self._random.uniform(0.001, _LATEST_REPEAT_S), arrive)


def _hello(machine: FakeMachine) -> Hello:
    reports = machine.supervisor.take_reports(everything=True)
    _, loans = machine.supervisor.monitor.take_news(everything=True)
    return Hello(machine.spec, reports, machine.inventory(), loans=loans, agent=THIS_AGENT)
