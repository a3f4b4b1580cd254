"""Tracks the other masters, and how many machines have reached this master recently."""

import logging
import threading
import time
from collections import OrderedDict
from typing import Literal

from packhorse import __version__
from packhorse.logbook import event
from packhorse.master.crypto.key_exchange import KeyExchange
from packhorse.master.crypto.keys import Keys
from packhorse.model.leader_lease import LEASE_S
from packhorse.store.roster import Roster, RosterEntry
from packhorse.wire.api import MasterStatus

_REMOVE_AFTER_S = 86_400.0

log = logging.getLogger(__name__)


class Peers:
    """This master's view of the roster. One thread calls `check_in`, and any thread may read the view."""

    def __init__(self, url: str, keys: Keys, roster: Roster) -> None:
        self.url = url
        self._keys = keys
        self._roster = roster
        self._key_exchange = KeyExchange()
        # by URL, each with the time when its heartbeat last changed
        self._entries = {url: (RosterEntry(url, __version__), float("inf"))}
        self._own_beats = list[int]()
        self._unknown_beats = set[int]()

    @property
    def url_is_taken(self) -> bool:
        """Whether another master advertises this master's URL, and so writes to its roster entry.

        A single unknown heartbeat may be from this master's previous run.
        """
        return len(self._unknown_beats) > 2

    @property
    def urls(self) -> list[str]:
        """The URLs of all masters, with this master's first."""
        return [self.url, *(each for each in self._entries if each != self.url)]

    @property
    def best_standby(self) -> RosterEntry | None:
        """The ready standby that the most machines have called, or None if no ready standby has been called."""
        alive = (entry for entry, since_s in self._entries.values() if time.monotonic() - since_s < LEASE_S)
        called = (entry for entry in alive if entry.url != self.url and entry.revision is not None and entry.contacts)
        return max(called, key=lambda entry: entry.contacts, default=None)

    def check_in(self, revision: int | None, contacts: int = 0) -> None:
        """Update this master's roster entry, and read the others. This blocks.

        A master that has the cell's key gives it to every master that asks for it in the roster.
        """
        keys = self._keys
        key_exchange = self._key_exchange
        now_s = time.monotonic()
        own = RosterEntry(self.url, __version__, time.time_ns(), revision)
        own = own._replace(contacts=contacts) if keys.has_key else own._replace(wants_key=key_exchange.public_key)
        entries = {self.url: (own, now_s)}
        self._own_beats = [*self._own_beats[-100:], own.beat]
        for entry in self._roster.check_in(own):
            if entry.url == self.url and entry.beat not in self._own_beats and not self.url_is_taken:
                self._unknown_beats.add(entry.beat)
            before, since_s = self._entries.get(entry.url, (entry, now_s))
            entries[entry.url] = entry, since_s if before.beat == entry.beat else now_s
            if now_s - entries[entry.url][1] > _REMOVE_AFTER_S:
                self._roster.remove(entry)
            elif entry.wants_key and not entry.wrapped_key and keys.has_key:
                log.info(
                    "giving the cell's key to the master at %s", entry.url, extra=event("key.given", url=entry.url)
                )
                self._roster.leave_key(entry, key_exchange.wrap(keys.vault.key, entry.wants_key))
            elif entry.wrapped_key and entry.wants_key == key_exchange.public_key and not keys.has_key:
                keys.keep(key_exchange.unwrap(entry.wrapped_key))
        self._entries = entries

    def statuses(self, revision: int) -> list[MasterStatus]:
        """Describe every master. Only the leader calls this, with its own revision."""
        found = []
        for entry, since_s in self._entries.values():
            silent = time.monotonic() - since_s > 2 * LEASE_S
            role: Literal["leader", "standby", "away"] = (
                "leader" if entry.url == self.url else "away" if silent else "standby"
            )
            at = revision if role == "leader" else None if silent else entry.revision
            found.append(MasterStatus(url=entry.url, role=role, version=entry.version, revision=at))
        return found


class Contacts:
    """Counts the machines that have called this master recently. Any thread may use it."""

    def __init__(self) -> None:
        self._heard_s = OrderedDict[str, float]()  # by the digest of a machine's credential, oldest first
        self._lock = threading.Lock()

    def note(self, digest: str) -> None:
        with self._lock:
            self._heard_s[digest] = time.monotonic()
            self._heard_s.move_to_end(digest)

    def count(self, within_s: float) -> int:
        with self._lock:
            while self._heard_s and time.monotonic() - next(iter(self._heard_s.values())) > within_s:
                self._heard_s.popitem(last=False)
            return len(self._heard_s)

    def clear(self) -> None:
        with self._lock:
            self._heard_s.clear()
