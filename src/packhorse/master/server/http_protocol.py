"""uvicorn's HTTP protocol, changed so that a reply's head and body leave in one write."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class _JoiningTransport:
    """Holds the head of a reply until the body follows or the loop turns, since each write costs a packet."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._head and data.startswith(b"HTTP/1.1 2"):
            self._head = data
            asyncio.get_running_loop().call_soon(self.write, b"")
        elif (joined := self._head + data) and not self._transport.is_closing():
            self._head = b""
            self._transport.write(joined)

    def close(self) -> None:
        self.write(b"")
        self._transport.close()


class HttpProtocol(HttpToolsProtocol):
    """The protocol of every connection to the API."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _JoiningTransport(transport)))
