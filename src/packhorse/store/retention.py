"""Exports old history to files of JSON lines, and then deletes it from the database.

The cut is made at a checkpoint, so that the remaining history can still be verified. The cut never passes an event that
a webhook has not yet received. Open occupancy ranges are kept, and so are their decisions.
"""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Engine, Table, exists, func, select

from packhorse.model.webhook import Webhook
from packhorse.store import schema
from packhorse.store.bulk import execute, inserts
from packhorse.store.database import transaction
from packhorse.store.recording import RecordedCommit, checkpoint_marks

Save = Callable[[str, bytes], None]  # It takes a file's name and content, and returns once the file is durable.

_ROWS_IN_A_FILE = {schema.checkpoints: 1, schema.recording: 200}
_ROWS = 5000
_DELETE_AT_ONCE = 500


def horizon(connection: Connection) -> int:
    """Return the `seq` of the last decision that has been deleted. Every later decision is in the database."""
    return connection.scalar(select(func.max(schema.exports.c.decision))) or 0


def whole_from(connection: Connection) -> float | None:
    """Return the time from which the history is complete, or None if nothing has been deleted."""
    is_cut = connection.scalar(select(exists().select_from(schema.exports)))
    return checkpoint_marks(connection)[0].at if is_cut else None


def export_and_delete(engine: Engine, before_s: float, save: Save, now_s: float) -> Iterator[int]:
    """Export and delete the history from before `before_s`.

    After each file, this yields the number of rows that it deleted. The caller may stop at any point.
    """
    with transaction(engine, "read") as connection:
        delivered = connection.scalar(select(func.min(schema.state_tables[Webhook].c.delivered)))
        marks = [each for each in checkpoint_marks(connection) if delivered is None or each.decision <= delivered]
    if cut := next((each for each in reversed(marks) if each.at <= before_s), None):
        for table, is_old in _old(cut, before_s).items():
            last = -1
            while rows := _read(engine, table, is_old, last):
                keys = [row[_key(table).name] for row in rows]
                # The name includes the cut's revision, so that a restored cell does not overwrite a file of other rows.
                name = f"{datetime.fromtimestamp(now_s, UTC):%Y-%m-%d}/{table.name}-{keys[0]:015}-{cut.revision}.jsonl"
                save(name, msgspec.json.Encoder().encode_lines(rows))
                _delete(engine, table, keys, name, now_s)
                last = keys[-1]
                yield len(rows)


def _old(cut: RecordedCommit, before_s: float) -> dict[Table, ColumnElement[bool]]:
    """Return the condition for old rows in each table, in order of deletion.

    Checkpoints come first, so that no replay starts where other rows are missing.
    """
    decisions, ranges = schema.decisions.c, schema.occupancy.c
    is_kept = exists().where(ranges.assignment == decisions.assignment)
    return {
        schema.checkpoints: schema.checkpoints.c.revision < cut.revision,
        schema.recording: schema.recording.c.revision <= cut.revision,
        schema.occupancy: (ranges.released_by <= cut.decision) & (ranges.closed <= before_s),
        schema.decisions: (decisions.seq <= cut.decision) & ~is_kept,
        schema.audit_entries: schema.audit_entries.c.revision <= cut.revision,
    }


def _key(table: Table) -> ColumnElement[Any]:
    return table.primary_key.columns[0]


def _read(engine: Engine, table: Table, is_old: ColumnElement[bool], after: int) -> list[dict[str, Any]]:
    query = select(table).where(is_old, _key(table) > after).order_by(_key(table))
    with transaction(engine, "read", slow=True) as connection:
        found = connection.execute(query.limit(_ROWS_IN_A_FILE.get(table, _ROWS)))
        names = list(map(str, found.keys()))
        rows = [dict(zip(names, row, strict=True)) for row in found]
    return [row | {"grounds": msgspec.Raw(row["grounds"])} for row in rows] if table is schema.decisions else rows


def _delete(engine: Engine, table: Table, keys: list[int], file: str, now_s: float) -> None:
    noted = file, now_s, keys[-1] if table is schema.decisions else 0
    with transaction(engine) as connection:
        execute(connection, inserts(connection.dialect, schema.exports, [noted], replace=True))
        for start in range(0, len(keys), _DELETE_AT_ONCE):
            connection.execute(table.delete().where(_key(table).in_(keys[start : start + _DELETE_AT_ONCE])))
