"""Carries the input and output of a command that `Client.exec` started in a task."""

import contextlib
import time
from collections.abc import Iterator
from typing import Self, TypeVar

from packhorse.client._errors import PackhorseError, RefusedError, UnavailableError
from packhorse.client._transport import Transport
from packhorse.wire import api

_T = TypeVar("_T")
_CHUNK_BYTES = 2**20
_OUTAGE_S = 45.0  # less than the minute for which an agent keeps a command that nobody reads
_RETRY_S = 0.25


class RemoteCommand:
    """A command that runs in a task. Iterate over it for its output, and then read `exit_code`.

    One thread may write while another thread reads. Leaving a `with` block kills the command if it still runs.

    Set `outlasts_master` to keep the command connected while a master restarts or fails over. Data that is in transit
    at that moment may be lost or sent twice. A person at a terminal can notice that but a pipe cannot, so it is off by
    default.
    """

    def __init__(self, transport: Transport, path: str) -> None:
        self._transport = transport
        self._path = path
        self.outlasts_master = False
        self.exit_code: int | None = None

    def __iter__(self) -> Iterator[api.ExecOutput]:
        """Yield the command's output as it arrives, until the command has ended."""
        while self.exit_code is None:
            page = self._post("/read", api.ExecOutput)
            self.exit_code = page.exit_code
            if page.output or page.errors:
                yield page

    def write(self, data: bytes) -> None:
        """Send data to the command's standard input. This blocks while the command has too much unread input."""
        for start in range(0, len(data), _CHUNK_BYTES):
            self._send(api.ExecInput(data[start : start + _CHUNK_BYTES]))

    def end_input(self) -> None:
        """Close the command's standard input."""
        self._send(api.ExecInput(end=True))

    def resize(self, rows: int, columns: int) -> None:
        """Change the size of the command's terminal."""
        self._send(api.ExecInput(size=api.TerminalSize(rows, columns)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.exit_code is None:
            with contextlib.suppress(PackhorseError):
                self._transport.call_once("DELETE", self._path, type(None))

    def _send(self, message: api.ExecInput) -> None:
        while not self._post("/write", bool, message):
            pass

    def _post(self, action: str, returns: type[_T], body: object = None) -> _T:
        deadline_s = time.monotonic() + _OUTAGE_S
        while True:
            try:
                return self._transport.call_once("POST", self._path + action, returns, body)
            except (UnavailableError, RefusedError) as error:
                # A new master gives this refusal until the agent has connected to it.
                reconnecting = str(error).startswith("the command cannot be reached")
                is_temporary = isinstance(error, UnavailableError) or reconnecting
                if not (self.outlasts_master and is_temporary and time.monotonic() < deadline_s):
                    raise
            time.sleep(_RETRY_S)
