"""Opens a PostgreSQL database, which several masters may share.

A session keeps nothing from one transaction to the next: no prepared statement, setting, lock or cursor. So a pooler
such as PgBouncer may use a different server connection for each transaction.
"""

import os
import re
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeVar, cast

import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict
from sqlalchemy import Connection, Engine, create_engine, event
from sqlalchemy.engine import ExceptionContext

from packhorse.model.leader_lease import LEASE_S
from packhorse.store.database import AwayError, TimedConnection, UnusableError

# With these defaults, a master notices within seconds that a server has vanished.
_DEFAULTS = {
    "application_name": "packhorse",
    "client_encoding": "utf8",
    "connect_timeout": "2",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "5000",
}
_REFUSAL = re.compile(
    r"authentication failed|no password|no pg_hba|does not exist|permission denied|invalid \w+ value"
    r"|no such (database|user)|unsupported startup parameter"  # PgBouncer's messages
)
_FIRST_ANSWER_S = 2.0
_T = TypeVar("_T")
# These SQLSTATE prefixes mean that the server is read-only, is shutting down or has crashed, or that a pooler has lost
# its connection to the server.
_CONNECTION_IS_USELESS = ("25006", "57P0", "08")

# The first setting ends a frozen master's transaction before its lease runs out. The second makes a commit wait for the
# disk and for any synchronous replicas, even if the server's default asks for less.
_WRITE_SETTINGS = f"""
SELECT set_config('idle_in_transaction_session_timeout', '{int(LEASE_S * 900)}', true),
       set_config('synchronous_commit',
           CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true)
"""


class _Connection(psycopg.Connection[Any], TimedConnection):
    """A connection that closes if the server is silent for too long.

    TCP cannot detect a frozen server, because that server's kernel still answers.
    """

    def wait(self, gen: Generator[Any, Any, _T], *rest: Any, **more: Any) -> _T:
        def watched() -> Generator[Any, Any, _T]:
            ready = None
            heard_s = time.monotonic()
            while ready is None or ready or time.monotonic() - heard_s < self.answer_timeout_s:
                heard_s = time.monotonic() if ready else heard_s
                try:
                    ready = yield gen.send(ready)
                except StopIteration as end:
                    return cast(_T, end.value)
            self.pgconn.finish()
            raise psycopg.OperationalError(f"it has not answered for {self.answer_timeout_s:g} s")

        return super().wait(watched(), *rest, **more)


def open_postgres(url: str) -> Engine:
    """Return an engine for a libpq connection URL, which may name several hosts."""
    try:
        settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
    except psycopg.Error:  # Its message could quote the password.
        raise UnusableError("write postgresql://USER:PASSWORD@HOST:PORT/NAME, with any odd character as %XX") from None

    def connect() -> _Connection:
        try:
            return _connect_to_primary(settings)
        except psycopg.Error as error:
            text = " ".join(str(error).partition("\n")[0].split()).removeprefix("connection failed: ")
            raise (UnusableError if _REFUSAL.search(text) else AwayError)(text) from None

    engine = create_engine("postgresql+psycopg://", creator=connect, pool_size=4, max_overflow=40)
    event.listen(engine, "begin", _begin)
    event.listen(engine, "handle_error", _notice_useless_connection)
    return engine


def _connect_to_primary(settings: dict[str, Any]) -> _Connection:
    """Connect to the first host that accepts writes.

    libpq would choose a host by what the host reports on connecting, and a pooler may report what was true before a
    failover.
    """
    *others, last = conninfo_attempts(settings)
    for host in others:
        with suppress(psycopg.Error):
            return _connect_if_writable(host)
    return _connect_if_writable(last)


def _connect_if_writable(host: dict[str, Any]) -> _Connection:
    connection = _Connection.connect(**host, prepare_threshold=None, autocommit=True)
    try:
        connection.answer_timeout_s = _FIRST_ANSWER_S  # A pooler accepts a client even if its server is down.
        if connection.execute("SHOW transaction_read_only").fetchone() != ("off",):
            raise psycopg.OperationalError("the server is read-only")
        del connection.answer_timeout_s
        connection.autocommit = False
    except BaseException:
        connection.close()
        raise
    return connection


def first_host(url: str) -> str:
    """Return the first host that the URL names, or "" if that is a Unix socket."""
    host = str(conninfo_to_dict(url).get("host") or os.environ.get("PGHOST", "")).partition(",")[0]
    return "" if host.startswith(("/", "@")) else host


def _begin(connection: Connection) -> None:
    if connection.get_execution_options().get("purpose") == "write":
        connection.exec_driver_sql(_WRITE_SETTINGS)


def _notice_useless_connection(context: ExceptionContext) -> None:
    """Treat an error that makes the connection useless as a disconnect.

    A primary that has become a replica may keep its connections open, and a pooler reports a lost server before it
    closes the connection.
    """
    if (getattr(context.original_exception, "sqlstate", None) or "").startswith(_CONNECTION_IS_USELESS):
        context.is_disconnect = True
