"""Assembles a master from its parts, and runs it."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import uvloop

from packhorse import background
from packhorse.control.warmup import warm_up
from packhorse.files import allow_many_files, claim_directory
from packhorse.logbook import event
from packhorse.master.agents.links import Links
from packhorse.master.agents.open_commands import OpenCommands
from packhorse.master.core.databases import Database, chosen, opened, remember
from packhorse.master.core.garbage_collection import collect_garbage, tune_collector
from packhorse.master.core.leader import Leader
from packhorse.master.core.redo import RedoingStore
from packhorse.master.crypto.authority import Authority
from packhorse.master.crypto.keys import Keys
from packhorse.master.ha.leader_proxy import LeaderProxy
from packhorse.master.ha.leadership import Leadership
from packhorse.master.ha.peers import Peers
from packhorse.master.history.outbox import Outbox
from packhorse.master.history.replay_runner import ReplayRunner
from packhorse.master.history.retention import Retention, RetentionPolicy
from packhorse.master.history.webhook_sender import WebhookSender
from packhorse.master.http.asgi import App
from packhorse.master.http.authentication import Authenticator
from packhorse.master.http.limits import RequestLimits
from packhorse.master.http.load_signal import LoadSignal
from packhorse.master.http.refusals import Refusals
from packhorse.master.http.sign_in_links import SignInLinks
from packhorse.master.overview.overview import Overview
from packhorse.master.processes.counts import ProcessCounts
from packhorse.master.server.app import build_app
from packhorse.master.server.listeners import Address, ApiServer, Certificate, bind
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.store.roster import Roster
from packhorse.store.store import Store
from packhorse.web.site import DashboardSite
from packhorse.wire.addresses import address_towards
from packhorse.wire.tokens import pinned_context

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MasterOptions:
    """The options of `packhorse master`."""

    directory: Path
    listen: Address
    plain: Address | None = None
    advertise: Sequence[str] = ()
    database: Database | None = None
    settings: Settings
    requests_per_second: int
    certificate_life_s: float
    retention: RetentionPolicy | None = None
    shards: int | None = None


def run_master(options: MasterOptions) -> None:
    """Run a master until SIGINT or SIGTERM."""
    home = options.directory.resolve()
    with contextlib.ExitStack() as stack:
        stack.enter_context(claim_directory(home, "master"))
        engine = stack.enter_context(opened(database := chosen(home, options.database), exclusively=True))
        store = Store(engine) if isinstance(database, Path) else RedoingStore(engine)
        policies = Policies()
        warm_up(options.settings, policies)
        allow_many_files()
        tune_collector()
        sys.setswitchinterval(0.001)  # The committing thread needs the GIL often, and only briefly.
        # The sockets open last. Until then, a client is refused at once and tries another master.
        secure = stack.enter_context(bind(options.listen))
        plain = stack.enter_context(bind(options.plain, loopback_only=True)) if options.plain else None
        uvloop.run(_Master(home, options, Leader(store, options.settings, policies), secure, plain).run())


class _Master:
    def __init__(
        self, home: Path, options: MasterOptions, leader: Leader, secure: socket.socket, plain: socket.socket | None
    ) -> None:
        self._home = home
        self._options = options
        self._leader = leader
        self._secure = secure
        self._plain = plain
        self._hosts = [*options.advertise, _own_host(options, secure)]
        self._keys = Keys(home)
        url = f"https://{Address(self._hosts[0], secure.getsockname()[1])}"
        self._peers = Peers(url, self._keys, Roster(leader.store.engine))
        self._leadership = Leadership(leader, self._keys, self._peers)
        self._links = Links(leader, self._keys, lambda: self._leadership.leader_url, self._leadership.note_contact)
        leader.is_stalled = self._links.is_stalled
        self._counts = ProcessCounts(
            len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, options.shards
        )
        self._open_commands = OpenCommands(leader, self._links)
        self._refusals = Refusals(leader)
        self._outbox = Outbox(leader)
        self._load_signal = LoadSignal()
        self._webhook_sender = WebhookSender(leader, self._outbox, self._keys)
        self._overview = Overview(leader)
        self._plain_url = f"http://{Address(*plain.getsockname()[:2])}" if plain else None

    async def run(self) -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        asyncio.get_running_loop().set_exception_handler(background.report_for_the_loop)
        essential = {"leading or standing by": self._leadership.serve(self._links), "serving the API": self._serve()}
        restartable = {
            "telling agents where services are": self._links.directory.serve,
            "serving links": self._links.shards.local.server.serve,
            "sending heartbeats to shards": self._links.serve,
            "keeping a writer process": self._keep_a_writer,
            "collecting garbage": collect_garbage,
            "looking after webhooks": self._webhook_sender.serve,
            "tending the history": Retention(self._leader, self._options.retention).serve,
            "keeping the dashboard's timeline": self._overview.timeline.serve,
            "watching open commands": self._open_commands.serve,
            "counting refused requests": self._refusals.serve,
            "measuring the master's load": self._load_signal.serve,
        }
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(background.essential(*each)) for each in essential.items()]
            running += [tasks.create_task(background.restarting(*each)) for each in restartable.items()]
            await stopping.wait()
            for task in running:
                task.cancel()

    def _shards_wanted(self) -> int:
        cell = self._leadership.known_cell
        return self._counts.shards(len(cell.machines) if cell else 0)

    async def _keep_a_writer(self) -> None:
        if self._counts.allows_a_writer:
            database = chosen(self._home, self._options.database)
            await self._leader.committer.keep_a_process(database, lambda: self._shards_wanted() > 0)

    async def _keep_shards(self, certificate: Path) -> None:
        """Add shards as the cell grows. None is taken away, since its agents would have to connect again."""
        async with asyncio.TaskGroup() as shards:
            started = 0
            while True:
                while started < self._shards_wanted():
                    shards.create_task(self._links.shards.keep_a_process(certificate))
                    started += 1
                await asyncio.sleep(0.25)

    async def _serve(self) -> None:
        await self._leadership.ready.wait()
        remember(self._home, chosen(self._home, self._options.database))
        assert self._keys.contents, "a master that is ready has the keyring"
        authority = Authority(self._keys.contents.authority)
        options = self._options
        certificate = Certificate(authority, self._hosts, options.certificate_life_s, self._home / "server.pem")
        self._leader.metrics.watch_certificate(certificate.path)
        app = DashboardSite(self._app(authority))
        tls_server = ApiServer(app, self._links.shards, certificate)
        plain_server = ApiServer(app, self._links.shards, None)
        self._leader.is_crowded = tls_server.is_crowded
        keeping = asyncio.create_task(
            background.restarting("keeping shards", lambda: self._keep_shards(certificate.path))
        )
        serving = [asyncio.create_task(tls_server.serve_tls(self._secure))]
        log.info(
            "serving at %s; client.toml and join-token are in %s",
            self._peers.url,
            self._home,
            extra=event("master.serving", url=self._peers.url),
        )
        if self._plain:
            serving.append(asyncio.create_task(plain_server.serve([self._plain])))
            url = f"http://{Address(*self._plain.getsockname()[:2])}"
            log.info("serving plain HTTP at %s", url, extra=event("master.serving", url=url))
        try:
            while True:
                self._keys.write_files(self._peers.urls)
                if ended := (await asyncio.wait(serving, timeout=0.25))[0]:
                    return ended.pop().result()
        finally:
            keeping.cancel()
            for server in (tls_server, plain_server):
                # Exit at once. Every acknowledged change is durable, and an idle client could keep a connection open
                # forever.
                server.should_exit = server.force_exit = True
            await asyncio.wait(serving, timeout=1)

    def _app(self, authority: Authority) -> App:
        leader = self._leader
        limits = RequestLimits(self._options.requests_per_second)
        leader.has_queued_requests = limits.fair_queue.is_busy
        verifier = ReplayRunner(leader, chosen(self._home, self._options.database))
        history_services = {"outbox": self._outbox, "webhook_sender": self._webhook_sender, "verifier": verifier}
        sign_in_links = SignInLinks(self._plain_url)
        dashboard_services = {"sign_in_links": sign_in_links, "overview": self._overview}
        access_services = {"authority": authority, "open_commands": self._open_commands}
        api = build_app(
            leader,
            self._keys,
            self._refusals,
            links=self._links,
            peers=self._peers,
            **access_services,
            **history_services,
            **dashboard_services,
        )
        authenticated = self._load_signal.wrap(Authenticator(api, leader, limits, sign_in_links, self._refusals))
        if not leader.store.shared:
            return authenticated
        http = httpx.AsyncClient(
            verify=pinned_context(authority.der),
            timeout=httpx.Timeout(None, connect=2),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=20),
            trust_env=False,
        )
        return LeaderProxy(authenticated, leader, self._leadership, limits, http)


def _own_host(options: MasterOptions, listener: socket.socket) -> str:
    """Return the host that this master advertises.

    If it listens on every address of a shared cell, it uses the address that faces the database, since the other
    masters reach the database too.
    """
    if not ipaddress.ip_address(listener.getsockname()[0]).is_unspecified:
        return options.listen.host
    if isinstance(options.database, str):
        from packhorse.store.postgres import first_host

        return address_towards(first_host(options.database) or "127.0.0.1")
    return "127.0.0.1"
