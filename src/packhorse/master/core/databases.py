"""Opens the database that `--database` names."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from packhorse.files import SetupError, claim_directory
from packhorse.store import sqlite
from packhorse.store.database import AwayError, Engine, StoreError, transaction

Database = Path | str  # an SQLite file, or a PostgreSQL URL

_PATIENCE_S = 10.0
_MOVED = "database-elsewhere"


def chosen(home: Path, database: Database | None) -> Database:
    """Return the database to use, which is `cell.db` in the master's directory by default.

    A cell that has moved to another database leaves a stale `cell.db` behind, so the default is then refused.
    """
    if database is None and (home / _MOVED).exists():
        raise SetupError(f"the cell of {home} is in another database; name it with --database or PACKHORSE_DATABASE")
    return database or home / "cell.db"


def remember(home: Path, database: Database) -> None:
    """Record in the master's directory whether the cell is in a database other than the default."""
    with contextlib.suppress(OSError):
        if database == home.resolve() / "cell.db":
            (home / _MOVED).unlink(missing_ok=True)
        else:
            (home / _MOVED).write_text("While this file exists, masters and backups here need --database.\n")


@contextlib.contextmanager
def opened(database: Database, *, exclusively: bool) -> Iterator[Engine]:
    """Open a database. A database failure inside the block becomes a SetupError that names the database."""
    with contextlib.ExitStack() as stack:
        try:
            engine = _sqlite(database, stack, exclusively) if isinstance(database, Path) else _postgres(database)
            stack.callback(engine.dispose)
            yield engine
        except StoreError as error:
            raise SetupError(
                f"cannot use {database if isinstance(database, Path) else 'the database'}: {error}"
            ) from error


def _sqlite(path: Path, stack: contextlib.ExitStack, exclusively: bool) -> Engine:
    if exclusively:
        advice = "SQLite has room for one; several masters need --database postgresql://..."
        stack.enter_context(
            claim_directory(path.parent, path.name, refusal=f"a master is using {path} already. {advice}")
        )
    return sqlite.open_sqlite(path)


def _postgres(url: str) -> Engine:
    from packhorse.store.postgres import open_postgres  # Only a master on PostgreSQL loads psycopg.

    engine = open_postgres(url)
    give_up_s = time.monotonic() + _PATIENCE_S
    while True:
        try:
            with transaction(engine, "lease"):
                return engine
        except AwayError:
            if time.monotonic() > give_up_s:
                raise
            time.sleep(0.25)
