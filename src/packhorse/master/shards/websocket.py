"""Implements the server's end of a WebSocket with plain callbacks.

Every report passes through here, and ASGI would cost each message two queues and two task switches. The `websockets`
library does the framing.
"""

import asyncio
from collections.abc import Sequence
from typing import Protocol, cast

from websockets.frames import DATA_OPCODES, Frame
from websockets.http11 import Request, Response
from websockets.protocol import State
from websockets.server import ServerProtocol

from packhorse.master.shards.messages import Refuse
from packhorse.wire.link import MAX_MESSAGE_BYTES

# All connections read into one buffer, which is emptied at once. Otherwise TLS allocates 256 KiB for each read.
_BUFFER = memoryview(bytearray(65_536))
_BACKLOG = 1000  # A reader that is more than this many messages behind is disconnected.
_REQUEST_S = 30.0


class Listener(Protocol):
    """Learns of WebSockets, and receives their messages."""

    def opened(self, socket: "WebSocket", request: Request) -> int:
        """Return the number of the new link. The listener must then admit or refuse the caller."""

    def received(self, link: int, message: bytes) -> None: ...

    def closed(self, link: int) -> None: ...


class WebSocket(asyncio.BufferedProtocol):
    """One WebSocket connection. It is made for a new connection, or by uvicorn when that sees an upgrade request."""

    def __init__(self, listener: Listener, **from_uvicorn: object) -> None:
        self._listener = listener
        self._framing = ServerProtocol(max_size=MAX_MESSAGE_BYTES)
        self._link = 0
        self._acceptance: Response | None = None  # until it is sent
        self._fragments: list[bytes] = []
        self._behind: int | None = None  # messages sent since the transport asked for a pause

    @property
    def secure(self) -> bool:
        return self.transport.get_extra_info("sslcontext") is not None

    def admit(self) -> None:
        if response := self._acceptance:
            self._respond(response)

    def refuse(self, refusal: Refuse) -> None:
        response = self._framing.reject(refusal.status, refusal.body)
        response.headers.update(refusal.headers)
        self._respond(response)

    def send(self, messages: Sequence[bytes]) -> None:
        if self._framing.state is State.OPEN:
            for message in messages:
                self._framing.send_binary(message)
            self._flush()
        if self._behind is not None:
            self._behind += 1
            if self._behind > _BACKLOG:
                self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(_REQUEST_S, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._listener.closed(self._link)

    def pause_writing(self) -> None:
        self._behind = 0

    def resume_writing(self) -> None:
        self._behind = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(_BUFFER[:nbytes]))

    def data_received(self, data: bytes) -> None:
        if self._acceptance:  # Nothing is read from a caller that has not been admitted.
            self.transport.abort()
            return
        self._framing.receive_data(data)
        for event in self._framing.events_received():
            if not isinstance(event, Frame):
                self._take_request(cast(Request, event))
            elif event.opcode in DATA_OPCODES and self._link and not self._acceptance:
                self._fragments.append(bytes(event.data))
                if event.fin:
                    fragments, self._fragments = self._fragments, []
                    self._listener.received(self._link, b"".join(fragments))
        self._flush()

    def _take_request(self, request: Request) -> None:
        if (response := self._framing.accept(request)).status_code == 101:
            self._acceptance = response
            self._link = self._listener.opened(self, request)
        else:
            self._respond(response)

    def _respond(self, response: Response) -> None:
        self._acceptance = None
        if response.status_code == 101:
            self._deadline.cancel()
        if self._framing.state is State.CONNECTING:
            self._framing.send_response(response)
        self._flush()

    def _flush(self) -> None:
        if (parts := self._framing.data_to_send()) and not self.transport.is_closing():
            self.transport.write(b"".join(parts))
            if not parts[-1]:  # Empty data is the library's signal to close the connection.
                self.transport.close()
