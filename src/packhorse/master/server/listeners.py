"""Opens the master's listening sockets, serves HTTP on them, and renews the TLS certificate."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import uvicorn

from packhorse.files import SetupError, write_private
from packhorse.logbook import event
from packhorse.master.agents.shards import Shards
from packhorse.master.crypto.authority import Authority
from packhorse.master.http.asgi import App, dropping_slow_readers
from packhorse.master.server.acceptor import Acceptor
from packhorse.master.server.http_protocol import HttpProtocol
from packhorse.master.shards.handshakes import Handshakes
from packhorse.master.shards.websocket import WebSocket

log = logging.getLogger(__name__)


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def bind(address: Address, *, loopback_only: bool = False) -> socket.socket:
    try:
        family, *_, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        if loopback_only and not ipaddress.ip_address(resolved[0]).is_loopback:
            raise SetupError(f"plain HTTP is for loopback only, and {address.host} is not; use 127.0.0.1")
        return socket.create_server(resolved, family=family, backlog=4096)
    except OSError as error:
        raise SetupError(f"cannot listen on {address}: {error.strerror}; choose another address") from error


class Certificate:
    """The file that holds this master's TLS key and certificate."""

    def __init__(self, authority: Authority, hosts: Sequence[str], life_s: float, path: Path) -> None:
        self._authority = authority
        self._hosts = hosts
        self._life_s = life_s
        self.path = path
        self._issued_at = 0.0
        if not self.renew() and not path.exists():
            raise SetupError(f"cannot write {path}")

    @property
    def due(self) -> bool:
        """Whether to renew the certificate. This uses the wall clock, as the clients that check the certificate do."""
        return not -86_400 < time.time() - self._issued_at < self._life_s / 2

    def renew(self) -> bool:
        try:
            write_private(self.path, self._authority.issue(self._hosts, self._life_s), durable=False)
        except OSError as error:
            log.error("cannot renew %s: %s", self.path, error.strerror, extra=event("file.failed", path=self.path))
            return False
        self._issued_at = time.time()
        return True


class ApiServer(uvicorn.Server):
    """A uvicorn server for the API and the agents' WebSockets. Without a certificate, it serves plain HTTP."""

    def __init__(self, app: App, shards: Shards, certificate: Certificate | None) -> None:
        config = uvicorn.Config(
            dropping_slow_readers(app),
            ssl_certfile=certificate.path if certificate else None,
            interface="asgi3",
            http=HttpProtocol,
            lifespan="off",
            ws=cast(type[asyncio.Protocol], partial(WebSocket, shards.local.server)),
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="warning",
            backlog=4096,
            timeout_keep_alive=30,
        )
        super().__init__(config)
        self._certificate = certificate
        self._shards = shards
        self._handshakes: Handshakes | None = None

    def is_crowded(self) -> bool:
        return self._shards.is_crowded or (self._handshakes is not None and self._handshakes.is_crowded)

    async def serve_tls(self, listener: socket.socket) -> None:
        self.config.load()
        assert self.config.ssl, "it has a certificate"
        self._handshakes = Handshakes(self.config.ssl, partial(HttpProtocol, self.config, self.server_state, {}))
        with Acceptor(listener, self._handshakes, self._shards):
            await self.serve([])

    async def on_tick(self, counter: int) -> bool:
        """Renew the certificate when it is due. uvicorn calls this ten times a second.

        Open connections keep the certificate that they began with.
        """
        if counter % 10 == 0 and (certificate := self._certificate) and certificate.due and certificate.renew():
            assert self.config.ssl, "it has a certificate"
            self.config.ssl.load_cert_chain(certificate.path)
        return await super().on_tick(counter)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The master handles signals itself.
