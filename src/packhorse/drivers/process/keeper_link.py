"""Connects the agent to its keeper, and starts a keeper when there is none."""

import asyncio
import contextlib
import logging
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from packhorse.logbook import event

_SOCKET, _LOG = "keeper.sock", "keeper.log"
_PING = 0  # no run has this id
_RETRY_S, _CONNECT_S = 0.2, 1.0
NOWHERE = "/dev/null/nowhere"  # a path that cannot exist
# The path is fixed: a keeper outlives an upgrade of its agent, which recognises it by this path.
SCRIPT = Path(__file__).parents[1] / "keeper.py"

log = logging.getLogger(__name__)


class RunRequest(msgspec.Struct, tag="run", tag_field="op", kw_only=True):
    """Asks the keeper to start a part, or to report on it if it has already been started."""

    id: int
    attempt: int
    dir: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    user: tuple[int, int] | None
    join: list[str]  # cgroup files to write the new process into
    oom_score_adj: int = 0  # set by the new process itself, because the agent could miss a child that is being forked
    begun: bool = False  # the keeper must only find it, and never start it


class _Release(msgspec.Struct, tag="release", tag_field="op"):
    id: int


class RunRecord(msgspec.Struct):
    """What the keeper knows about one part's process."""

    id: int
    attempt: int
    state: str  # running, exited or orphaned; on disk, a run that has not exited may be starting
    pid: int | None = None
    born: float = 0.0
    code: int | None = None
    error: str = ""


def saved_record(directory: Path) -> RunRecord | None:
    """Return the record of the last attempt that any keeper has started in this directory."""
    try:
        return msgspec.json.decode((directory / "run.json").read_bytes(), type=RunRecord)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


class KeeperLink:
    """The agent's connection to the keeper, over a Unix socket. It reconnects whenever the keeper goes away."""

    def __init__(
        self, directory: Path, requests: Callable[[], Iterable[RunRequest]], on_record: Callable[[RunRecord], None]
    ) -> None:
        """The `requests` are sent again on each new connection."""
        self._directory = directory
        self._requests = requests
        self._on_record = on_record
        self._writer: asyncio.StreamWriter | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._last_error = ""
        self.on_hang_up: Callable[[], None] = lambda: None
        self.ping_unanswered = True  # the keeper has sent nothing since the last ping

    def run(self, request: RunRequest) -> None:
        self._send(request)

    def release(self, run_id: int) -> None:
        self._send(_Release(run_id))

    def ping(self) -> None:
        """Send a request that cannot be started.

        Every keeper answers that, but an older one ignores a new operation.
        """
        self.ping_unanswered = True
        self._send(RunRequest(id=_PING, attempt=0, dir=NOWHERE, argv=[], env={}, cwd=NOWHERE, user=None, join=[]))

    def start_afresh(self) -> None:
        """Abandon a keeper that has been killed. It may be slow to die, and keeps its socket open until it does."""
        with contextlib.suppress(OSError):
            (self._directory / _SOCKET).unlink()
        if self._writer:
            self._writer.transport.abort()

    def _send(self, message: RunRequest | _Release) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(msgspec.json.encode(message) + b"\n")

    async def _serve_connection(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._connect())
        with contextlib.closing(self._writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            self.ping()
            for request in self._requests():
                self._send(request)
            while True:
                record = msgspec.json.decode(await reader.readuntil(), type=RunRecord)
                self.ping_unanswered, self._last_error = False, ""
                self._on_record(record)

    async def serve(self) -> None:
        while True:
            try:
                await self._serve_connection()
            except OSError as error:
                if self._last_error != str(error):
                    log.warning("cannot reach or start a keeper: %s", error, extra=event("keeper.unreachable"))
                self._last_error = str(error)
            # The keeper was killed, or its last task ended just as this agent connected. A new keeper takes over.
            self.on_hang_up()
            await asyncio.sleep(_RETRY_S)
            if self._child and self._child.poll():
                log.warning(
                    "the keeper ended with status %s; see %s",
                    self._child.returncode,
                    self._directory / _LOG,
                    extra=event("keeper.ended"),
                )
                self._child = None

    def _connect(self) -> socket.socket:
        # A socket's path is limited to about 100 bytes, so a relative path is used.
        self._directory.mkdir(0o700, exist_ok=True)
        with contextlib.chdir(self._directory):
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return _dial()
            Path(_SOCKET).unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener, Path(_LOG).open("ab") as errors, _dialling(listener) as end:
                self._child = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-X", "utf8", SCRIPT, str(listener.fileno())],
                    pass_fds=[listener.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=errors,
                    stderr=errors,
                    start_new_session=True,
                )
                return end.dup()


def _dialling(listener: socket.socket) -> socket.socket:
    """Bind the listener and connect to it, because a new keeper expects a connection to be waiting."""
    listener.bind(_SOCKET)
    listener.listen()
    return _dial()


def _dial() -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_CONNECT_S)
        connection.connect(_SOCKET)
        return connection.dup()
