"""Keeps one connection to the master, over which the agent receives orders and sends reports and logs."""

import asyncio
import contextlib
import logging
import secrets
import ssl
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from packhorse import background
from packhorse.agent.enrolment import connection_to, enrol
from packhorse.agent.firewall.firewall import Firewall
from packhorse.agent.redial import Redial
from packhorse.agent.runner import Runner
from packhorse.agent.sessions import ExecSessions
from packhorse.agent.state import AgentState, Identity
from packhorse.files import SetupError
from packhorse.logbook import event
from packhorse.model.machine import MachineSpec
from packhorse.model.network import Listener
from packhorse.model.order import Desired
from packhorse.supervisor.supervisor import StaleOrderError
from packhorse.wire import link as wire
from packhorse.wire.api import ErrorReply
from packhorse.wire.tokens import JoinToken, agents_context

_STALE_PAUSE_S = 3.0

log = logging.getLogger(__name__)


class IncompatibleMasterError(Exception):
    """The master does not speak this agent's protocol. Another master may, or this one may be upgraded."""


def dial(url: str, credential: str, context: ssl.SSLContext, within_s: float) -> connect:
    return connect(
        url.replace("https://", "wss://", 1) + wire.LINK_PATH,
        ssl=context,
        additional_headers={"Authorization": f"Bearer {credential}"},
        proxy=None,
        compression=None,
        ping_interval=None,  # the master polls
        max_size=wire.MAX_MESSAGE_BYTES,
        open_timeout=within_s,
        close_timeout=1,
    )


def _drop_on_failure(connection: ClientConnection, task: asyncio.Future[None]) -> None:
    if not task.cancelled() and task.exception():
        connection.transport.abort()


class Link:
    """The agent's end of the connection. It reconnects until the agent stops, or the master refuses it for good."""

    def __init__(
        self,
        machine: MachineSpec,
        runner: Runner,
        state: AgentState,
        identity: Identity,
        token: JoinToken | None,
        on_directory: Callable[[wire.Directory], None] | None = None,
        firewall: Firewall | None = None,
    ) -> None:
        self._firewall = firewall
        self._reported_listeners: tuple[Listener, ...] = ()
        self._on_directory = on_directory
        self._sessions = ExecSessions(runner.attempts)
        self._described = False
        self._machine = machine
        self._runner = runner
        self._state = state
        self._identity = identity
        self._token = token
        self._context = agents_context(identity.authority_der, for_link=True)
        self._incarnation = secrets.token_hex(8)
        self._last_errors = dict[str, str]()

    async def serve(self, urls: Sequence[str]) -> None:
        redial = Redial(urls)
        while url := redial.url:
            try:
                await self._enrol(url)
                async with dial(url, self._identity.credential, self._context, redial.dial_s) as connection:
                    await self._serve_connection(redial, connection)
            except (
                OSError,
                WebSocketException,
                StaleOrderError,
                IncompatibleMasterError,
                msgspec.DecodeError,
            ) as error:
                self._handle_failure(url, error)
                await asyncio.sleep(redial.failed(error) + _STALE_PAUSE_S * isinstance(error, StaleOrderError))

    def describe(self, machine: MachineSpec) -> None:
        """Send the master a new hello with this spec."""
        self._machine, self._described = machine, False
        self._runner.news.set()

    async def _enrol(self, url: str) -> None:
        if self._token and not self._identity.enrolled:
            with contextlib.closing(connection_to(url, agents_context(self._identity.authority_der))) as connection:
                await asyncio.to_thread(enrol, connection, self._token, self._identity)
            self._identity = msgspec.structs.replace(self._identity, enrolled=True)
            self._state.save_identity(self._identity)

    def _handle_failure(self, url: str, error: Exception) -> None:
        """Raise SetupError if trying again cannot help. Otherwise log the failure, unless it repeats the last one."""
        problem = str(error) or "it has gone quiet"
        if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
            raise SetupError(
                f"the master no longer accepts this machine's credential; it was revoked, the cell was restored "
                f"from an earlier backup, or another agent has joined as {self._machine.name}. "
                "Stop its tasks with --stop-tasks, and join with a new --dir"
            )
        if isinstance(error, ssl.SSLCertVerificationError):
            problem = f"its certificate is not from the cell that the join token names ({error.verify_message})"
            if not self._identity.enrolled:
                raise SetupError(f"{url}: {problem}; check --join and --token-file")
        if isinstance(error, InvalidStatus):
            with contextlib.suppress(msgspec.DecodeError):
                problem = msgspec.json.decode(error.response.body, type=ErrorReply).error
        if problem != self._last_errors.get(url):
            log.warning(
                "no link to the master at %s: %s. Tasks keep running; trying again.",
                url,
                problem,
                extra=event("link.down", url=url),
            )
        self._last_errors[url] = problem

    async def _serve_connection(self, redial: Redial, connection: ClientConnection) -> None:
        self.describe(self._machine)
        talking = {reporting := background.start("reporting to the master", self._report(connection))}
        # A link whose reporting has failed would look healthy to both ends, so it is dropped and opened again.
        reporting.add_done_callback(partial(_drop_on_failure, connection))
        try:
            while True:
                async with asyncio.timeout(redial.silence_timeout_s):
                    message = wire.from_master.decode(await connection.recv(decode=False))
                match message:
                    case Desired():
                        await self._runner.recover(message)
                        self._runner.apply_order(message)
                        if message.whole:
                            log.info(
                                "%s is in the cell at %s",
                                self._machine.name,
                                redial.url,
                                extra=event("link.up", url=redial.url, epoch=message.epoch),
                            )
                            self._last_errors.clear()
                    case wire.Poll():
                        redial.polled(message)
                        self._described &= not message.hello
                        self._runner.news.set()
                    case wire.ReadLog():
                        await connection.send(wire.encode(self._log_chunk(message)))
                    case wire.Directory() if self._on_directory:
                        self._on_directory(message)
                    case wire.PortMap() if self._firewall and message.epoch >= self._runner.supervisor.fence[0]:
                        self._firewall.take(message)
                    case wire.ExecOpen() | wire.ExecRead() | wire.ExecWrite() | wire.ExecClose():
                        talking.add(
                            task := background.start("answering for a command", self._answer(connection, message))
                        )
                        task.add_done_callback(talking.discard)
                    case wire.Goodbye():
                        raise SetupError(message.reason)
                    case wire.Incompatible():
                        raise IncompatibleMasterError(message.reason)
        finally:
            for task in talking:
                task.cancel()
            await asyncio.gather(*talking, return_exceptions=True)

    async def _answer(self, connection: ClientConnection, asked: wire.ExecRequest) -> None:
        with contextlib.suppress(WebSocketException):
            await connection.send(wire.encode(await self._sessions.answer(asked)))

    async def _report(self, connection: ClientConnection) -> None:
        """Send news as it arises. Reports that are lost with a connection need no retry, as the next hello has them."""
        with contextlib.suppress(WebSocketException):
            while await self._runner.news.wait():
                self._runner.news.clear()
                await connection.send(wire.encode(self._news()))

    def _news(self) -> wire.Hello | wire.Status:
        housekeeping = self._runner.housekeeping
        first = not self._described
        self._described = True
        reports = self._runner.supervisor.take_reports(everything=first)
        reports += self._runner.recovery.take_reports(everything=first)
        inventory = housekeeping.inventory if first or housekeeping.has_news else None
        housekeeping.has_news = False
        uses, loans = self._runner.supervisor.monitor.take_news(everything=first)
        reported, listeners = self._reported_listeners, self._firewall.listeners if self._firewall else ()
        self._reported_listeners = listeners
        if first:
            wants_directory = self._on_directory is not None
            held = self._firewall.port_map.digests if self._firewall else None
            return wire.Hello(
                self._machine,
                reports,
                inventory,
                wants_directory,
                self._incarnation,
                loans,
                wire.THIS_AGENT,
                listeners,
                held,
            )
        return wire.Status(reports, inventory, uses, loans, None if listeners == reported else listeners)

    def _log_chunk(self, asked: wire.ReadLog) -> wire.LogChunk:
        try:
            limit = min(asked.limit, wire.MAX_LOG_CHUNK_BYTES)
            return wire.LogChunk(
                asked.request, *self._runner.read_log(asked.assignment, asked.part, asked.offset, limit)
            )
        except OSError as error:
            gone = isinstance(error, FileNotFoundError)
            return wire.LogChunk(asked.request, error="it is no longer kept" if gone else str(error))
