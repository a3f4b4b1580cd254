"""Keeps machines out of the replies to a namespace that hides them.

It stands between the routes and the caller, so a route need not know of it. It goes by the names of fields, and
by the words of sentences; a test calls every route to see that none has been missed.
"""

import re
from typing import Any
from urllib.parse import parse_qs

import msgspec

from packhorse.cell.cell import Cell
from packhorse.master.http.asgi import Scope, Send, TurnedAwayError
from packhorse.model.access import Credential
from packhorse.model.job import JobKey
from packhorse.model.namespace import HIDDEN_MACHINE

_ABOUT_MACHINES = ("/v1/machines", "/v1/history/occupancy", "/v1/frameworks", "/v1/leases")
_NAMING = re.compile(r".*machine.*|left|on|host|to|source|target|moving_from")
_SITING = re.compile(r"(.*_)?(physical_host|rack)(_id)?")
_USERS_OWN = {"spec", "document", "changes"}
_WORD = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_PLACES = ("on ", "from ", "to ", "left ")
_LINED = (b"application/x-ndjson", b"text/event-stream")


def is_veiled(cell: Cell, caller: Credential) -> bool:
    return any(name in cell.tenants and cell.tenants[name].spec.hide_machines for name in caller.namespaces or ())


def check_may_ask(scope: Scope) -> None:
    query = parse_qs(scope["query_string"].decode("latin-1"))
    path = re.sub("/+", "/", scope["path"])
    if path.startswith(_ABOUT_MACHINES) or query.keys() & {"machine", "rack"} or "csv" in query.get("format", ()):
        raise TurnedAwayError(403, "this would show machines, which the token's namespace hides")


class Redaction:
    """Takes the place of an ASGI `send`."""

    def __init__(self, send: Send, cell: Cell, caller: Credential) -> None:
        self._send, self._cell, self._namespaces = send, cell, caller.namespaces or ()
        self._kind, self._held = b"", b""

    async def __call__(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            self._kind = dict(message["headers"]).get(b"content-type", b"").partition(b";")[0]
            message = message | {"headers": [each for each in message["headers"] if each[0] != b"content-length"]}
        elif self._kind == b"application/json" or self._kind in _LINED:
            whole, self._held = self._held + message.get("body", b""), b""
            if message.get("more_body"):  # only whole lines can be read
                end = whole.rfind(b"\n") + 1
                whole, self._held = whole[:end], whole[end:]
            message = message | {"body": b"\n".join(map(self._line, whole.split(b"\n")))}
        await self._send(message)

    def _line(self, line: bytes) -> bytes:
        field = b"data: " * line.startswith(b"data: ")
        if not line[len(field) :].startswith((b"{", b"[")):
            return line
        return field + msgspec.json.encode(self._value("", msgspec.json.decode(line[len(field) :])))

    def _value(self, key: str, value: object) -> object:
        match value:
            case dict() if key not in _USERS_OWN:
                return {name: self._value(name, each) for name, each in value.items()}
            case list() if key not in _USERS_OWN:
                return [self._value(key, each) for each in value]
            case str() if value and (
                _SITING.fullmatch(key) or (_NAMING.fullmatch(key) and value in self._cell.machines)
            ):
                return HIDDEN_MACHINE
            case str() if " " in value:
                return _WORD.sub(self._word, value)
        return value

    def _word(self, found: re.Match[str]) -> str:
        """A job may have a machine's name. After "on", it is the machine that is meant."""
        if (word := found[0]) not in self._cell.machines:
            return word
        is_theirs = any(word == each or JobKey(each, word) in self._cell.jobs for each in self._namespaces)
        is_a_place = found.string.endswith(_PLACES, 0, found.start())
        return word if is_theirs and not is_a_place else "a machine"
