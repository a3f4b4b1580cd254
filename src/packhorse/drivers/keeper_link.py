"""The agent's end of the line to its keeper. Starts a keeper when there is none."""

import asyncio
import contextlib
import logging
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from packhorse.logbook import event

_SOCKET, _LOG = "keeper.sock", "keeper.log"
SCRIPT = Path(__file__).with_name("keeper.py")

log = logging.getLogger(__name__)


class RunRequest(msgspec.Struct, tag="run", tag_field="op", kw_only=True):
    id: int
    attempt: int
    dir: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    user: tuple[int, int] | None
    join: list[str]  # cgroup files to write the new process into
    oom_score_adj: int = 0  # set before it can have children; one that is being born is in no list yet


class _Release(msgspec.Struct, tag="release", tag_field="op"):
    id: int


class RunRecord(msgspec.Struct):
    id: int
    attempt: int
    state: Literal["running", "exited", "orphaned"]
    pid: int | None = None
    born: float = 0.0
    code: int | None = None
    error: str = ""


class _Saved(msgspec.Struct):
    attempt: int


def last_attempt(directory: Path) -> int | None:
    """That any keeper has started with this directory."""
    try:
        return msgspec.json.decode((directory / "run.json").read_bytes(), type=_Saved).attempt
    except (OSError, msgspec.DecodeError):
        return None


class KeeperLink:
    def __init__(self, directory: Path, on_record: Callable[[RunRecord], None]) -> None:
        self._directory, self._on_record = directory, on_record
        self._requests: dict[int, RunRequest] = {}  # repeated on each new connection
        self._writer: asyncio.StreamWriter | None = None
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, request: RunRequest) -> None:
        self._requests[request.id] = request
        self._send(request)

    def release(self, run_id: int) -> None:
        self._requests.pop(run_id, None)
        self._send(_Release(run_id))

    def _send(self, message: RunRequest | _Release) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(msgspec.json.encode(message) + b"\n")

    async def serve(self) -> None:
        while True:
            reader, self._writer = await asyncio.open_unix_connection(sock=self._connect())
            with (
                contextlib.closing(self._writer),
                contextlib.suppress(ConnectionError, asyncio.IncompleteReadError),
            ):
                for request in self._requests.values():
                    self._send(request)
                while True:
                    self._on_record(msgspec.json.decode(await reader.readuntil(), type=RunRecord))
            # It was killed, or its last task ended just as this agent connected. The next one takes over.
            await asyncio.sleep(0.2)
            if self._child and self._child.poll():
                log.warning(
                    "the keeper ended with status %s; see %s",
                    self._child.returncode,
                    self._directory / _LOG,
                    extra=event("keeper.ended"),
                )

    def _connect(self) -> socket.socket:
        # A socket's path is limited to about 100 bytes, so it is named from inside its directory.
        with contextlib.chdir(self._directory):
            connection = socket.socket(socket.AF_UNIX)
            if connection.connect_ex(_SOCKET) == 0:
                return connection
            connection.close()
            Path(_SOCKET).unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener, Path(_LOG).open("ab") as errors:
                listener.bind(_SOCKET)
                listener.listen()
                connection = socket.socket(socket.AF_UNIX)
                connection.connect(_SOCKET)
                self._child = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-X", "utf8", SCRIPT, str(listener.fileno())],
                    pass_fds=[listener.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=errors,
                    stderr=errors,
                    start_new_session=True,
                )
            return connection
