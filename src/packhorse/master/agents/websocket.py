"""Implements the server's end of a WebSocket with plain callbacks.

Every report passes through here, and ASGI would cost each message two queues and two task switches. uvicorn hands the
connection over when it sees the upgrade request, and the `websockets` library does the framing.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

from websockets.frames import DATA_OPCODES, Frame
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from packhorse.master.http.asgi import HttpError
from packhorse.wire.link import MAX_MESSAGE_BYTES

# All connections read into one buffer, which is emptied at once. Otherwise TLS allocates 256 KiB for each read.
_BUFFER = memoryview(bytearray(65_536))
_BACKLOG = 1000  # A reader that is more than this many messages behind is disconnected.


class Listener(Protocol):
    """Receives a WebSocket's messages, and learns when the connection is lost."""

    def received(self, message: bytes) -> None: ...

    def closed(self) -> None: ...


class WebSocket(asyncio.BufferedProtocol):
    """One WebSocket connection. `welcome` gets the upgrade request, and returns a listener or raises HttpError."""

    def __init__(self, welcome: Callable[["WebSocket", Request], Listener], **from_uvicorn: object) -> None:
        self._welcome = welcome
        self._framing = ServerProtocol(max_size=MAX_MESSAGE_BYTES)
        self._listener: Listener | None = None
        self._fragments: list[bytes] = []
        self._behind: int | None = None  # messages sent since the transport asked for a pause

    @property
    def secure(self) -> bool:
        return self._transport.get_extra_info("sslcontext") is not None

    def send(self, message: bytes) -> None:
        if self._framing.state is State.OPEN and not self._transport.is_closing():
            self._framing.send_binary(message)
            self._flush()
        if self._behind is not None:
            self._behind += 1
            if self._behind > _BACKLOG:
                self._transport.abort()

    def close(self) -> None:
        """Close the connection once the sent messages are written. The listener is not called again."""
        self._listener = None
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        listener = self._listener
        self._listener = None
        if listener:
            listener.closed()

    def pause_writing(self) -> None:
        self._behind = 0

    def resume_writing(self) -> None:
        self._behind = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(_BUFFER[:nbytes]))

    def data_received(self, data: bytes) -> None:
        """Process bytes from the socket. uvicorn also calls this once, with the upgrade request."""
        self._framing.receive_data(data)
        for event in self._framing.events_received():
            if not isinstance(event, Frame):
                self._answer(cast(Request, event))
            elif event.opcode in DATA_OPCODES and self._listener:
                self._fragments.append(bytes(event.data))
                if event.fin:
                    fragments = self._fragments
                    self._fragments = []
                    self._listener.received(b"".join(fragments))
        self._flush()

    def _answer(self, request: Request) -> None:
        response = self._framing.accept(request)
        try:
            if response.status_code == 101:
                self._listener = self._welcome(self, request)
        except HttpError as refusal:
            response = self._framing.reject(refusal.status, refusal.body.decode())
            response.headers.update(refusal.headers)
        self._framing.send_response(response)

    def _flush(self) -> None:
        for data in self._framing.data_to_send():
            if not data:  # Empty data is the library's signal to close the connection.
                self._transport.close()
            elif not self._transport.is_closing():
                self._transport.write(data)
