"""Fake agents for `sim agents`, which connect to a real master. Each has the real supervisor but runs no process."""

import asyncio
import gc
import hmac
import math
import random
import secrets
import time
from collections.abc import Callable, Sequence
from http.client import HTTPSConnection

import msgspec
from websockets.asyncio.client import ClientConnection
from websockets.asyncio.server import broadcast
from websockets.exceptions import InvalidStatus, WebSocketException

from packhorse.agent.enrolment import connection_to, enrol
from packhorse.agent.link import dial
from packhorse.agent.redial import Redial
from packhorse.agent.state import Identity
from packhorse.files import SetupError
from packhorse.master.processes.wakeups import wake_in_batches
from packhorse.model.machine import MachineSpec
from packhorse.model.order import Desired
from packhorse.supervisor.local_assignment import Checked, Exited, Started, Verb
from packhorse.supervisor.meter import Reading
from packhorse.supervisor.supervisor import StaleOrderError, Supervisor
from packhorse.wire import link as wire
from packhorse.wire.tokens import JoinToken, agents_context

_ENROLLING_AT_ONCE = 16
# All the agents share one core. With a real agent's timeouts, they would mistake their own delays for the master's.
_DIALLING_AT_ONCE, _TIMEOUT_FACTOR = 128, 2
_TIMER_GRAIN_S = 0.001
_PORT_MAP = wire.encode(wire.PortMap.__struct_config__.tag)


class _PortMapDigests(msgspec.Struct):
    """All that a fake agent reads of the port map. A whole fleet on one core has no time for the entries."""

    digests: dict[int, int] = {}


_DIGESTS_ONLY = msgspec.msgpack.Decoder(_PortMapDigests)


class FakeAgents:
    """A fleet of fake agents in one process. `on_change` gets the number that are connected, whenever one connects."""

    def __init__(self, urls: Sequence[str], token: JoinToken, on_change: Callable[[int], None]) -> None:
        self._urls = urls
        self._token = token
        self._on_change = on_change
        self._context = agents_context(token.authority_der, for_link=True)
        self._enrolling_context = agents_context(token.authority_der)
        self._enrolling = asyncio.Semaphore(_ENROLLING_AT_ONCE)
        self._dialling = asyncio.Semaphore(_DIALLING_AT_ONCE)
        self._idle_connections: dict[str, list[HTTPSConnection]] = {}
        self._connected = 0
        self._ever_connected = False

    async def serve(self, machines: Sequence[MachineSpec]) -> None:
        wake_in_batches()
        gc.set_threshold(50_000, 20, 100)  # a full collection would stop the whole fleet for seconds
        async with asyncio.TaskGroup() as tasks:
            for machine in machines:
                tasks.create_task(self._keep_linked(machine))

    async def _keep_linked(self, machine: MachineSpec) -> None:
        # The credential is derived instead of random, so that the same fleet can be started again.
        credential = "phm_" + hmac.new(self._token.secret.encode(), machine.name.encode(), "sha256").hexdigest()
        identity = Identity(machine=machine.name, credential=credential, authority_der=self._token.authority_der)
        agent, enrolled, redial = _FakeAgent(machine), False, Redial(self._urls)
        while url := redial.url:
            try:
                if not enrolled:
                    await self._enrol(url, identity)
                    enrolled = True
                async with self._dialling:
                    connection = await dial(url, credential, self._context, redial.dial_s)
                await self._serve_link(agent, redial, connection)
            except (OSError, WebSocketException, StaleOrderError) as error:
                enrolled &= not (isinstance(error, InvalidStatus) and error.response.status_code == 401)
                if not self._ever_connected and len(self._urls) == 1 and not isinstance(error, InvalidStatus):
                    raise SetupError(f"cannot reach the master at {url}: {error}") from error
                await asyncio.sleep(redial.failed(error))

    async def _enrol(self, url: str, identity: Identity) -> None:
        """Enrol over a small pool of reused connections, which halves the fleet's TLS handshakes."""
        async with self._enrolling:
            idle = self._idle_connections.setdefault(url, [])
            connection = idle.pop() if idle else connection_to(url, self._enrolling_context)
            await asyncio.to_thread(enrol, connection, self._token, identity)
            idle.append(connection)

    async def _serve_link(self, agent: "_FakeAgent", redial: Redial, connection: ClientConnection) -> None:
        self._connected, self._ever_connected = self._connected + 1, True
        self._on_change(self._connected)
        try:
            await agent.serve_link(redial, connection)
        finally:
            self._connected -= 1
            connection.transport.abort()


class _FakeAgent:
    def __init__(self, machine: MachineSpec) -> None:
        self._machine, self._supervisor = machine, Supervisor(machine)
        self._incarnation, self._step_due_s = secrets.token_hex(8), math.inf
        self._read_s, self._cpu_s = time.monotonic(), dict[int, float]()
        self._port_map: dict[int, int] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_s = self._give_up_s = math.inf

    async def serve_link(self, redial: Redial, connection: ClientConnection) -> None:
        supervisor = self._supervisor
        await connection.send(wire.encode(self._hello()))
        message = None
        try:
            while True:
                self._give_up_s = time.monotonic() + _TIMEOUT_FACTOR * redial.silence_timeout_s
                self._act(connection, must_answer=isinstance(message, wire.Poll))
                data = await connection.recv(decode=False)
                match message := (_DIGESTS_ONLY if _PORT_MAP in data[:16] else wire.from_master).decode(data):
                    case _PortMapDigests():
                        self._port_map |= message.digests
                    case Desired():
                        supervisor.apply_order(message, time.monotonic())
                        self._step_due_s = 0.0
                    case wire.Poll():
                        redial.polled(message)
                        if message.hello:
                            await connection.send(wire.encode(self._hello()))
                    case wire.ReadLog():
                        await connection.send(wire.encode(wire.LogChunk(message.request)))
                    case wire.Goodbye() | wire.Incompatible():
                        raise SetupError(message.reason)
        finally:
            self._set_alarm(connection, math.inf)

    def _hello(self) -> wire.Hello:
        supervisor = self._supervisor
        reports, (_, loans) = supervisor.take_reports(everything=True), supervisor.monitor.take_news(everything=True)
        hello = wire.Hello(self._machine, reports, incarnation=self._incarnation, loans=loans, agent=wire.THIS_AGENT)
        hello.port_map = self._port_map if self._machine.isolates else None
        return hello

    def _act(self, connection: ClientConnection, *, must_answer: bool = False) -> None:
        supervisor = self._supervisor
        if (measured := self._measure()) or self._step_due_s <= time.monotonic():
            self._perform_actions()
        if supervisor.has_reports or measured or must_answer:
            uses, loans = supervisor.monitor.take_news()
            broadcast([connection], wire.encode(wire.Status(supervisor.take_reports(), uses=uses, loans=loans)))
        # An alarm that fires early does no harm, and that costs less than moving the alarm for every message.
        if (due_s := min(self._step_due_s, self._give_up_s, supervisor.monitor.report_due_s)) < self._alarm_s:
            self._set_alarm(connection, due_s)

    def _set_alarm(self, connection: ClientConnection, at_s: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm, self._alarm_s = None, at_s
        if at_s < math.inf:
            in_s = at_s - time.monotonic() + _TIMER_GRAIN_S
            self._alarm = asyncio.get_running_loop().call_later(in_s, self._on_alarm, connection)

    def _on_alarm(self, connection: ClientConnection) -> None:
        self._alarm_s = math.inf
        connection.transport.abort() if time.monotonic() >= self._give_up_s else self._act(connection)

    def _measure(self) -> bool:
        """Take readings if a report is due. Each task uses a random third to two thirds of its request."""
        supervisor, now_s = self._supervisor, time.monotonic()
        if now_s < supervisor.monitor.report_due_s:
            return False
        readings, seconds, self._read_s = [], now_s - self._read_s, now_s
        for assignment in (each for each in supervisor.assignments.values() if each.launched):
            asked, share = assignment.template.resources, random.uniform(1 / 3, 2 / 3)
            cpu_s = self._cpu_s.get(assignment.id, 0) + seconds * share * asked.cpu_milli / 1000
            readings.append(Reading(assignment.id, assignment.progress.attempt, cpu_s, int(share * asked.memory_bytes)))
        self._cpu_s = {each.id: each.cpu_s for each in readings}
        supervisor.measure(readings, now_s)
        return supervisor.monitor.has_news

    def _perform_actions(self) -> None:
        """Tell the supervisor that each of its actions succeeded at once."""
        supervisor = self._supervisor
        now_s = time.monotonic()
        while actions := supervisor.step(now_s).actions:
            for verb, assignment in actions:
                if verb is Verb.START:
                    supervisor.observe(Started(assignment.id, assignment.progress.attempt, None), now_s)
                elif verb in (Verb.CHECK_HEALTH, Verb.CHECK_LIVENESS):
                    supervisor.observe(Checked(assignment.id, assignment.progress.attempt, verb), now_s)
                elif verb in (Verb.TERMINATE, Verb.KILL):
                    supervisor.observe(Exited(assignment.id, assignment.progress.attempt, 143), now_s)
        self._step_due_s = supervisor.next_step_s(now_s) or math.inf
