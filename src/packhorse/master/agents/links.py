"""All the agents' links, as the leader sees them: it takes in the shards' news, and sends orders and requests."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from packhorse import background
from packhorse.cell.cell import Cell
from packhorse.control.transaction.slices import SLICE_S
from packhorse.master.agents.directory import DirectoryPublisher
from packhorse.master.agents.link import Link, LinkTable
from packhorse.master.agents.port_map import PortMapPublisher
from packhorse.master.agents.shards import ShardHandle, Shards
from packhorse.master.core.leader import Leader, LeaderUnavailableError
from packhorse.master.crypto.keys import Keys
from packhorse.master.http.asgi import HttpError
from packhorse.master.http.authentication import admit
from packhorse.master.processes.channel import HEARTBEAT_S
from packhorse.master.shards.messages import News, Opened, Refuse
from packhorse.master.shards.shard import STALLED_S
from packhorse.master.slicing import PAUSE_S
from packhorse.model.change import Change
from packhorse.model.event import Heard, LinksLost, RefusedError
from packhorse.model.machine import MachineState
from packhorse.model.order import Desired
from packhorse.wire import link as wire
from packhorse.wire.tokens import digest

_ANSWER_S = 15.0
_Answer = TypeVar("_Answer", wire.LogChunk, wire.ExecReply)


class NoAnswerError(RefusedError):
    """An agent could not answer a request. The message is a clause that says why."""


class Links:
    """The connected agents, by machine name. This is the leader's OrderSender."""

    def __init__(
        self,
        leader: Leader,
        keys: Keys,
        leader_url: Callable[[], str],
        note_contact: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`note_contact` gets the digest of the credential for each connection and message, even an invalid one."""
        self._note_contact = note_contact
        self._leader = leader
        self._keys = keys
        self._leader_url = leader_url
        self.directory = DirectoryPublisher(leader)
        self.shards = Shards(self)
        self._table = LinkTable(leader, self.directory, PortMapPublisher())
        self._links = self._table.greeted
        self._requests = itertools.count()
        # The batches that have yet to be taken in, each with the time when it came. Each turn takes one of its items.
        self._inbox = deque[tuple[float, Iterator[None]]]()
        self._held: set[ShardHandle] = set()

    def __contains__(self, machine: object) -> bool:
        return machine in self._links

    def __len__(self) -> int:
        return len(self._links)

    async def serve(self) -> None:
        while True:
            self.shards.send_heartbeats()
            await asyncio.sleep(HEARTBEAT_S)

    def is_stalled(self) -> bool:
        """Return whether news from agents is being held up inside the master."""
        return self.shards.is_stalled or (bool(self._inbox) and time.monotonic() - self._inbox[0][0] >= STALLED_S)

    # What the shards call.

    @property
    def poll(self) -> bytes | None:
        return self._table.poll() if self._leader.leading else None

    def take_news(self, shard: ShardHandle, news: News[bytes]) -> None:
        self._inbox.append((time.monotonic(), self._items(shard, news)))
        if len(self._inbox) == 1:
            self._take_a_slice()
        else:
            self._held.add(shard)
            shard.hold_news(True)

    def lose(self, shard: ShardHandle) -> None:
        machines = [machine for link in list(self._table.open.get(shard, {}).values()) if (machine := link.drop())]
        self._table.open.pop(shard, None)
        with contextlib.suppress(LeaderUnavailableError):
            self._leader.tell(LinksLost(machines))

    def _take_a_slice(self) -> None:
        ends_s = time.monotonic() + SLICE_S
        while self._inbox:
            if self._leader.is_full:
                asyncio.get_running_loop().call_later(PAUSE_S, self._take_a_slice)
                return
            with background.contained("taking in a shard's news"):
                for _ in self._inbox[0][1]:
                    if time.monotonic() >= ends_s or self._leader.is_full:
                        asyncio.get_running_loop().call_later(PAUSE_S, self._take_a_slice)
                        return
            self._inbox.popleft()
        while self._held:
            self._held.pop().hold_news(False)

    def _items(self, shard: ShardHandle, news: News[bytes]) -> Iterator[None]:
        for opened in news.opened:
            if not shard.is_gone:
                self._welcome(shard, opened)
                yield
        links = self._table.open.get(shard, {})
        for number, message in news.messages:
            if link := links.get(number):
                self._note_contact(link.digest)
                link.received(message)
                yield
        if news.heard and self._leader.leading:
            self._take_heartbeats([link for number in news.heard if (link := links.get(number)) and link.machine])
        for number in news.closed:
            if link := links.get(number):
                link.closed()
                yield

    def _welcome(self, shard: ShardHandle, opened: Opened) -> None:
        self._note_contact(digest(opened.authorization.partition(" ")[2].strip()))
        try:
            if url := self._leader_url():
                raise HttpError(503, f"this is a standby, and the leader is {url}", leader_url=url)
            caller = admit(self._leader, opened.path, opened.authorization, secure=opened.secure, link=True)
        except HttpError as refusal:
            shard.instruct(Refuse(opened.link, refusal.status, refusal.body.decode(), refusal.headers))
        else:
            Link(self._table, shard, opened.link, caller.digest)

    def _take_heartbeats(self, links: list[Link]) -> None:
        for link in links:
            self._note_contact(link.digest)
            if not link.valid:
                link.closed()
        with background.contained("taking in heartbeats"), contextlib.suppress(LeaderUnavailableError):
            self._leader.tell(Heard([link.machine for link in links if link.machine]))
            for link in links:
                if link.machine:
                    link.answered_a_poll()

    # What the leader calls.

    def begin_term(self) -> None:
        request = self._table.poll(hello=True)
        for link in self._all_links():
            link.resume(request)

    def prepare(self, cell: Cell, changes: list[Change]) -> None:
        self._table.port_map.prepare(cell, changes)

    def deliver(self, messages: Mapping[str, Desired]) -> None:
        """Send orders to the connected machines. Any other machine gets all its orders when it connects."""
        self._table.port_map.committed()
        for machine, message in messages.items():
            if link := self._links.get(machine):
                link.order(self._keys.vault.opened(message))

    def end_term(self) -> None:
        """Let the agents go if there may be another leader. A master that has its database to itself keeps them."""
        for link in self._all_links():
            link.drop() if self._leader.store.shared else link.hold()
        self._table.port_map.end_term()

    def _all_links(self) -> list[Link]:
        return [link for links in self._table.open.values() for link in links.values()]

    # What the API calls.

    def close_revoked(self) -> None:
        for link in [link for link in self._links.values() if not link.valid]:
            link.closed()

    async def ask(self, machine: str, build: Callable[[int], wire.FromMaster], kind: type[_Answer]) -> _Answer:
        """Send a request to a machine's agent, and return the answer. `build` makes the request from its id."""
        link = self._links.get(machine)
        if link is None or self._leader.cell.machines[machine].state is not MachineState.READY:
            raise NoAnswerError(lambda viewer: f"it is on {viewer.name(machine)}, which is not connected")
        request = next(self._requests)
        link.awaited[request] = answer = asyncio.Future[wire.FromAgent | None]()
        link.post(build(request))
        await asyncio.wait([answer], timeout=_ANSWER_S)
        if answer.done() and answer.result() is None:
            raise NoAnswerError(lambda viewer: f"the connection to {viewer.name(machine, 'its machine')} was lost")
        if not (answer.done() and isinstance(found := answer.result(), kind)):
            link.awaited.pop(request, None)
            raise NoAnswerError(lambda viewer: f"{viewer.name(machine, 'its machine')} did not answer")
        return found
