"""Serves DNS over UDP and TCP, and forwards queries for other domains to the machine's own resolvers."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable

import dns.asyncquery
import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.resolver

from packhorse import background
from packhorse.files import SetupError

_IP_FREEBIND = 15
_MOST_AT_ONCE = 512
_TIMEOUT_S = 2.0
_IDLE_S = 10.0

# It is also given the client's address.
Responder = Callable[[dns.message.Message, str], Awaitable[dns.message.Message]]


def upstreams() -> list[str]:
    try:
        return [str(each) for each in dns.resolver.Resolver().nameservers]
    except dns.exception.DNSException:
        return []


def refusal(query: dns.message.Message, code: dns.rcode.Rcode) -> dns.message.Message:
    reply = dns.message.make_response(query)
    reply.set_rcode(code)
    return reply


async def forward(query: dns.message.Message, servers: list[str]) -> dns.message.Message:
    for server in servers:
        with contextlib.suppress(dns.exception.DNSException, OSError, EOFError):
            return (await dns.asyncquery.udp_with_fallback(query, server, timeout=_TIMEOUT_S))[0]
    return refusal(query, dns.rcode.SERVFAIL)


class DnsServer:
    """Listens on one port for both UDP and TCP, and passes each query to a responder."""

    def __init__(self, host: str, port: int, respond: Responder) -> None:
        """Bind the sockets. Port 0 takes any free port."""
        self._respond = respond
        self._busy = set[asyncio.Future[None]]()
        try:
            self._stream = _bound(host, port, socket.SOCK_STREAM)
            self.address: tuple[str, int] = self._stream.getsockname()[:2]
            self._datagrams = _bound(host, self.address[1], socket.SOCK_DGRAM)
        except OSError as error:
            raise SetupError(f"cannot serve DNS on {host}:{port}: {error.strerror}; choose another --dns") from error

    async def serve(self) -> None:
        listener = await asyncio.start_server(self._serve_connection, sock=self._stream)
        with contextlib.closing(listener), self._datagrams:
            while True:
                data, asker = await asyncio.get_running_loop().sock_recvfrom(self._datagrams, 4096)
                if len(self._busy) < _MOST_AT_ONCE:
                    self._busy.add(
                        task := background.start("answering a DNS query", self._answer_datagram(data, asker))
                    )
                    task.add_done_callback(self._busy.discard)
                await asyncio.sleep(0)

    async def _answer_datagram(self, data: bytes, asker: tuple[str, int]) -> None:
        with contextlib.suppress(OSError, dns.exception.DNSException):
            self._datagrams.sendto(await self._reply(data, asker[0], over_tcp=False), asker)

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, dns.exception.DNSException):
            while True:
                async with asyncio.timeout(_IDLE_S):
                    data = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                    reply = await self._reply(data, writer.get_extra_info("peername")[0], over_tcp=True)
                    writer.write(len(reply).to_bytes(2) + reply)
                    await writer.drain()

    async def _reply(self, data: bytes, asker: str, *, over_tcp: bool) -> bytes:
        query = dns.message.from_wire(data)
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            return refusal(query, dns.rcode.NOTIMP).to_wire()
        most_bytes = 65_535 if over_tcp else min(max(query.payload, 512), 1232)
        return (await self._respond(query, asker)).to_wire(max_size=most_bytes, prefer_truncation=True)


def _bound(host: str, port: int, kind: socket.SocketKind) -> socket.socket:
    made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, kind)
    if kind is socket.SOCK_STREAM:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if sys.platform == "linux":  # Podman's bridge has no address until a container runs
        made.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
    made.setblocking(False)
    made.bind((host, port))
    return made
