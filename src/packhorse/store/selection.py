"""Describes which rows of the history a query asks for, and where its previous page ended."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from sqlalchemy import ColumnElement, Table, false, or_, tuple_

Condition = ColumnElement[bool]


class PageCursor(NamedTuple):
    """The last row of a page. Rows are ordered by time, and then by number."""

    at: float
    number: int


class Selection(Struct, frozen=True, kw_only=True):
    """The filters and the page of a history query. Its methods build the matching SQL conditions."""

    # Maps each namespace to the first revision that may be seen, because an earlier namespace with the same name
    # belonged to somebody else. None selects the whole cell.
    namespaces: Mapping[str, int] | None = None
    job: str | None = None
    task: int | None = None
    machine: str | None = None
    from_s: float | None = None
    to_s: float | None = None
    after: PageCursor | None = None
    skipped: int = 0  # replaces `after` for sums, whose rows have no time
    limit: int = 1000
    newest_first: bool = False  # only for decisions

    def whose(self, table: Table) -> list[Condition]:
        """Match the selected namespaces, job, task and machine."""
        columns = table.c
        found = [
            columns[name] == value for name in ("job", "task", "machine") if (value := getattr(self, name)) is not None
        ]
        if self.namespaces is not None:
            visible = (
                (columns.namespace == name) & (columns.revision >= since) for name, since in self.namespaces.items()
            )
            found.append(or_(false(), *visible))
        return found

    def when(self, at: ColumnElement[float]) -> list[Condition]:
        """Match a moment within the selected period."""
        return [
            *([] if self.from_s is None else [at >= self.from_s]),
            *([] if self.to_s is None else [at <= self.to_s]),
        ]

    def during(self, start: ColumnElement[float], end: ColumnElement[float]) -> list[Condition]:
        """Match a range that overlaps the selected period. A range with no end is still open."""
        ends_after: list[Condition] = [] if self.from_s is None else [end.is_(None) | (end >= self.from_s)]
        return ends_after if self.to_s is None else [*ends_after, start <= self.to_s]

    def beyond(self, at: ColumnElement[Any], number: ColumnElement[Any]) -> list[Condition]:
        """Match the rows that follow the previous page."""
        if self.after is None:
            return []
        return [tuple_(at, number) < tuple(self.after) if self.newest_first else tuple_(at, number) > tuple(self.after)]

    def order(self, *keys: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        return [each.desc() if self.newest_first else each for each in keys]
