"""The leader's side of its shards: it starts them, gives them connections, and exchanges batches with them."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Protocol

import msgspec

from packhorse.logbook import event
from packhorse.master.processes.child import Child, restart_pause_s
from packhorse.master.shards import process
from packhorse.master.shards.messages import Instruction, Instructions, News, Send
from packhorse.master.shards.server import ShardServer
from packhorse.master.shards.shard import PATIENCE_S, STALLED_S
from packhorse.wire.link import encode

_NEWS = msgspec.msgpack.Decoder(News[bytes])

log = logging.getLogger(__name__)


class ShardListener(Protocol):
    """What the shards need of the leader."""

    @property
    def poll(self) -> bytes | None: ...

    def take_news(self, shard: "ShardHandle", news: News[bytes]) -> None: ...

    def lose(self, shard: "ShardHandle") -> None:
        """Forget the links of a shard that has died."""


class ShardHandle(ABC):
    """Collects the instructions for one shard, and sends them as one batch at the end of the loop's turn."""

    def __init__(self, listener: ShardListener) -> None:
        self._listener = listener
        self._steps: list[Instruction[bytes]] = []
        self.is_gone = False
        self.is_behind = self.is_crowded = False  # as of its last news

    def instruct(self, step: Instruction[bytes]) -> None:
        if not self._steps:
            asyncio.get_running_loop().call_soon(self.flush)
        self._steps.append(step)

    def send(self, link: int, message: bytes, *, can_wait: bool = False) -> None:
        """A message that goes to many links in a row is passed to the shard once."""
        if self._steps and type(last := self._steps[-1]) is Send and last.message is message:
            last.links.append(link)
        else:
            self.instruct(Send([link], message, can_wait))

    def flush(self) -> None:
        steps, self._steps = self._steps, []
        self._deliver(Instructions(self._listener.poll, steps))

    def _take_news(self, news: News[bytes]) -> None:
        self.is_behind, self.is_crowded = news.behind, news.crowded
        self._listener.take_news(self, news)

    @abstractmethod
    def hold_news(self, held: bool) -> None:
        """Make the shard keep its news, or let it go on."""

    @abstractmethod
    def _deliver(self, instructions: Instructions[bytes]) -> None: ...


class LocalShard(ShardHandle):
    """The shard in the master's own process. It has the links of a small cell, and those that no other shard takes."""

    def __init__(self, listener: ShardListener) -> None:
        super().__init__(listener)
        self._is_held = False
        self.server = ShardServer(self._take_news, lambda: not self._is_held)

    def hold_news(self, held: bool) -> None:
        self._is_held = held

    def _deliver(self, instructions: Instructions[bytes]) -> None:
        self.server.obey(instructions)


class _ShardProcess(ShardHandle):
    def __init__(self, listener: ShardListener, arrivals: socket.socket) -> None:
        super().__init__(listener)
        self.arrivals = arrivals
        self.child = Child(self._take_frame, PATIENCE_S)

    def hold_news(self, held: bool) -> None:
        self.child.hold_frames(held)

    def _deliver(self, instructions: Instructions[bytes]) -> None:
        self.child.send(encode(instructions))

    def _take_frame(self, frame: bytes) -> None:
        self._take_news(_NEWS.decode(frame))


class Shards:
    """All of a master's shards. They last as long as the master does, whether or not it leads."""

    def __init__(self, listener: ShardListener) -> None:
        self._listener = listener
        self.local = LocalShard(listener)
        self._processes: list[_ShardProcess] = []  # the next to get a connection is first
        self.are_wanted = False  # some shard should have a process, though it may be starting

    @property
    def is_crowded(self) -> bool:
        return any(each.is_crowded for each in self._processes)

    @property
    def is_stalled(self) -> bool:
        """Whether a shard is silent or behind. Its machines then seem silent, through no fault of theirs."""
        is_silent = any(each.child.is_ready and each.child.silent_s >= STALLED_S for each in self._processes)
        return is_silent or any(each.is_behind for each in (self.local, *self._processes))

    def send_heartbeats(self) -> None:
        for shard in (self.local, *self._processes):
            shard.flush()

    def hand_over(self, connection: socket.socket) -> bool:
        """Give an agent's new connection to a shard's process, and return whether one has taken it."""
        for shard in self._processes:
            if shard.child.is_ready and shard.child.silent_s < STALLED_S:
                with contextlib.suppress(OSError):
                    socket.send_fds(shard.arrivals, [b"+"], [connection.fileno()])
                    connection.close()
                    self._processes.append(self._processes.pop(self._processes.index(shard)))
                    return True
        return False

    async def keep_a_process(self, certificate: Path) -> None:
        """Run one more shard, and start it again whenever it ends."""
        self.are_wanted, pause_s = True, 0.0
        while True:
            began_s, reason = time.monotonic(), await self._run_a_process(certificate)
            log.warning("a link shard %s; its agents will connect again", reason, extra=event("shard.gone"))
            await asyncio.sleep(pause_s := restart_pause_s(pause_s, time.monotonic() - began_s))

    async def _run_a_process(self, certificate: Path) -> str:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            ours.setblocking(False)
            shard = _ShardProcess(self._listener, ours)
            try:
                with theirs:
                    await shard.child.start(process.__name__, [theirs])
                shard.child.send(os.fsencode(certificate))
                self._processes.insert(0, shard)
                return await shard.child.wait()
            finally:
                shard.child.kill("is no longer needed")
                self._processes = [each for each in self._processes if each is not shard]
                shard.is_gone = True
                self._listener.lose(shard)
