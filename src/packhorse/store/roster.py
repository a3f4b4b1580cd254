"""Keeps the list of masters that share a database.

Through it, masters learn each other's addresses, and a new master gets the cell's key.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Engine, delete, select, update

from packhorse.store.bulk import inserts
from packhorse.store.database import transaction
from packhorse.store.schema import masters


class RosterEntry(NamedTuple):
    """One master's row in the roster."""

    url: str
    version: str = ""
    beat: int = 0  # a heartbeat, which keeps changing while the master runs
    revision: int | None = None  # the revision of the cell that the master has in memory
    wants_key: str | None = None  # the master's public key, while it lacks the cell's key
    wrapped_key: str | None = None  # the cell's key, encrypted for `wants_key`
    contacts: int = 0  # for a standby, how many machines have called it recently


def _row(entry: RosterEntry) -> dict[str, Any]:
    """Return the entry's columns in the table's order.

    Masters of different releases share the table, so its columns cannot change. A master that has the key needs no
    wrapped key, so the `parcel` column holds its contacts instead. Older releases ignore that value.
    """
    row = entry._asdict()
    row["parcel"] = row.pop("wrapped_key")
    if contacts := row.pop("contacts"):
        row["parcel"] = f"contacts {contacts}"
    return row


def _entry(row: Sequence[Any]) -> RosterEntry:
    entry = RosterEntry(*row)
    found = re.fullmatch(r"contacts ([0-9]+)", entry.wrapped_key or "")
    return entry._replace(wrapped_key=None, contacts=int(found[1])) if found else entry


class Roster:
    """The table of masters. Its methods block."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def check_in(self, own: RosterEntry) -> list[RosterEntry]:
        """Write this master's entry, and return all the entries as they were before.

        A wrapped key that was left for this master stays until the master has the cell's key.
        """
        with transaction(self._engine, "lease") as connection:
            entries = [_entry(row) for row in connection.execute(select(masters).order_by(masters.c.url))]
            values = _row(own)
            whole = tuple(values.values())
            if own.wants_key:
                del values["parcel"]
            same = update(masters).filter_by(url=own.url, wants_key=own.wants_key).values(values)
            if not connection.execute(same).rowcount:
                connection.exec_driver_sql(*next(inserts(connection.dialect, masters, [whole], replace=True)))
            return entries

    def leave_key(self, entry: RosterEntry, wrapped_key: str) -> None:
        """Leave the wrapped key for a master, unless that master has since published another public key."""
        with transaction(self._engine, "lease") as connection:
            connection.execute(
                update(masters).filter_by(url=entry.url, wants_key=entry.wants_key).values(parcel=wrapped_key)
            )

    def remove(self, entry: RosterEntry) -> None:
        """Remove a master's entry, unless its heartbeat has changed since it was read."""
        with transaction(self._engine, "lease") as connection:
            connection.execute(delete(masters).filter_by(url=entry.url, beat=entry.beat))
