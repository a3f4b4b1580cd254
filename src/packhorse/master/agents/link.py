"""The leader's end of one agent's link: the greeting, and then reports, orders and requests."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import dataclass, field

import msgspec

from packhorse import background
from packhorse.control.machines.enrolment import check_claim
from packhorse.logbook import event
from packhorse.master.agents.directory import DirectoryPublisher
from packhorse.master.agents.news import events_of, poll_interval_s
from packhorse.master.agents.port_map import PortMapPublisher
from packhorse.master.agents.shards import ShardHandle
from packhorse.master.core.leader import Leader, LeaderUnavailableError
from packhorse.master.encoding import to_msgpack
from packhorse.master.shards.messages import Admit, Close, PollEvery
from packhorse.model.access import machine_subject
from packhorse.model.event import Disconnected, Event, RefusedError, StatusReported
from packhorse.model.order import Desired, Report
from packhorse.wire import link as wire

_CHALLENGE_S = 3.0
_CHALLENGE_LASTS_S = 45.0

log = logging.getLogger(__name__)


@dataclass
class LinkTable:
    """What all of a master's links share."""

    leader: Leader
    directory: DirectoryPublisher
    port_map: PortMapPublisher
    open: dict[ShardHandle, dict[int, "Link"]] = field(default_factory=dict)  # by number
    greeted: dict[str, "Link"] = field(default_factory=dict)  # by machine
    incompatible: dict[str, str] = field(default_factory=dict)  # by credential subject: the refusal that was logged

    def poll(self, *, hello: bool = False) -> bytes:
        """An agent is always told the usual interval, so its patience with the master stays the same."""
        settings, machines = self.leader.settings, len(self.leader.cell.machines)
        return wire.encode(wire.Poll(settings.poll_interval_s, settings.redial_within_s(machines), hello))


class Link:
    """One agent's connection, authenticated by the credential with this digest. A shard holds its socket."""

    def __init__(self, table: LinkTable, shard: ShardHandle, number: int, digest: str) -> None:
        self._table, self._leader = table, table.leader
        self._shard, self._number = shard, number
        self.digest = digest
        self.machine = self._incarnation = ""  # until the agent is greeted
        self._protocol = 0
        self._interval_s = 0.0
        self._challenged_s = self.heard_s = -math.inf
        self._unapplied: dict[int, Report] = {}  # reports that the cell failed to apply, by assignment id
        self.awaited: dict[int, asyncio.Future[wire.FromAgent | None]] = {}  # None if the link closes first
        table.open.setdefault(shard, {})[number] = self
        shard.instruct(Admit(number))

    @property
    def valid(self) -> bool:
        return self.digest in self._leader.cell.holders

    def send(self, message: bytes) -> None:
        self._shard.send(self._number, message)

    def post(self, message: wire.FromMaster) -> None:
        self.send(to_msgpack(message))

    def order(self, desired: Desired) -> None:
        if desired.whole or desired.run or desired.fetch:
            self._table.port_map.catch_up(self.send)
        self._shard.send(self._number, to_msgpack(desired), can_wait=desired.only_forgets)

    def received(self, message: bytes) -> None:
        try:
            if not self._protocol and (reason := wire.incompatibility(wire.version_in(message))):
                self._refuse_protocol(reason)
            else:
                self._take(wire.from_agent.decode(message))
        except msgspec.DecodeError as error:
            self._dismiss(f"the master cannot read this agent's message: {error}")
        except RefusedError as error:
            self._dismiss(str(error))
        except LeaderUnavailableError:
            if not self._protocol:  # Any other link is held or dropped as the term ends.
                self.closed()
        except Exception as error:
            background.report("greeting an agent", error)
            self.closed()  # The agent reconnects, and reports everything again.

    def answered_a_poll(self) -> None:
        """Call this once the cell has been told."""
        self.heard_s = time.monotonic()
        if self._unapplied:
            self._retry_reports()
        self._set_interval()

    def closed(self) -> None:
        if machine := self.drop():
            log.info("%s has disconnected", machine, extra=event("machine.disconnected", machine=machine))
            with contextlib.suppress(LeaderUnavailableError):
                self._tell(Disconnected(machine))

    def drop(self) -> str:
        """Close the connection without marking the machine disconnected. Return the machine, if this was its link."""
        if self._table.open.get(self._shard, {}).pop(self._number, None):
            self._shard.instruct(Close(self._number))
        while self.awaited:
            self.awaited.popitem()[1].set_result(None)
        return self._forget_greeting()

    def hold(self) -> None:
        """Keep the connection for the master's next term, if its agent can be asked to say hello again."""
        self._forget_greeting() if self._protocol >= wire.HELLO_AGAIN_PROTOCOL else self.drop()

    def resume(self, request: bytes) -> None:
        self._shard.instruct(Admit(self._number))
        self.send(request)

    def _forget_greeting(self) -> str:
        table, machine = self._table, self.machine
        self.machine, self._interval_s = "", 0.0
        table.directory.unsubscribe(self.send)
        table.port_map.unsubscribe(self.send)
        return machine if table.greeted.get(machine) is self and table.greeted.pop(machine) else ""

    def _take(self, message: wire.FromAgent) -> None:
        if isinstance(message, wire.Hello):
            self._greet(message)
        elif not (self._protocol and self.valid):
            self.closed()
        elif not self.machine:
            pass  # The link was held from the last term, and the next hello will have everything.
        elif isinstance(message, wire.Status):
            if self._unapplied:
                self._retry_reports()
            for each in events_of(self._leader.cell, self.machine, message):
                if not self._tell(each) and isinstance(each, StatusReported):
                    self._unapplied |= {report.id: report for report in each.reports}
            self.heard_s = time.monotonic()
            self._set_interval()
        elif answer := self.awaited.pop(message.request, None):
            answer.set_result(message)

    def _tell(self, agent_event: Event[object]) -> bool:
        """Apply an event, and return whether that succeeded.

        An unexpected exception loses the event, but not the link.
        """
        try:
            self._leader.tell(agent_event)
        except (RefusedError, LeaderUnavailableError):
            raise
        except Exception as error:
            background.report(f"taking in an agent's news ({type(agent_event).__name__})", error)
            return False
        return True

    def _retry_reports(self) -> None:
        """An agent sends each report only once, so those that have failed are tried again, one by one."""
        self._unapplied = {
            number: report
            for number, report in self._unapplied.items()
            if not self._tell(StatusReported(self.machine, [report]))
        }

    def _greet(self, hello: wire.Hello) -> None:
        name, table, cell = hello.machine.name, self._table, self._leader.cell
        if not self.valid or cell.holders[self.digest].subject != machine_subject(name):
            self._dismiss(f"this credential is not for the machine {name}")
            return
        earlier = table.greeted.get(name, self)
        if earlier is not self and earlier._incarnation != hello.incarnation:
            check_claim(cell, hello.machine)
            if not earlier._gives_way():
                self.closed()
                return
        news = events_of(cell, name, hello)
        self._leader.tell(next(news))
        table.incompatible.pop(machine_subject(name), None)
        if earlier is not self:
            earlier.drop()
        if not self.machine:
            log.debug("%s has connected", name, extra=event("machine.connected", machine=name))
        self.machine, self._incarnation, self._protocol = name, hello.incarnation, hello.agent.protocol
        table.greeted[name] = self
        for each in news:
            self._tell(each)
        if hello.wants_directory:
            table.directory.subscribe(self.send)
        if hello.port_map is not None:
            table.port_map.subscribe(self.send, hello.port_map)
        self.send(table.poll())
        self._set_interval()

    def _gives_way(self) -> bool:
        """Return whether this link should give way to another process that claims the same machine.

        The link is polled. If it answers, the other process is a clone, and is refused. If it stays silent, the machine
        has rebooted, and the link gives way.
        """
        waited_s = time.monotonic() - self._challenged_s
        if waited_s > _CHALLENGE_LASTS_S:
            self._challenged_s = time.monotonic()
            self.send(self._table.poll())
            return False
        if self.heard_s > self._challenged_s:
            self._challenged_s = -math.inf
            raise RefusedError(
                f"another agent is connected as {self.machine}, and this one is a copy of it; "
                "join with a new --dir and --name"
            )
        return waited_s > _CHALLENGE_S

    def _dismiss(self, reason: str) -> None:
        self.post(wire.Goodbye(reason))
        self.closed()

    def _refuse_protocol(self, reason: str) -> None:
        """Hang up without a goodbye, which would make the agent exit and leave its tasks unsupervised."""
        holder = self._leader.cell.holders.get(self.digest)
        if holder and self._table.incompatible.get(holder.subject) != reason:
            self._table.incompatible[holder.subject] = reason
            name = holder.subject.removeprefix(machine_subject(""))
            log.warning("%s is refused: %s", name, reason, extra=event("machine.incompatible", machine=name))
        self.post(wire.Incompatible(reason))
        self.closed()

    def _set_interval(self) -> None:
        if (interval_s := poll_interval_s(self._leader.cell, self.machine)) != self._interval_s:
            self._interval_s = interval_s
            self._shard.instruct(PollEvery(self._number, interval_s))
