"""Applies the changes that requests make.

A request with an idempotency key is applied once, however often it is sent.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from litestar import Request

from packhorse.cell.cell import Cell
from packhorse.formats.schema.problems import invalid
from packhorse.master.core.leader import Leader
from packhorse.master.crypto.keys import Keys
from packhorse.master.crypto.vault import Vault
from packhorse.master.encoding import to_json
from packhorse.model.access import Credential
from packhorse.model.event import BusyError, Event, RefusedError, RequestCompleted
from packhorse.model.idempotency import IdempotencyRecord
from packhorse.model.quantities import MIB
from packhorse.model.viewer import Viewer
from packhorse.wire.api import KEY_HEADER

_T = TypeVar("_T")
_LONGEST_KEY = 128
_MOST_BYTES = 128 * MIB  # the limit on one token's idempotency records


class RepeatedError(Exception):
    """The request has already been applied. `answer` is the reply that it got then."""

    def __init__(self, answer: bytes) -> None:
        self.answer = answer


class IdempotentWriter:
    """Changes the cell for one request, and attributes the change to the caller in the audit log.

    A change and its idempotency record go into the same commit, so a retry after a failover finds both or neither.
    """

    def __init__(
        self, leader: Leader, vault: Vault, caller: Credential, viewer: Viewer, key: str | None, request: str
    ) -> None:
        self.vault = vault
        self._key = key
        self._request = request
        self.leader = leader
        self.caller = caller
        self.viewer = viewer
        self._holder = caller.digest

    async def change(self, apply: Callable[[Cell], _T]) -> _T:
        """Run `apply`, and return its result once the change is durable.

        The result is the route's reply. The idempotency record keeps it sealed, because it may contain a token.
        """

        def audited(cell: Cell) -> _T:
            with self.leader.acting_for(self.caller.name):
                return apply(cell)

        def once(cell: Cell) -> _T:
            if self._key is None:
                return audited(cell)
            self._check_is_new(cell)
            if cell.idempotency.size_bytes[self._holder] > _MOST_BYTES:
                raise BusyError("you have made too many changes in the last 15 minutes", 60)
            answer = audited(cell)
            sealed = self.vault.seal(self._key, to_json(answer))
            self.leader.tell(RequestCompleted(IdempotencyRecord(self._holder, self._key, self._request, sealed)))
            return answer

        return await self.leader.ask(once)

    async def tell(self, event: Event[object]) -> None:
        await self.change(lambda _: self.leader.tell(event))

    async def check_is_new(self) -> None:
        """Raise RepeatedError if the request has already been applied.

        Call this before validating a request against the cell, because the first try may have changed the cell.
        """
        if self.leader.cell.idempotency.get(self._holder, self._key or ""):
            await self.leader.ask(self._check_is_new)

    def _check_is_new(self, cell: Cell) -> None:
        if record := cell.idempotency.get(self._holder, self._key or ""):
            if record.request != self._request:
                raise RefusedError(f"this {KEY_HEADER} was used for another request; give each its own")
            raise RepeatedError(self.vault.open(record.key, record.sealed_answer))


async def open_writer(leader: Leader, keys: Keys, request: Request[Any, Credential, Any]) -> IdempotentWriter:
    vault = keys.vault
    key = request.headers.get(KEY_HEADER)
    request_hash = ""
    if key is not None:
        if not (0 < len(key) <= _LONGEST_KEY and key.isascii() and key.isprintable()):
            raise invalid(f"an {KEY_HEADER} is 1 to {_LONGEST_KEY} plain characters, such as a UUID")
        scope = request.scope
        request_hash = vault.hash(
            b" ".join((request.method.encode(), scope["raw_path"], scope["query_string"], await request.body()))
        )
    writer = IdempotentWriter(leader, vault, request.auth, request.user, key, request_hash)
    await writer.check_is_new()
    return writer
