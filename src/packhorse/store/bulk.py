"""Writes many rows with few statements.

The driver gives up the GIL for each statement it runs. While the event loop is busy, getting it back takes
milliseconds, so a statement per row would starve the writer.
"""

from collections.abc import Sequence
from functools import cache
from itertools import chain

from sqlalchemy import Connection, Dialect, Table, bindparam
from sqlalchemy.dialects.sqlite import insert

Row = tuple[object, ...]

_SIZES = (256, 64, 16, 4, 1)  # few, so that each statement is compiled once


def write_rows(connection: Connection, table: Table, rows: Sequence[Row], *, replace: bool) -> None:
    """Each row has a value for every column, in the table's order."""
    start = 0
    for size in _SIZES:
        while len(rows) - start >= size:
            values = tuple(chain.from_iterable(rows[start : start + size]))
            connection.exec_driver_sql(_statement(connection.dialect, table, size, replace), values)
            start += size


@cache
def _statement(dialect: Dialect, table: Table, size: int, replace: bool) -> str:
    statement = insert(table).values(
        [{column.name: bindparam(f"{column.name}_{row}") for column in table.columns} for row in range(size)]
    )
    if replace:
        fresh = {column.name: statement.excluded[column.name] for column in table.columns if not column.primary_key}
        statement = statement.on_conflict_do_update(index_elements=table.primary_key, set_=fresh)
    return str(statement.compile(dialect=dialect))
