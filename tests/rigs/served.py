"""The master's real API, served in this process over a harness's cell. The test plays the clock and the agents."""

import asyncio
import socket
from contextlib import asynccontextmanager, closing
from unittest.mock import patch

import httpx

from packhorse.master import main
from packhorse.master.core import leader as leading
from packhorse.master.core.recent_commits import RecentCommits
from packhorse.master.crypto.authority import Authority
from packhorse.master.main import MasterOptions, _Master
from packhorse.master.overview import overview
from packhorse.master.server.app import build_app
from packhorse.master.server.listeners import Address
from packhorse.model.access import Credential, Role
from packhorse.model.event import IssueToken
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store
from packhorse.wire.tokens import digest
from tests.rigs.harness import Harness
from tests.rigs.leading import Agents


class _HarnessStore:
    """The store as the harness uses it. Watches see the harness's commits, as they do the leader's."""

    def __init__(self, store):
        self._store, self.recent = store, RecentCommits(0)

    def take_over(self):
        return self._store.take_over(salt=7)

    def commit(self, batch):
        self._store.commit(batch)
        self.recent.add(batch)


class Served:
    def __init__(self, harness, master):
        self.harness, self.leader, self.webhook_sender = harness, master._leader, master._webhook_sender
        with patch.object(main, "build_app", wraps=self._build_app):
            app = master._app(Authority(master._keys.contents.authority))
        self._http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="https://master")

    def _build_app(self, *arguments, **services):
        app = build_app(*arguments, **services)
        self.routes = app.routes
        return app

    def issue(self, name, namespaces, role=Role.ADMINISTRATOR):
        """Make a token whose secret is its name."""
        self.harness.handle(IssueToken(Credential(subject=name, digest=digest(name), role=role, namespaces=namespaces)))

    async def call(self, token, method, url, **options):
        """Send a request. A watch ends once it has caught up."""
        request = self._http.request(method, url, headers={"Authorization": f"Bearer {token}"}, **options)
        if not url.startswith("/v1/watch"):
            return await request
        with patch.object(self.leader, "nearest_commit", side_effect=leading.LeaderUnavailableError("caught up")):
            return await request


@asynccontextmanager
async def served(home, *machines, **settings):
    """Serve a new cell. The same history gives the same replies, down to their times and ids."""
    home.mkdir()
    with closing(Store(open_sqlite(home / "cell.db"))) as store, socket.socket() as unused:
        harness = Harness(*machines, store=_HarnessStore(store), **settings)
        leader = leading.Leader(store, harness.settings, harness.policies)
        options = MasterOptions(
            directory=home,
            listen=Address("127.0.0.1", 0),
            settings=harness.settings,
            requests_per_second=10**6,
            certificate_life_s=3600,
        )
        master = _Master(home, options, leader, unused, None)
        harness.handle(keyring := master._keys.repairs(harness.cell))
        master._keys.unlock(keyring.keyring)
        leader.begin(harness.controller, harness.store.recent, lambda: True)
        harness.controller.time_slices(lambda: 0.0)
        with (
            patch.object(leading, "GATHER_S", 0),
            patch.object(leading, "now", lambda: harness.now),
            patch.object(leader, "_tick", asyncio.Event().wait),
            patch.object(overview, "_STALEST_S", 0),  # Summaries are kept for a while by the real clock.
        ):
            serving = asyncio.create_task(leader.serve(Agents()))
            try:
                yield Served(harness, master)
            finally:
                serving.cancel()
