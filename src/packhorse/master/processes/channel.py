"""Carries frames over a socket between two of the master's processes. An empty frame is a heartbeat."""

import asyncio
import struct
from collections.abc import Callable
from typing import cast

HEARTBEAT_S = 0.25
WRITER_PATIENCE_S = 2.0  # a writer that sends no heartbeat for this long is killed
LENGTH = struct.Struct("!Q")


class Channel(asyncio.Protocol):
    """One end of the socket, for a process that has an event loop."""

    def __init__(self, on_frame: Callable[[bytes], None], on_closed: Callable[[], None]) -> None:
        self._on_frame = on_frame
        self._on_closed = on_closed
        self._received = bytearray()
        self.is_backed_up = False  # the other end is not reading

    def send(self, frame: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.writelines((LENGTH.pack(len(frame)), frame))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_closed()

    def pause_writing(self) -> None:
        self.is_backed_up = True

    def resume_writing(self) -> None:
        self.is_backed_up = False

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= LENGTH.size and len(received) >= (end := LENGTH.size + LENGTH.unpack_from(received)[0]):
            frame = bytes(memoryview(received)[LENGTH.size : end])
            del received[:end]
            self._on_frame(frame)
