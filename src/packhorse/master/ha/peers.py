"""What a master knows of the other masters, and how many machines have reached it lately."""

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
from packhorse.store.roster import Roster, Seat
from packhorse.wire.api import MasterStatus

_STRUCK_AFTER_S = 86_400.0

log = logging.getLogger(__name__)


class Peers:
    def __init__(self, url: str, keys: Keys, roster: Roster) -> None:
        self.url, self._keys, self._roster, self._key_exchange = url, keys, roster, KeyExchange()
        self._seats = {url: (Seat(url, __version__), float("inf"))}  # each with when it last changed
        self._own_beats, self._strange_beats = list[int](), set[int]()

    @property
    def has_twin(self) -> bool:
        """Another master writes to this one's seat. One strange beat is only that of this master's last run."""
        return len(self._strange_beats) > 2

    @property
    def urls(self) -> list[str]:
        """This master's is first."""
        return [self.url, *(each for each in self._seats if each != self.url)]

    @property
    def best_standby(self) -> Seat | None:
        """Of the other masters that are ready to take over, the one that most machines have called, if any has been."""
        alive = (seat for seat, since_s in self._seats.values() if time.monotonic() - since_s < LEASE_S)
        called = (seat for seat in alive if seat.url != self.url and seat.revision is not None and seat.contacts)
        return max(called, key=lambda seat: seat.contacts, default=None)

    def attend(self, revision: int | None, contacts: int = 0) -> None:
        """It blocks. Whoever has the cell's key gives it to whoever asks there."""
        keys, key_exchange, now_s = self._keys, self._key_exchange, time.monotonic()
        own = Seat(self.url, __version__, time.time_ns(), revision)
        own = own._replace(contacts=contacts) if keys.has_key else own._replace(wants_key=key_exchange.address)
        seats, self._own_beats = {self.url: (own, now_s)}, [*self._own_beats[-100:], own.beat]
        for seat in self._roster.attend(own):
            if seat.url == self.url and seat.beat not in self._own_beats and not self.has_twin:
                self._strange_beats.add(seat.beat)
            before, since_s = self._seats.get(seat.url, (seat, now_s))
            seats[seat.url] = seat, since_s if before.beat == seat.beat else now_s
            if now_s - seats[seat.url][1] > _STRUCK_AFTER_S:
                self._roster.strike(seat)
            elif seat.wants_key and not seat.parcel and keys.has_key:
                log.info("giving the cell's key to the master at %s", seat.url, extra=event("key.given", url=seat.url))
                self._roster.hand_over(seat, key_exchange.wrap(keys.vault.key, seat.wants_key))
            elif seat.parcel and seat.wants_key == key_exchange.address and not keys.has_key:
                keys.keep(key_exchange.unwrap(seat.parcel))
        self._seats = seats

    def statuses(self, revision: int) -> list[MasterStatus]:
        """As the leader sees them."""
        found = []
        for seat, since_s in self._seats.values():
            silent = time.monotonic() - since_s > 2 * LEASE_S
            role: Literal["leader", "standby", "away"] = (
                "leader" if seat.url == self.url else "away" if silent else "standby"
            )
            at = revision if role == "leader" else None if silent else seat.revision
            found.append(MasterStatus(url=seat.url, role=role, version=seat.version, revision=at))
        return found


class Contacts:
    """Any thread may use it."""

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
