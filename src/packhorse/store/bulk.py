"""Writes many rows with few statements.

The driver releases the GIL for each statement. While the event loop is busy, getting the GIL back takes milliseconds,
so one statement per row would starve the writer.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    Dialect,
    Executable,
    LargeBinary,
    Table,
    Text,
    bindparam,
    cast,
    func,
    literal_column,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

Row = tuple[object, ...]

_SIZES = [1024 >> n for n in range(11)]  # There are few sizes, so that the driver keeps each statement compiled.
_ROWS_AS_JSON = 4000
# A job's text may contain NUL, which PostgreSQL's text type cannot hold.
_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")


class Statement(NamedTuple):
    """SQL that is ready for the driver, with its parameters."""

    sql: str
    parameters: Any


class Call(NamedTuple):
    """A statement that SQLAlchemy has yet to compile."""

    statement: Executable
    values: dict[str, Any] | None = None


def execute(connection: Connection, statements: Iterable[Statement | Call]) -> None:
    for statement in statements:
        connection.exec_driver_sql(*statement) if isinstance(statement, Statement) else connection.execute(*statement)


def inserts(dialect: Dialect, table: Table, rows: Sequence[Row], *, replace: bool) -> Iterator[Statement]:
    """Yield statements that insert the rows. Each row must have a value for every column, in the table's order."""
    if dialect.name == "postgresql":  # psycopg binds each value in Python, so the rows are sent as one JSON parameter.
        for start in range(0, len(rows), _ROWS_AS_JSON):
            text = msgspec.json.encode(rows[start : start + _ROWS_AS_JSON]).decode()
            text = _NUL.sub(r"\1\\ufffd", text) if "\\u0000" in text else text
            yield Statement(_from_json(dialect, table, replace), {"rows": text})
        return
    start = 0
    for size in _SIZES:
        while len(rows) - start >= size:
            values = tuple(chain.from_iterable(rows[start : start + size]))
            yield Statement(_from_values(dialect, table, size, replace), values)
            start += size


@cache
def _from_values(dialect: Dialect, table: Table, size: int, replace: bool) -> str:
    row = f"({', '.join('?' * len(table.columns))})"
    return _compiled(dialect, table, sqlite.insert(table), replace).replace(row, ", ".join([row] * size))


@cache
def _from_json(dialect: Dialect, table: Table, replace: bool) -> str:
    rows = func.jsonb_array_elements(cast(bindparam("rows", type_=Text), postgresql.JSONB)).alias("each")
    values = [_parsed(literal_column(f"each ->> {at}"), column) for at, column in enumerate(table.columns)]
    statement = postgresql.insert(table).from_select(list(table.columns), select(*values).select_from(rows))
    return _compiled(dialect, table, statement, replace)


def _parsed(text: ColumnElement[str], column: ColumnElement[Any]) -> ColumnElement[Any]:
    is_bytes = isinstance(column.type, LargeBinary)
    return func.decode(text, literal_column("'base64'")) if is_bytes else cast(text, column.type)


def _compiled(dialect: Dialect, table: Table, statement: sqlite.Insert | postgresql.Insert, replace: bool) -> str:
    if replace:
        fresh = {column.name: statement.excluded[column.name] for column in table.columns if not column.primary_key}
        statement = statement.on_conflict_do_update(index_elements=table.primary_key, set_=fresh)
    return str(statement.compile(dialect=dialect))
