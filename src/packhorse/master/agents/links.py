"""The master's ends of the agents' connections."""

import asyncio
import contextlib
import itertools
import logging
import math
import random
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec
from websockets.http11 import Request

from packhorse import background
from packhorse.control.machines.enrolment import check_claim
from packhorse.logbook import event
from packhorse.master.agents.after_restore import forgotten_results
from packhorse.master.agents.directory import DirectoryPublisher
from packhorse.master.agents.websocket import WebSocket
from packhorse.master.core.leader import Leader, LeaderUnavailableError
from packhorse.master.crypto.keys import Keys
from packhorse.master.encoding import to_msgpack
from packhorse.master.http.asgi import HttpError
from packhorse.master.http.authentication import admit
from packhorse.model.access import machine_subject
from packhorse.model.event import (
    Connected,
    Disconnected,
    Event,
    InventoryReported,
    RefusedError,
    StatusReported,
    UsageReported,
)
from packhorse.model.inventory import Inventory
from packhorse.model.machine import MachineState
from packhorse.model.order import Desired, Report
from packhorse.model.usage import Loans, Use
from packhorse.wire import link as wire
from packhorse.wire.tokens import digest

_ANSWER_S = 15.0
_CHALLENGE_S, _CHALLENGE_LASTS_S = 3.0, 45.0
_Answer = TypeVar("_Answer", wire.LogChunk, wire.ExecReply)

log = logging.getLogger(__name__)


class NoAnswerError(Exception):
    pass


class _Link:
    """One connection, from the holder of the credential with this digest. It is in `links` once it has said hello."""

    def __init__(
        self,
        socket: WebSocket,
        digest: str,
        leader: Leader,
        links: dict[str, "_Link"],
        directory: DirectoryPublisher,
        note_contact: Callable[[str], None],
        incompatible: dict[str, str],
    ) -> None:
        self._incompatible = incompatible
        self._directory, self._note_contact = directory, note_contact
        self._socket, self._digest, self._leader, self._links = socket, digest, leader, links
        self._machine = self._incarnation = ""
        self._challenged_s = -math.inf
        self._unsent: Desired | None = None
        self._untaken: dict[int, Report] = {}  # by assignment: reports that the cell has failed to take in
        self.awaited: dict[int, asyncio.Future[wire.FromAgent]] = {}
        self._posted_s = self._heard_s = -math.inf
        self._timer = asyncio.get_running_loop().call_later(_ANSWER_S, self.closed)

    @property
    def valid(self) -> bool:
        return self._digest in self._leader.cell.holders

    def post(self, message: wire.FromMaster) -> None:
        self._posted_s = time.monotonic()
        self._socket.send(to_msgpack(message))

    def order(self, desired: Desired) -> None:
        """Word that an agent may forget something is in no hurry, so it goes with the next message."""
        if self._unsent:
            desired.forget, self._unsent = self._unsent.forget + desired.forget, None
        if desired.whole or desired.run or desired.stop or desired.fetch or desired.discard:
            self.post(desired)
        else:
            self._unsent = desired

    def received(self, message: bytes) -> None:
        self._note_contact(self._digest)
        try:
            if not self._machine and (reason := wire.incompatibility(wire.version_in(message))):
                self._refuse_protocol(reason)
            else:
                self._take(wire.from_agent.decode(message))
        except msgspec.DecodeError as error:
            self._dismiss(f"the master cannot read this agent's message: {error}")
        except RefusedError as error:
            self._dismiss(str(error))
        except LeaderUnavailableError:
            self.closed()
        except Exception as error:
            background.report("greeting an agent", error)
            self.closed()  # it calls again, and says everything anew

    def closed(self) -> None:
        if self.drop():
            log.info("%s has disconnected", self._machine, extra=event("machine.disconnected", machine=self._machine))
            with contextlib.suppress(LeaderUnavailableError):
                self._tell(Disconnected(self._machine))

    def drop(self) -> bool:
        """Hang up without holding it against the machine. Returns whether this was the machine's link."""
        self._timer.cancel()
        self._socket.close()
        self._directory.unsubscribe(self._socket.send)
        return self._links.get(self._machine) is self and bool(self._links.pop(self._machine))

    def _take(self, message: wire.FromAgent) -> None:
        if isinstance(message, wire.Hello):
            self._greet(message)
        elif not (self._machine and self.valid):
            self.closed()
        elif isinstance(message, wire.Status):
            self._heard_s = time.monotonic()
            self._take_measures(message.uses, message.loans)  # first, since some may be of attempts that end now
            self._take_reports(message.reports)
            self._take_inventory(message.inventory)
        elif answer := self.awaited.pop(message.request, None):
            answer.set_result(message)

    def _tell(self, news: Event) -> bool:
        """Returns whether the cell took it in. A bug in that costs this piece of news, and not the link."""
        try:
            self._leader.tell(news)
        except (RefusedError, LeaderUnavailableError):
            raise
        except Exception as error:
            background.report(f"taking in an agent's news ({type(news).__name__})", error)
            return False
        return True

    def _take_reports(self, reports: list[Report]) -> None:
        """An agent sends each report once, so those that fail are tried again, one by one, with its next message."""
        self._untaken = {
            number: each
            for number, each in self._untaken.items()
            if not self._tell(StatusReported(self._machine, [each]))
        }
        if not self._tell(StatusReported(self._machine, reports)):
            self._untaken |= {each.id: each for each in reports}

    def _take_inventory(self, inventory: Inventory | None) -> None:
        if inventory:
            self._tell(InventoryReported(msgspec.structs.replace(inventory, machine=self._machine)))

    def _take_measures(self, uses: list[Use], loans: Loans | None) -> None:
        if uses or loans:
            self._tell(
                UsageReported(self._machine, uses, loans and msgspec.structs.replace(loans, machine=self._machine))
            )

    def _greet(self, hello: wire.Hello) -> None:
        name = hello.machine.name
        if not self.valid or self._leader.cell.holders[self._digest].subject != machine_subject(name):
            self._dismiss(f"this credential is not for the machine {name}")
            return
        earlier = self._links.get(name, self)
        if earlier is not self and earlier._incarnation != hello.incarnation:
            check_claim(self._leader.cell, hello.machine)
            if not earlier._yields():
                self.closed()
                return
        forgotten = forgotten_results(self._leader.cell, name, hello.reports)
        self._leader.tell(Connected(hello.machine, hello.reports + forgotten, hello.agent))
        self._incompatible.pop(machine_subject(name), None)
        if earlier is not self:
            earlier.drop()
        if not self._machine:
            log.debug("%s has connected", name, extra=event("machine.connected", machine=name))
        self._machine, self._incarnation, self._links[name] = name, hello.incarnation, self
        self._take_inventory(hello.inventory)
        self._take_measures([], hello.loans)
        if hello.wants_directory:
            self._directory.subscribe(self._socket.send)
        self._post_poll()
        # At random, so that machines that came together are not polled together.
        self._poll_in(random.uniform(0, self._leader.settings.poll_interval_s))

    def _yields(self) -> bool:
        """Another process claims its machine. That is a clone if this one answers, and else it has rebooted."""
        waited_s = time.monotonic() - self._challenged_s
        if waited_s > _CHALLENGE_LASTS_S:
            self._challenged_s = time.monotonic()
            self._post_poll()
            return False
        if self._heard_s > self._challenged_s:
            self._challenged_s = -math.inf
            raise RefusedError(
                f"another agent is connected as {self._machine}, and this one is a copy of it; "
                "join with a new --dir and --name"
            )
        return waited_s > _CHALLENGE_S

    def _post_poll(self) -> None:
        settings = self._leader.settings
        if self._unsent:
            self.post(self._unsent)
            self._unsent = None
        self.post(wire.Poll(settings.poll_interval_s, settings.redial_within_s(len(self._leader.cell.machines))))

    def _dismiss(self, reason: str) -> None:
        self.post(wire.Goodbye(reason))
        self.closed()

    def _refuse_protocol(self, reason: str) -> None:
        """Hang up without a goodbye, which would make the agent exit and leave its tasks unsupervised."""
        holder = self._leader.cell.holders.get(self._digest)
        if holder and self._incompatible.get(holder.subject) != reason:
            self._incompatible[holder.subject] = reason
            name = holder.subject.removeprefix(machine_subject(""))
            log.warning("%s is refused: %s", name, reason, extra=event("machine.incompatible", machine=name))
        self.post(wire.Incompatible(reason))
        self.closed()

    def _poll_in(self, delay_s: float) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._poll)

    def _poll(self) -> None:
        """An order that was answered has done a poll's work: each side knows that the other is there."""
        interval_s = self._leader.settings.poll_interval_s
        if not self._leader.leading:  # it is about to be dropped
            return
        quiet_s = time.monotonic() - min(self._posted_s, self._heard_s)
        if quiet_s < interval_s / 2:
            self._poll_in(interval_s - quiet_s)
        else:
            self._poll_in(interval_s)
            self._post_poll()


class Links:
    def __init__(
        self,
        leader: Leader,
        keys: Keys,
        leader_url: Callable[[], str],
        note_contact: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`note_contact` is given the digest of the credential with each call and each message, valid or not."""
        self._note_contact = note_contact
        self._leader, self._keys, self._leader_url, self.directory = (
            leader,
            keys,
            leader_url,
            DirectoryPublisher(leader),
        )
        self._links: dict[str, _Link] = {}
        self._incompatible: dict[str, str] = {}  # by credential subject: the refusal that has been logged already
        self._requests = itertools.count()

    def __contains__(self, machine: object) -> bool:
        return machine in self._links

    def __len__(self) -> int:
        return len(self._links)

    def welcome(self, socket: WebSocket, request: Request) -> _Link:
        authorization = "".join(request.headers.get_all("Authorization")[-1:])
        self._note_contact(digest(authorization.partition(" ")[2].strip()))
        if url := self._leader_url():
            raise HttpError(503, f"this is a standby, and the leader is {url}", leader_url=url)
        caller = admit(self._leader, request.path.partition("?")[0], authorization, secure=socket.secure, link=True)
        return _Link(
            socket, caller.digest, self._leader, self._links, self.directory, self._note_contact, self._incompatible
        )

    def deliver(self, messages: Mapping[str, Desired]) -> None:
        """A machine that is not connected misses nothing: it gets the whole set when it connects."""
        for machine, message in messages.items():
            if link := self._links.get(machine):
                link.order(self._keys.vault.opened(message))

    def close_revoked(self) -> None:
        for link in [link for link in self._links.values() if not link.valid]:
            link.closed()

    def drop_all(self) -> None:
        for link in list(self._links.values()):
            link.drop()

    async def ask(self, machine: str, build: Callable[[int], wire.FromMaster], kind: type[_Answer]) -> _Answer:
        """`build` makes the question, given its number."""
        link = self._links.get(machine)
        if link is None or self._leader.cell.machines[machine].state is not MachineState.READY:
            raise NoAnswerError(f"it is on {machine}, which is not connected")
        request = next(self._requests)
        link.awaited[request] = answer = asyncio.Future[wire.FromAgent]()
        link.post(build(request))
        await asyncio.wait([answer], timeout=_ANSWER_S)
        if not (answer.done() and isinstance(found := answer.result(), kind)):
            link.awaited.pop(request, None)
            raise NoAnswerError(f"{machine} did not answer")
        return found
