"""Takes part in the election for one master, and keeps a copy of the cell up to date until that master wins."""

from collections.abc import Callable

from packhorse.cell.cell import Cell
from packhorse.control.election import Election
from packhorse.master.core.recent_commits import RecentCommits
from packhorse.model.change import Counters
from packhorse.model.event import Now
from packhorse.model.settings import Settings
from packhorse.store.database import DeposedError, StoreError
from packhorse.store.store import Store


class Standby:
    """One master's candidacy and its copy of the cell.

    Its methods block unless they say otherwise. It has no threads or timers, so the simulator can run it too.
    """

    def __init__(
        self, store: Store, settings: Settings, url: str, clock: Callable[[], Now], salt: int | None = None
    ) -> None:
        self._store = store
        self._settings = settings
        self._url = url
        self._clock = clock
        self._salt = salt
        self._election = Election()
        self._copy: Cell | None = None
        self._won: Counters | None = None
        # Cell time minus this master's monotonic clock. With it, this master's wall clock need not be right.
        self._time_origin_s = 0.0
        self.recent = RecentCommits(0)

    @property
    def leader_url(self) -> str:
        """The URL of another master that seems to lead, or ""."""
        lease = self._election.seen
        return lease.holder if lease and not self._won and lease.holder != self._url else ""

    @property
    def revision(self) -> int | None:
        return self.recent.revision if self._copy or self._won else None

    @property
    def copy(self) -> Cell | None:
        """The copy of the cell while this master stands by. `try_to_win` changes it."""
        return self._copy

    def holds_lease(self, *, grace_s: float = 0.0) -> bool:
        return not self._store.shared or self._election.holds(self._clock().monotonic_s - grace_s)

    def try_to_win(self, *, deferring: bool = False) -> bool:
        """Update the copy, claim the lease if it is free, and return whether this master won.

        The copy is updated first, so that a master which already has the cell in memory wins.
        """
        try:
            lease = self._store.lease() if self._store.shared else None
            may_take = lease is None or self._election.may_take(lease, self._clock().monotonic_s, deferring=deferring)
            if lease:
                self._catch_up()
            asked_s = self._clock().monotonic_s
            self._won = self._store.claim(self._url, lease, self._salt) if may_take else None
        except StoreError:
            self.lost_sight()
            raise
        if self._won:
            self._election.renewed(self._won.epoch, asked_s)
        return self._won is not None

    def take_cell(self) -> Cell:
        """Hand over the up-to-date cell after winning. Another thread must renew the lease meanwhile."""
        won = self._won
        if self._copy:
            self._catch_up()
        if not (self._copy and won and self._copy.counters.revision == won.revision):
            self._load()
        cell = self._copy
        self._copy = None
        if not (cell and won and cell.counters.revision == won.revision):
            raise DeposedError("another master has taken over the cell")
        cell.counters = won
        cell.now_s = max(self._time_origin_s + self._clock().monotonic_s, won.time_s)
        return cell

    def renew(self) -> None:
        if (won := self._won) and self._store.shared:
            asked_s = self._clock().monotonic_s
            self._store.renew(won.epoch)
            self._election.renewed(won.epoch, asked_s)

    def lost_sight(self) -> None:
        """Discard the copy when the database is away, because a failover of the database may lose commits."""
        self._election.lost_sight()
        self._copy = None

    def step_down(self) -> int | None:
        """End the term without blocking, and return the term's epoch if there was a term."""
        won = self._won
        self._won = None
        self.lost_sight()
        return won.epoch if won else None

    def _catch_up(self) -> None:
        while cell := self._copy:
            batches = self._store.batches_after(cell.counters.revision)
            if batches == []:
                return
            if batches is None or batches[0].counters.revision != cell.counters.revision + 1:
                break
            for batch in batches:
                cell.follow(batch)
                self.recent.add(batch)
            self._time_origin_s = cell.now_s - self._clock().monotonic_s
        self._load()

    def _load(self) -> None:
        self._copy = None
        if snapshot := self._store.load():
            self.recent = RecentCommits(snapshot.counters.revision)
            self._copy = Cell(snapshot, self._settings, (now := self._clock()).wall_s)
            self._time_origin_s = self._copy.now_s - now.monotonic_s
