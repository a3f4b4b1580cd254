"""Opens an SQLite database, which only one master may use."""

import os
import sqlite3
from pathlib import Path
from types import NoneType

from sqlalchemy import URL, Engine, StaticPool, create_engine, event

_PRAGMAS = (
    "journal_mode=WAL",
    "synchronous=FULL",
    "fullfsync=ON",
    "temp_store=MEMORY",
    "cache_size=-32768",
    "wal_autocheckpoint=4000",  # A page that several commits have written is copied to the database only once.
)

# The driver searches at length for a way to adapt each None. This function maps None to itself, at twice the speed.
sqlite3.register_adapter(NoneType, dict[None, None]().get)


def open_sqlite(path: Path) -> Engine:
    if not path.exists():  # Closing any descriptor of a file would drop this process's locks on it.
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # SQLite gives its other files the same mode.
    # A connection drops its page cache when another connection writes, so LIFO keeps commits on one connection.
    return _configured(create_engine(URL.create("sqlite", database=str(path)), max_overflow=40, pool_use_lifo=True))


def open_in_memory() -> Engine:
    """Open a database in memory, for the simulator."""
    return _configured(create_engine("sqlite://", poolclass=StaticPool))


def _configured(engine: Engine) -> Engine:
    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # By default, the driver begins no transaction for a read or for DDL.
        connection.isolation_level = None
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine
