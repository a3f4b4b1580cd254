"""Stands in front of every route, so that a new one cannot be left open by mistake. It says who is calling."""

import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from packhorse.master.core.leader import Leader, LeaderUnavailableError
from packhorse.master.http import redaction
from packhorse.master.http.asgi import App, Receive, Scope, Send, TurnedAwayError, body_bytes
from packhorse.master.http.browser_sessions import BrowserSessions
from packhorse.master.http.limits import RequestLimits
from packhorse.model.access import JOIN, Credential, machine_subject
from packhorse.model.event import BusyError
from packhorse.model.instants import format_instant
from packhorse.wire.link import JOIN_PATH, LINK_PATH
from packhorse.wire.tokens import digest

HEALTH_PATH = "/healthz"

_AGENTS_PATHS = {JOIN_PATH: JOIN, LINK_PATH: machine_subject("")}  # with how the subject must begin


def admit(
    leader: Leader, path: str, authorization: str, *, secure: bool, link: bool, sessions: BrowserSessions | None = None
) -> Credential:
    scheme, _, token = authorization.partition(" ")
    try:
        leader.check_lease()
        cell, path = leader.cell, path.rstrip("/")
    except LeaderUnavailableError as error:
        raise TurnedAwayError(503, str(error), error.retry_after_s) from None
    holder = sessions.holder(token.strip(), path) if sessions else digest(token.strip())
    if (caller := cell.holders.get(holder) if scheme.lower() == "bearer" else None) is None:
        raise TurnedAwayError(401, "the token is missing, wrong or revoked; send `Authorization: Bearer TOKEN`")
    check_still_valid(leader, caller)
    for_agents = _AGENTS_PATHS.get(path)
    if caller.is_users == bool(for_agents) or not caller.subject.startswith(for_agents or ""):
        raise TurnedAwayError(403, "this token is not good for this route")
    if for_agents and not secure:
        raise TurnedAwayError(403, "agents must use TLS")
    if link != (path == LINK_PATH):
        raise TurnedAwayError(400, f"{LINK_PATH} is the only WebSocket, and takes nothing else")
    return caller


def check_still_valid(leader: Leader, caller: Credential) -> None:
    if leader.cell.holders.get(caller.digest) != caller:
        raise TurnedAwayError(401, "the token has been revoked")
    if caller.expires_at and caller.expired(leader.wall_s):
        raise TurnedAwayError(401, f"the token expired at {format_instant(caller.expires_at)}; ask for a new one")


class Authenticator:
    def __init__(self, api: App, leader: Leader, limits: RequestLimits, sessions: BrowserSessions) -> None:
        self._api, self._leader, self._limits = api, leader, limits
        self._admit = partial(admit, leader, link=False, sessions=sessions)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].rstrip("/") == HEALTH_PATH:
            await self._api(scope, receive, send)
            return
        headers, limits = dict(scope["headers"]), self._limits
        authorization = headers.get(b"authorization", b"").decode("latin-1")
        check = partial(self._admit, scope["path"], authorization, secure=scope["scheme"] == "https")

        async def receive_while_valid() -> Any:
            """A request that is held open does not outlive its token."""
            if (message := await receive())["type"] == "http.request":
                scope["auth"] = check()
            return message

        with ExitStack() as stack:
            try:
                caller = check()
                if caller.subject != JOIN:  # which a whole fleet may be using at once
                    limits.rate.spend(caller.digest, time.monotonic())
                stack.enter_context(limits.holding(caller.digest, body_bytes(headers)))
                await limits.fair_queue.wait(caller.digest)
                scope["auth"] = caller = check()
                if caller.namespaces and redaction.is_veiled(self._leader.cell, caller):
                    redaction.check_may_ask(scope)
                    send = redaction.Redaction(send, self._leader.cell, caller)
            except (TurnedAwayError, BusyError) as error:
                refusal = (
                    error
                    if isinstance(error, TurnedAwayError)
                    else TurnedAwayError(429, str(error), error.retry_after_s)
                )
                self._leader.metrics.refusals.labels(refusal.status).inc()
                await refusal.send(send)
            else:
                await self._api(scope, receive_while_valid, send)
