"""Implements `packhorse backup` and `packhorse restore`.

Both use the database directly, so they need no leader and put no load on one.
"""

import logging
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from packhorse.files import SetupError, claim_directory, sync_directory
from packhorse.logbook import event
from packhorse.master.core.databases import Database, chosen, opened, remember
from packhorse.master.crypto.keys import Keys
from packhorse.master.ha import revoked_tokens
from packhorse.model.access import Credential, machine_subject
from packhorse.model.change import Counters, Keyring
from packhorse.store.backup import BackupContents, BadBackupError, restore_backup, write_backup

log = logging.getLogger(__name__)


def back_up(home: Path, database: Database | None, path: Path, *, with_key: bool) -> BackupContents:
    """Write a backup. The file appears complete or not at all."""
    database = chosen(home, database)
    keys = Keys(home)
    if isinstance(database, Path) and not database.is_file():
        raise SetupError(f"there is no {database}; give the --dir and the --database that the master has")

    def key_for(keyring: Keyring | None) -> bytes | None:
        if with_key and keyring:
            keys.unlock(keyring)
        return keys.vault.key if with_key else None

    with (
        opened(database, exclusively=False) as engine,
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as place,
    ):
        (draft := Path(place, "draft")).touch(0o600)
        with draft.open("wb") as file:
            contents = write_backup(engine, draft, home.resolve(), key_for)
            os.fsync(file.fileno())
        draft.replace(path)
    sync_directory(path.parent)
    return contents


def restore(home: Path, database: Database | None, path: Path) -> BackupContents:
    """Restore a backup into an empty database. Save the backup's key in `home` if there is no key there."""

    def take_key(keyring: Keyring | None, key: bytes | None) -> None:
        keys = Keys(home)
        if key and not keys.has_key:
            keys.keep(key)
        if keyring:
            keys.unlock(keyring)

    database = chosen(home := home.resolve(), database)
    with claim_directory(home, "master"), opened(database, exclusively=True) as engine:
        try:
            contents = restore_backup(path, engine, home, time.time(), take_key, partial(_revoked_since, home))
        except BadBackupError as error:
            raise SetupError(f"cannot restore {path}: {error}") from None
    remember(home, database)
    return contents


def _revoked_since(home: Path, counters: Counters, tokens: list[Credential], origin: Path | None) -> list[Credential]:
    """Return the tokens that a restore must drop, by the lists in `home` and in the directory that was backed up.

    If no list goes back to the backup, any token may have been revoked. Then all tokens are dropped except those of
    machines, whose agents would otherwise have to join again.
    """
    here = revoked_tokens.read(home)
    lines = {*here, *(revoked_tokens.read(origin) if origin else ())}
    revoked_tokens.append(home, sorted(lines.difference(here)))
    if revoked_tokens.reaches_back_to(lines, counters):
        return [each for each in tokens if each.digest in lines]
    if origin is None:
        log.warning(
            "The backup is from a release that kept no list of revoked tokens. Check `packhorse token list`.",
            extra=event("restore.unchecked"),
        )
        return [each for each in tokens if each.digest in lines]
    log.warning(
        "There is no list of the tokens that were revoked since the backup, so all but the machines' are revoked now. "
        "The master will write a new client.toml and join-token. To keep the others, copy %s from a master's directory "
        "to %s, and restore again into an empty database.",
        revoked_tokens.FILE,
        home,
        extra=event("restore.unchecked"),
    )
    return [each for each in tokens if each.digest in lines or not each.subject.startswith(machine_subject(""))]
