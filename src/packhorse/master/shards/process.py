"""A shard's process. The master accepts each connection, and hands its descriptor over before the TLS handshake.

The first frame from the master is the path of its certificate, and each later frame is a batch of instructions.
"""

import asyncio
import contextlib
import gc
import os
import socket
import ssl
import sys
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from packhorse import __version__, background
from packhorse.master.processes.channel import Channel
from packhorse.master.processes.wakeups import wake_in_batches
from packhorse.master.shards.handshakes import Handshakes
from packhorse.master.shards.messages import Instructions, News
from packhorse.master.shards.server import ShardServer
from packhorse.master.shards.websocket import WebSocket
from packhorse.wire.link import encode

_INSTRUCTIONS = msgspec.msgpack.Decoder(Instructions[bytes])
_AT_ONCE = 64  # connections that are taken over in one turn of the loop


class _Process:
    def __init__(self, arrivals: socket.socket) -> None:
        self._arrivals = arrivals
        self._channel = Channel(self._take_frame, partial(os._exit, 0))  # There is nothing to save.
        self._server = ShardServer(self._tell, lambda: not self._channel.is_backed_up)
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._handshakes = Handshakes(self._context, partial(WebSocket, self._server))
        self._certificate: Path | None = None
        self._certificate_ns = 0

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: self._channel, socket.socket(fileno=sys.stdin.fileno()))
        self._channel.send(__version__.encode())
        await background.essential("serving links", self._server.serve())

    def _take_frame(self, frame: bytes) -> None:
        if self._certificate:
            self._server.obey(_INSTRUCTIONS.decode(frame))
        else:
            self._certificate = Path(os.fsdecode(frame))
            self._arrivals.setblocking(False)
            asyncio.get_running_loop().add_reader(self._arrivals, self._take_connections, self._certificate)

    def _tell(self, news: News[bytes]) -> None:
        news.crowded = self._handshakes.is_crowded
        self._channel.send(encode(news))

    def _take_connections(self, certificate: Path) -> None:
        with contextlib.suppress(OSError):  # If the file has gone, the certificate that was loaded still serves.
            if (written_ns := certificate.stat().st_mtime_ns) != self._certificate_ns:
                self._context.load_cert_chain(certificate)
                self._certificate_ns = written_ns
        with contextlib.suppress(BlockingIOError):
            for _ in range(_AT_ONCE):
                for descriptor in socket.recv_fds(self._arrivals, 1, 1)[1]:
                    self._handshakes.queue(socket.socket(fileno=descriptor))


if __name__ == "__main__":
    wake_in_batches()
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)  # A full collection of thousands of connections would stall them all.
    uvloop.run(_Process(socket.socket(fileno=int(sys.argv[1]))).run())
