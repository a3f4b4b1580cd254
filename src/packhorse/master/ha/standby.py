"""One master's part in the election. Until it wins, it keeps a copy of the cell up to date.

Its methods block, and it has no threads or timers of its own, so the simulator runs it too.
"""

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
    def __init__(
        self, store: Store, settings: Settings, url: str, clock: Callable[[], Now], salt: int | None = None
    ) -> None:
        self._store, self._settings, self._url, self._clock, self._salt = store, settings, url, clock, salt
        self._election = Election()
        self._copy: Cell | None = None
        self._won: Counters | None = None
        self._time_origin_s = 0.0  # cell time less this master's monotonic clock, so its wall clock need not be right
        self.recent = RecentCommits(0)

    @property
    def leader_url(self) -> str:
        """Of another master that seems to lead."""
        lease = self._election.seen
        return lease.holder if lease and not self._won and lease.holder != self._url else ""

    @property
    def revision(self) -> int | None:
        return self.recent.revision if self._copy or self._won else None

    @property
    def copy(self) -> Cell | None:
        """Of the cell, while it stands by. `try_to_win` changes it."""
        return self._copy

    def holds_lease(self, *, grace_s: float = 0.0) -> bool:
        return not self._store.shared or self._election.holds(self._clock().monotonic_s - grace_s)

    def try_to_win(self, *, deferring: bool = False) -> bool:
        """One round of standing by. Loading comes first, so that a master that is warm already wins."""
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
        """Once it has won. The lease must be renewed meanwhile."""
        won = self._won
        if self._copy:
            self._catch_up()
        if not (self._copy and won and self._copy.counters.revision == won.revision):
            self._load()
        cell, self._copy = self._copy, None
        if not (cell and won and cell.counters.revision == won.revision):
            raise DeposedError("another master has taken over the cell")
        cell.counters, cell.now_s = won, max(self._time_origin_s + self._clock().monotonic_s, won.time_s)
        return cell

    def renew(self) -> None:
        if (won := self._won) and self._store.shared:
            asked_s = self._clock().monotonic_s
            self._store.renew(won.epoch)
            self._election.renewed(won.epoch, asked_s)

    def lost_sight(self) -> None:
        """The database is away. If it fails over it may lose commits, so the copy is no longer trusted."""
        self._election.lost_sight()
        self._copy = None

    def step_down(self) -> int | None:
        """This alone does not block. Returns the epoch that it had."""
        won, self._won = self._won, None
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
