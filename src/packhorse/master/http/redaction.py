"""Removes machines' names from the replies to a token whose namespace hides machines.

Redaction sits between the routes and the caller, so routes need not know about it. It recognises machines by the names
of JSON fields and by the words in sentences. A test calls every route to check that nothing is missed.
"""

import re
from typing import Any
from urllib.parse import parse_qs

import msgspec

from packhorse.cell.cell import Cell
from packhorse.master.http.asgi import HttpError, Scope, Send
from packhorse.model.access import Credential
from packhorse.model.job import JobKey
from packhorse.model.namespace import HIDDEN_MACHINE

_ABOUT_MACHINES = ("/v1/machines", "/v1/history/occupancy", "/v1/frameworks", "/v1/leases")
_MACHINE_FIELD = re.compile(r".*machine.*|left|on|host|to|source|target|moving_from")
_LOCATION_FIELD = re.compile(r"(.*_)?(physical_host|rack)(_id)?")
_USER_DATA_FIELDS = {"spec", "document", "changes"}
_WORD = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_BEFORE_A_MACHINE = ("on ", "from ", "to ", "left ")
_STREAM_TYPES = (b"application/x-ndjson", b"text/event-stream")


def hides_machines(cell: Cell, caller: Credential) -> bool:
    """Return whether any of the token's namespaces hides machines."""
    return any(name in cell.tenants and cell.tenants[name].spec.hide_machines for name in caller.namespaces or ())


def check_may_ask(scope: Scope) -> None:
    """Refuse a request that is about machines, or whose reply cannot be redacted."""
    query = parse_qs(scope["query_string"].decode("latin-1"))
    path = re.sub("/+", "/", scope["path"])
    if path.startswith(_ABOUT_MACHINES) or query.keys() & {"machine", "rack"} or "csv" in query.get("format", ()):
        raise HttpError(403, "this would show machines, which the token's namespace hides")


class Redaction:
    """A wrapper for an ASGI `send` that redacts JSON replies and streams."""

    def __init__(self, send: Send, cell: Cell, caller: Credential) -> None:
        self._send = send
        self._cell = cell
        self._namespaces = caller.namespaces or ()
        self._kind = b""
        self._held = b""

    async def __call__(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            self._kind = dict(message["headers"]).get(b"content-type", b"").partition(b";")[0]
            message = message | {"headers": [each for each in message["headers"] if each[0] != b"content-length"]}
        elif self._kind == b"application/json" or self._kind in _STREAM_TYPES:
            whole = self._held + message.get("body", b"")
            self._held = b""
            if message.get("more_body"):  # Only whole lines can be parsed.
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
            case dict() if key not in _USER_DATA_FIELDS:
                return {name: self._value(name, each) for name, each in value.items()}
            case list() if key not in _USER_DATA_FIELDS:
                return [self._value(key, each) for each in value]
            case str() if value and (
                _LOCATION_FIELD.fullmatch(key) or (_MACHINE_FIELD.fullmatch(key) and value in self._cell.machines)
            ):
                return HIDDEN_MACHINE
            case str() if " " in value:
                return _WORD.sub(self._word, value)
        return value

    def _word(self, found: re.Match[str]) -> str:
        """Redact a word that names a machine.

        The caller's own job or namespace may have the same name. Such a word is kept, unless it follows a word like
        "on".
        """
        if (word := found[0]) not in self._cell.machines:
            return word
        is_theirs = any(word == each or JobKey(each, word) in self._cell.jobs for each in self._namespaces)
        is_a_place = found.string.endswith(_BEFORE_A_MACHINE, 0, found.start())
        return word if is_theirs and not is_a_place else "a machine"
