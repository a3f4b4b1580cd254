"""Provides what both databases share: transactions, and the errors that they raise."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal

from sqlalchemy import Connection
from sqlalchemy import Engine as Engine
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

# A "lease" transaction is one statement with no transaction around it, so a frozen process can hold no lock.
Purpose = Literal["write", "read", "lease"]

SLOW_S = 120.0
_DISK_FULL = "53100"
_NO_ROOM = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")


class StoreError(Exception):
    """The database failed. If a write failed, it may or may not have been committed."""


class AwayError(StoreError):
    """The database cannot be reached, or is restarting or failing over. A retry may soon succeed."""


class FullError(StoreError):
    """The database's disk is full."""


class DeposedError(StoreError):
    """Another master has taken over the cell."""


class LostCommitsError(StoreError):
    """The database is at an earlier revision than one that it has acknowledged."""


class UnusableError(StoreError):
    """The database cannot be used, and a retry would not help."""


class TooNewError(UnusableError):
    """The database is in a format that this release does not know yet."""


class TimedConnection:
    """A base class for a driver's connection that gives up on a silent server. SQLite has no server, and needs none."""

    answer_timeout_s = 8.0


@contextmanager
def answer_timeout(connection: Connection, timeout_s: float) -> Iterator[None]:
    """Within the block, let the server stay silent for this long before the connection is closed."""
    driver = connection.connection.driver_connection
    if not isinstance(driver, TimedConnection):
        yield
        return
    usual_s = driver.answer_timeout_s
    driver.answer_timeout_s = timeout_s
    try:
        yield
    finally:
        driver.answer_timeout_s = usual_s


@contextmanager
def transaction(engine: Engine, purpose: Purpose = "write", *, slow: bool = False) -> Iterator[Connection]:
    """Run a transaction, and turn every database failure into a StoreError.

    Pass `slow` for a transaction that may scan the whole history. The server then has `SLOW_S` seconds to answer.
    """
    try:
        with engine.connect() as connection:
            connection.execution_options(purpose=purpose)
            if engine.name == "postgresql" and purpose != "write":
                connection.execution_options(isolation_level="REPEATABLE READ" if purpose == "read" else "AUTOCOMMIT")
            with connection.begin(), answer_timeout(connection, SLOW_S) if slow else nullcontext():
                yield connection
    except SQLAlchemyError as error:
        cause = getattr(error, "orig", None) or error
        text = str(cause).strip().partition("\n")[0]
        if getattr(cause, "sqlstate", None) == _DISK_FULL or getattr(cause, "sqlite_errorname", None) in _NO_ROOM:
            raise FullError(text) from error
        away = isinstance(error, DBAPIError) and error.connection_invalidated
        raise (AwayError if away else StoreError)(text) from error
