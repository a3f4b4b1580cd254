"""Each master's own list of the tokens that have been revoked, so that restoring a backup brings none of them back.

The list is a text file that only grows. A line is either the digest of a revoked token, or `cell SALT from REVISION`,
which says that a master has watched that cell's tokens from that revision.
"""

import asyncio
import contextlib
import math
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from packhorse.cell.cell import Cell
from packhorse.master.core.leader import Leader
from packhorse.model.change import Counters, Keyring

FILE = "revoked-tokens"

_COMPARE_EVERY_S = 1.0


class RevokedTokens:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._valid: set[str] | None = None
        self._keyring: Keyring | None = None
        self._compared_s = -math.inf

    async def follow(self, leader: Leader) -> None:
        """While this master leads. It wakes with each commit, so the list is written before the revocation's reply."""
        while leader.leading:
            self.compare(leader.cell)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_COMPARE_EVERY_S):
                    await leader.next_news().wait()

    def compare(self, cell: Cell) -> None:
        """Lists whatever has gone since the last call. Unless the tokens have plainly changed, it seldom looks."""
        if self._valid is None:
            append(self._home, [f"cell {cell.counters.salt} from {cell.counters.revision}"])
        elif (
            len(cell.holders) == len(self._valid)
            and cell.keyring is self._keyring
            and time.monotonic() - self._compared_s < _COMPARE_EVERY_S
        ):
            return
        elif gone := self._valid.difference(cell.holders):
            append(self._home, sorted(gone))
        self._valid, self._keyring, self._compared_s = set(cell.holders), cell.keyring, time.monotonic()


def read(home: Path) -> list[str]:
    """Nothing, if the directory has no list that this user can read."""
    try:
        return [line for line in (home / FILE).read_text(errors="replace").splitlines() if line]
    except OSError:
        return []


def append(home: Path, lines: Iterable[str]) -> None:
    with os.fdopen(os.open(home / FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:
        file.write("".join(f"\n{line}" for line in lines))  # so a line that a crash cut short spoils no other
        file.flush()
        os.fsync(file.fileno())


def reaches_back_to(lines: Iterable[str], counters: Counters) -> bool:
    """Whether the list was being kept at this moment of this cell."""
    starts = (re.fullmatch(f"cell {counters.salt} from ([0-9]+)", line) for line in lines)
    return any(start and int(start[1]) <= counters.revision for start in starts)
