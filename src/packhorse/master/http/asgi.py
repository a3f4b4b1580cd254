"""Provides the types and helpers that the ASGI middleware shares."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from packhorse.wire.api import LEADER_HEADER, MAX_BODY_BYTES, ErrorReply

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]

SLOW_READER_S = 10.0


class HttpError(Exception):
    """A refusal with an HTTP status. A route raises it, and middleware sends it as a response."""

    def __init__(self, status: int, message: str, retry_after_s: int = 1, leader_url: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict[str, str]()
        if status in (429, 503):
            self.headers["Retry-After"] = str(retry_after_s)
        if status == 401:
            self.headers["WWW-Authenticate"] = "Bearer"
        if leader_url:
            self.headers[LEADER_HEADER] = leader_url

    @property
    def body(self) -> bytes:
        return msgspec.json.encode(ErrorReply(str(self)))

    async def send(self, send: Send) -> None:
        headers = self.headers | {"Content-Type": "application/json", "Content-Length": str(len(self.body))}
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": self.status, "headers": raw})
        await send({"type": "http.response.body", "body": self.body})


def body_bytes(headers: dict[bytes, bytes]) -> int:
    """Return the largest size that the request's body can have."""
    declared = MAX_BODY_BYTES if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
    return min(declared, MAX_BODY_BYTES)


def dropping_slow_readers(app: App) -> App:
    """Wrap an app so that a client which stops reading is disconnected.

    uvicorn's `send` waits forever while its buffer is full, and ASGI has no way to close a connection.
    """

    async def serve(scope: Scope, receive: Receive, send: Any) -> None:
        cycle = send.__self__

        async def send_or_drop(message: object) -> None:
            timer = cycle.flow.write_paused and asyncio.get_running_loop().call_later(
                SLOW_READER_S, cycle.transport.abort
            )
            try:
                await send(message)
            finally:
                if timer:
                    timer.cancel()

        try:
            await app(scope, receive, send_or_drop)
        except asyncio.CancelledError:
            # The master is exiting. A client retries after a broken connection, but not after a 500.
            cycle.disconnected = True
            cycle.transport.abort()

    return serve
