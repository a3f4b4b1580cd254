"""The master's ends of the agents' connections. Plain ASGI, since every report passes through here."""

import asyncio
import contextlib
import itertools
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from packhorse.control.liveness import machine_subject
from packhorse.master.leader import Leader, UnavailableError
from packhorse.model.event import Connected, Disconnected, Heard
from packhorse.model.machine import MachineState
from packhorse.model.order import Desired
from packhorse.wire import link as wire

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

_BACKLOG = 1000  # messages; an agent further behind is dropped, and gets the whole set when it returns
_ANSWER_S = 10.0

log = logging.getLogger(__name__)


class NoLogError(Exception):
    pass


class _Link:
    def __init__(self, send: Send, poll: wire.Poll) -> None:
        self._send, self._poll = send, poll
        self._backlog: asyncio.Queue[bytes] = asyncio.Queue(_BACKLOG)
        self.writing = asyncio.create_task(self._write())
        self.reading = asyncio.current_task()
        self.awaited: dict[int, asyncio.Future[wire.LogChunk]] = {}
        self._posted_s = self.heard_s = -math.inf
        self._arm(random.uniform(0, poll.interval_s))  # so that machines that came together are not polled together

    def post(self, message: wire.FromMaster) -> None:
        self._posted_s = time.monotonic()
        try:
            self._backlog.put_nowait(wire.encode(message))
        except asyncio.QueueFull:
            self.drop()

    def drop(self) -> None:
        self._timer.cancel()
        self.writing.cancel()
        if self.reading and self.reading is not asyncio.current_task():
            self.reading.cancel()
        self.reading = None

    def _arm(self, delay_s: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._ask_for_news)

    def _ask_for_news(self) -> None:
        """An order that was answered has done a poll's work: each side knows that the other is there."""
        quiet_s = time.monotonic() - min(self._posted_s, self.heard_s)
        if quiet_s < self._poll.interval_s / 2:
            self._arm(self._poll.interval_s - quiet_s)
        else:
            self._arm(self._poll.interval_s)
            self.post(self._poll)

    async def _write(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # the reader finds out too
            while True:
                await self._send({"type": "websocket.send", "bytes": await self._backlog.get()})


class Links:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._links: dict[str, _Link] = {}
        self._requests = itertools.count()

    def __contains__(self, machine: str) -> bool:
        return machine in self._links

    def deliver(self, messages: Mapping[str, Desired]) -> None:
        """A machine that is not connected misses nothing: it gets the whole set when it connects."""
        for machine, message in messages.items():
            if link := self._links.get(machine):
                link.post(message)

    def drop_all(self) -> None:
        """Hang up without holding it against the machines."""
        links, self._links = self._links, {}
        for link in links.values():
            link.drop()

    async def serve(self, digest: str, receive: Receive, send: Send) -> None:
        """Run one connection, from the holder of the credential with this digest."""
        await receive()
        await send({"type": "websocket.accept"})
        try:
            hello = await asyncio.wait_for(_next_message(receive), _ANSWER_S)
            if isinstance(hello, wire.Hello):
                await self._converse(hello, digest, receive, send)
        except msgspec.DecodeError as error:
            await _say_goodbye(send, f"the master cannot read this agent's message: {error}")
        except (UnavailableError, TimeoutError, asyncio.CancelledError):  # cancelled by `_Link.drop`
            pass

    async def _converse(self, hello: wire.Hello, digest: str, receive: Receive, send: Send) -> None:
        leader, name = self._leader, hello.machine.name
        subject = machine_subject(name)
        if leader.cell.credentials.get(subject) != digest:
            await _say_goodbye(send, f"this credential is not for the machine {name}")
            return
        leader.tell(Connected(hello.machine, hello.reports))
        if earlier := self._links.get(name):
            earlier.drop()
        self._links[name] = link = _Link(send, wire.Poll(leader.settings.poll_interval_s))
        try:
            while (message := await _next_message(receive)) and leader.cell.credentials[subject] == digest:
                if isinstance(message, wire.Status):
                    link.heard_s = time.monotonic()
                    leader.tell(Heard(name, message.reports))
                elif isinstance(message, wire.LogChunk) and (answer := link.awaited.pop(message.request, None)):
                    answer.set_result(message)
        finally:
            link.drop()
            if self._links.get(name) is link:
                del self._links[name]
                log.info("%s has disconnected", name)
                leader.tell(Disconnected(name))

    async def read_log(self, machine: str, assignment: int, offset: int, limit: int) -> wire.LogChunk:
        link = self._links.get(machine)
        if link is None or self._leader.cell.machines[machine].state is not MachineState.READY:
            raise NoLogError(f"it is on {machine}, which is not connected")
        request = next(self._requests)
        link.awaited[request] = answer = asyncio.Future[wire.LogChunk]()
        link.post(wire.ReadLog(request, assignment, offset, limit))
        await asyncio.wait([answer], timeout=_ANSWER_S)
        if not answer.done():
            del link.awaited[request]
            raise NoLogError(f"{machine} did not answer")
        return answer.result()


async def _next_message(receive: Receive) -> wire.FromAgent | None:
    event = await receive()
    return wire.from_agent.decode(event.get("bytes") or b"") if event["type"] == "websocket.receive" else None


async def _say_goodbye(send: Send, reason: str) -> None:
    with contextlib.suppress(OSError):
        await send({"type": "websocket.send", "bytes": wire.encode(wire.Goodbye(reason))})
        await send({"type": "websocket.close"})
