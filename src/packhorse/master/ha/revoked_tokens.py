"""Keeps each master's own list of revoked tokens and sign-in rules, so that restoring a backup brings none back.

The list is an append-only text file, with three kinds of line:

- the digest of a revoked token;
- `cell SALT from REVISION`, which says that a master has watched that cell's tokens since that revision;
- `sign-in SALT at REVISION JSON`, which gives that cell's sign-in settings at that revision, without their secrets.
"""

import asyncio
import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import msgspec

from packhorse.cell.cell import Cell
from packhorse.master.core.leader import Leader
from packhorse.model.access import Credential
from packhorse.model.change import Counters, Keyring
from packhorse.model.sign_in import SignInSettings

FILE = "revoked-tokens"

_COMPARE_EVERY_S = 1.0


class RevokedTokens:
    """Notices the tokens that disappear from the cell, and appends them to the list."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._valid: dict[str, Credential] | None = None
        self._keyring: Keyring | None = None
        self._sign_in: SignInSettings | None = None
        self._ended = 0
        self._compared_s = -math.inf

    async def follow(self, leader: Leader) -> None:
        """Keep the list up to date while this master leads.

        This wakes at each commit, so the list is written before the revocation gets its reply.
        """
        while leader.leading:
            self.compare(leader.cell)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_COMPARE_EVERY_S):
                    await leader.nearest_commit().wait()

    def compare(self, cell: Cell) -> None:
        """Append the tokens that have gone since the last comparison, and the sign-in settings if they are new.

        Unless a token has gone or the keyring has changed, this compares at most once a second.
        """
        if cell.sign_in is not self._sign_in:
            if cell.sign_in != self._sign_in:
                append(self._home, [_sign_in_line(cell)])
            self._sign_in = cell.sign_in
        if self._valid is None:
            append(self._home, [f"cell {cell.counters.salt} from {cell.counters.revision}"])
        elif (
            cell.credentials_ended == self._ended
            and len(cell.holders) >= len(self._valid)
            and cell.keyring is self._keyring
            and time.monotonic() - self._compared_s < _COMPARE_EVERY_S
        ):
            self._valid.update(islice(reversed(cell.holders.items()), len(cell.holders) - len(self._valid)))  # the new
            return
        elif gone := [
            digest
            for digest in self._valid.keys() - cell.holders.keys()
            # No restore can revive a session that has expired, and there are many of those.
            if not (self._valid[digest].session and self._valid[digest].expired(time.time()))
        ]:
            append(self._home, sorted(gone))
        self._valid = dict(cell.holders)
        self._keyring, self._ended = cell.keyring, cell.credentials_ended
        self._compared_s = time.monotonic()


def read(home: Path) -> list[str]:
    """Return the list's lines, or no lines if the directory has no list that this user can read."""
    try:
        return [line for line in (home / FILE).read_text(errors="replace").splitlines() if line]
    except OSError:
        return []


def append(home: Path, lines: Iterable[str]) -> None:
    with os.fdopen(os.open(home / FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:
        # The newline comes first, so a line that a crash cut short spoils no other line.
        file.write("".join(f"\n{line}" for line in lines))
        file.flush()
        os.fsync(file.fileno())


def reaches_back_to(lines: Iterable[str], counters: Counters) -> bool:
    """Return whether the list was already being kept for this cell at the revision in `counters`."""
    starts = (re.fullmatch(f"cell {counters.salt} from ([0-9]+)", line) for line in lines)
    return any(start and int(start[1]) <= counters.revision for start in starts)


def later_sign_in(lines: Iterable[str], counters: Counters) -> list[SignInSettings]:
    """Return all the sign-in settings that the cell is known to have had from the revision in `counters` on."""
    found = []
    for line in lines:
        noted = re.fullmatch(f"sign-in {counters.salt} at ([0-9]+) (.*)", line)
        if noted and int(noted[1]) >= counters.revision:
            with contextlib.suppress(msgspec.DecodeError):  # A crash cut the line short.
                found.append(msgspec.json.decode(noted[2], type=SignInSettings))
    return found


def _sign_in_line(cell: Cell) -> str:
    # The json module writes only ASCII, so nothing in a rule can be read back as the end of a line.
    settings = json.dumps(msgspec.to_builtins(cell.sign_in.without_secrets()))
    return f"sign-in {cell.counters.salt} at {cell.counters.revision} {settings}"
