"""Stands in front of every route, so that a new one cannot be left open by mistake."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from packhorse.master.leader import Leader, UnavailableError
from packhorse.master.links import Links, Receive, Send
from packhorse.wire.api import ErrorReply
from packhorse.wire.link import JOIN_PATH, LINK_PATH
from packhorse.wire.tokens import digest

ADMIN, JOIN = "admin", "join"
HEALTH_PATH = "/healthz"

_ROLES = {JOIN_PATH: JOIN, LINK_PATH: "machine"}


class Gate:
    def __init__(self, api: Callable[[Any, Any, Any], Awaitable[None]], leader: Leader, links: Links) -> None:
        self._api, self._leader, self._links = api, leader, links

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1").partition(" ")
        presented = digest(token.strip()) if scheme.lower() == "bearer" else ""
        if refusal := self._refusal(scope, presented):
            await _refuse(scope, send, *refusal)
        elif scope["type"] == "websocket":
            await self._links.serve(presented, receive, send)
        else:
            await self._api(scope, receive, send)

    def _refusal(self, scope: dict[str, Any], presented: str) -> tuple[int, str] | None:
        path, is_link = scope["path"].rstrip("/"), scope["type"] == "websocket"
        if path == HEALTH_PATH and not is_link:
            return None
        try:
            subject = self._leader.cell.subjects.get(presented) if presented else None
        except UnavailableError as error:
            return 503, str(error)
        if subject is None:
            return (
                401,
                "this needs a valid token: send `Authorization: Bearer TOKEN`, with the one in client.toml",
            )
        if subject.partition(":")[0] != _ROLES.get(path, ADMIN):
            return 403, "this token is not good for this route"
        if path in _ROLES and scope["scheme"] not in ("https", "wss"):
            return 403, "agents must use TLS"
        if is_link != (path == LINK_PATH):
            return 400, f"{LINK_PATH} is the only WebSocket, and takes nothing else"
        return None


async def _refuse(scope: dict[str, Any], send: Send, status: int, message: str) -> None:
    kind = "websocket.http" if scope["type"] == "websocket" else "http"
    body = msgspec.json.encode(ErrorReply(message))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    headers += [(b"www-authenticate", b"Bearer")] if status == 401 else []
    await send({"type": f"{kind}.response.start", "status": status, "headers": headers})
    await send({"type": f"{kind}.response.body", "body": body})
