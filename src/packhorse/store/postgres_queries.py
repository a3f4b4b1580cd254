"""Runs the SQL that only PostgreSQL needs. This module imports no driver, so a master on SQLite can load it cheaply."""

from sqlalchemy import Connection


def lock_for_setup(connection: Connection) -> None:
    """Keep every other master from creating, upgrading or restoring the cell until this transaction ends."""
    connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('packhorse ' || current_schema()))")


def replicates_asynchronously(connection: Connection) -> bool:
    """Return whether the server has replicas, and acknowledges commits without waiting for any of them."""
    query = "SELECT current_setting('synchronous_standby_names') = '' AND EXISTS (SELECT FROM pg_stat_replication)"
    return bool(connection.exec_driver_sql(query).scalar())


def end_frozen_writers(connection: Connection) -> None:
    """End every other session that is writing to the `cell` table.

    The server's idle timeout does not apply to a master that froze in the middle of sending a statement.
    """
    connection.exec_driver_sql(
        "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid) "
        "WHERE relation = 'cell'::regclass AND mode = 'RowExclusiveLock' AND datname = current_database() "
        "AND usename = current_user AND pid <> pg_backend_pid()"
    )
