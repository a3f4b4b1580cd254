"""Starts a child process of the master, and kills it if it falls silent."""

import asyncio
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

from packhorse import __version__
from packhorse.master.processes.channel import HEARTBEAT_S, Channel
from packhorse.master.threads import in_thread
from packhorse.model.backoff import Backoff

_START_S = 30.0
_EXIT_S = 5.0
_RESTARTS = Backoff(first_s=0.25, longest_s=60.0)


def restart_pause_s(last_pause_s: float, ran_s: float) -> float:
    """Return how long to wait before replacing a child. The pause grows while children keep ending soon."""
    return _RESTARTS.after_s(last_pause_s if ran_s < _RESTARTS.longest_s else 0)


class Child:
    """A process that runs one module of Packhorse, with a channel as its standard input.

    Its first frame is its version, since the package may have been upgraded under a running master. From then on it
    sends at least a heartbeat every `HEARTBEAT_S`, and it exits when the channel closes. Silence is counted in turns of
    a timer, so time in which the master itself was stalled is not held against the child.
    """

    def __init__(self, on_frame: Callable[[bytes], None], patience_s: float) -> None:
        self._on_frame = on_frame
        self._patience_s = patience_s
        self._channel = Channel(self._receive, lambda: self.kill("has gone"))
        self._process: subprocess.Popen[bytes] | None = None
        self.silent_s = 0.0
        self.is_ready = False
        self.ended = asyncio.get_running_loop().create_future()  # with a clause that says why

    async def start(self, module: str, inherited: Sequence[socket.socket] = ()) -> None:
        """Start the process, whose arguments are the descriptors of `inherited`. If that fails, the child has ended."""
        descriptors = [each.fileno() for each in inherited]
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                await asyncio.get_running_loop().connect_accepted_socket(lambda: self._channel, ours)
                self._process = _spawn(module, theirs, descriptors)
        except OSError as error:
            self.kill(f"could not be started: {error.strerror}")
        else:
            self._reaper = threading.Thread(target=self._process.wait, daemon=True)
            self._reaper.start()
            self._watch()

    def send(self, frame: bytes) -> None:
        if not self.ended.done():
            self._channel.send(frame)

    def hold_frames(self, held: bool) -> None:
        """Stop reading from the child, or go on. It cannot be heard meanwhile, so that does not count as silence."""
        if self.ended.done() or held != (transport := self._channel.transport).is_reading():
            return
        if held:
            transport.pause_reading()
        else:
            transport.resume_reading()

    def kill(self, reason: str) -> None:
        """No gentler signal would end a process that has been stopped."""
        if not self.ended.done():
            self.ended.set_result(reason)
        if self._process:
            self._process.kill()
            self._channel.transport.abort()

    async def wait(self) -> str:
        """Wait until the process has ended and holds no lock any more. Return a clause that says why it ended."""
        reason: str = await asyncio.shield(self.ended)
        if self._process:
            await in_thread(self._reaper.join, _EXIT_S)
        return reason

    def _receive(self, frame: bytes) -> None:
        self.silent_s = 0.0
        if self.ended.done() or not frame:
            return
        if self.is_ready:
            self._on_frame(frame)
        elif frame.decode() == __version__:
            self.is_ready = True
        else:
            self.kill(f"is Packhorse {frame.decode()}, which needs a restart of the master")

    def _watch(self) -> None:
        if self.silent_s >= (patience_s := self._patience_s if self.is_ready else _START_S):
            self.kill(f"has not answered for {patience_s:g} s, and was killed")
        elif not self.ended.done():
            self.silent_s += HEARTBEAT_S * self._channel.transport.is_reading()
            asyncio.get_running_loop().call_later(HEARTBEAT_S, self._watch)


def _spawn(module: str, channel: socket.socket, descriptors: list[int]) -> subprocess.Popen[bytes]:
    # In its own process group, the child gets no Ctrl-C from the terminal. It stays in the master's session, so the
    # kernel sends it SIGHUP if the master dies while the child is stopped.
    command = [sys.executable, "-P", "-m", module, *map(str, descriptors)]
    return subprocess.Popen(command, stdin=channel.fileno(), pass_fds=descriptors, process_group=0)
