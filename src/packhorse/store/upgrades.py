"""Reads a database's format, and runs the migrations that bring it up to date.

A format is named by the revision id of its migration. The ids have four digits, so they sort in order of age.
"""

import math
from functools import cache
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from packhorse.store.database import TooNewError, UnusableError, answer_timeout

BASELINE = "0008"  # the oldest format that can be opened

_MIGRATIONS = Path(__file__).with_name("migrations")


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    return config


@cache
def formats() -> list[str]:
    """Return every format that this release knows, oldest first."""
    return sorted(script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions())


def format_of(connection: Connection) -> str:
    """Return the database's format, or "" for an empty database. Raise UnusableError if the format is unknown."""
    found = MigrationContext.configure(connection).get_current_revision() or ""
    if not found or found in formats():
        return found
    if found < BASELINE:
        raise UnusableError(
            f"it is in format {found}, and the oldest that this Packhorse opens is {BASELINE}; use the Packhorse of "
            "commit e862d5f to restore it, if it is a backup, and to run a master on the database until it leads"
        )
    raise TooNewError(f"it was written by a newer Packhorse (format {found}); upgrade this one")


def upgrade(connection: Connection, to: str | None = None) -> None:
    """Migrate to the format `to`, by default the latest, inside the caller's transaction. Never migrate backwards."""
    if format_of(connection) < (to := to or formats()[-1]):
        config = _config()
        config.attributes["connection"] = connection
        with answer_timeout(connection, math.inf):
            command.upgrade(config, to)
