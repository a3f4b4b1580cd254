"""Which part of the record a question is about, and where its last page ended."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from sqlalchemy import ColumnElement, Table, false, or_, tuple_

Condition = ColumnElement[bool]


class PageCursor(NamedTuple):
    """Rows are in order of time, and then of their number."""

    at: float
    number: int


class Selection(Struct, frozen=True, kw_only=True):
    # Each from a revision on, since an earlier namespace of the same name was somebody else's. None is the whole cell.
    namespaces: Mapping[str, int] | None = None
    job: str | None = None
    task: int | None = None
    machine: str | None = None
    from_s: float | None = None
    to_s: float | None = None
    after: PageCursor | None = None
    skipped: int = 0  # in its place, for sums, which have no time
    limit: int = 1000
    newest_first: bool = False  # for decisions

    def whose(self, table: Table) -> list[Condition]:
        columns = table.c
        found = [
            columns[name] == value for name in ("job", "task", "machine") if (value := getattr(self, name)) is not None
        ]
        if self.namespaces is not None:
            each = (
                (columns.namespace == name) & (columns.revision >= since) for name, since in self.namespaces.items()
            )
            found.append(or_(false(), *each))
        return found

    def when(self, at: ColumnElement[float]) -> list[Condition]:
        return [
            *([] if self.from_s is None else [at >= self.from_s]),
            *([] if self.to_s is None else [at <= self.to_s]),
        ]

    def during(self, start: ColumnElement[float], end: ColumnElement[float]) -> list[Condition]:
        """For ranges, of which one that has no end goes on."""
        ends_after: list[Condition] = [] if self.from_s is None else [end.is_(None) | (end >= self.from_s)]
        return ends_after if self.to_s is None else [*ends_after, start <= self.to_s]

    def beyond(self, at: ColumnElement[Any], number: ColumnElement[Any]) -> list[Condition]:
        if self.after is None:
            return []
        return [tuple_(at, number) < tuple(self.after) if self.newest_first else tuple_(at, number) > tuple(self.after)]

    def order(self, *keys: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        return [each.desc() if self.newest_first else each for each in keys]
