"""Takes a master from standing by to leading, and back again whenever its memory may differ from the database."""

import asyncio
import contextlib
import gc
import logging
import threading
import time

from packhorse import __version__, background
from packhorse.cell.cell import Cell
from packhorse.control.controller import Controller
from packhorse.control.election import LeaderHandover, contact_window_s
from packhorse.files import SetupError
from packhorse.logbook import event
from packhorse.master.core.leader import Leader, LeaderUnavailableError, OrderSender, now
from packhorse.master.crypto.keys import Keys
from packhorse.master.ha.peers import Contacts, Peers
from packhorse.master.ha.revoked_tokens import RevokedTokens
from packhorse.master.ha.standby import Standby
from packhorse.master.threads import in_thread
from packhorse.model.access import machine_subject
from packhorse.model.backoff import Backoff
from packhorse.model.event import TookOver
from packhorse.model.leader_lease import LEASE_S, LOOK_EVERY_S, RENEW_EVERY_S
from packhorse.model.names import some
from packhorse.model.namespace import how_to_isolate
from packhorse.model.quantities import count
from packhorse.plugins import Policies
from packhorse.store.database import DeposedError, StoreError, TooNewError, UnusableError

_HUNG_S = 30.0  # An event loop that is stuck for this long loses its lease.
_BETWEEN_TERMS = Backoff(first_s=0.5, longest_s=5.0)
_NEWCOMER_S = 30.0
_LISTING_REVOKED = "listing revoked tokens"

log = logging.getLogger(__name__)


class Leadership:
    """Alternates this master between standing by and serving a term as the leader.

    A term ends when a commit fails, the lease is lost, or more machines can reach a standby than this master. The
    master then drops its cell, and stands by again. Tasks keep running throughout.
    """

    def __init__(self, leader: Leader, keys: Keys, peers: Peers) -> None:
        self._leader = leader
        self._store = leader.store
        self._keys = keys
        self._peers = peers
        self._standby = Standby(leader.store, leader.settings, peers.url, now)
        self.ready = asyncio.Event()  # set once this master has the keyring, and leads or knows the leader
        self.leader_url = ""
        self._epoch: int | None = None  # this term's epoch, once the master leads
        self._leader_changed = asyncio.Event()
        self._last_logged = ""
        self._started_s = self._loop_seen_s = time.monotonic()
        self._deposed = False
        self._loading = threading.Lock()  # A term may end while a thread is still loading its cell.
        self._contacts = Contacts()
        self._revoked = RevokedTokens(keys.path.parent)

    def next_change(self) -> asyncio.Event:
        """Return an event that is set when the leader changes."""
        return self._leader_changed

    @property
    def known_cell(self) -> Cell | None:
        """The leader's cell, or a standby's copy of it."""
        return self._leader.cell if self._leader.leading else self._standby.copy

    def note_contact(self, digest: str) -> None:
        """Count a call from an agent. Only a machine's credential counts, or anybody could unseat the leader."""
        cell = self.known_cell if self._store.shared else None
        if cell and (caller := cell.holders.get(digest)) and caller.subject.startswith(machine_subject("")):
            self._contacts.note(digest)

    async def serve(self, sender: OrderSender) -> None:
        stopping = threading.Event()
        pause_s = 0.0
        if self._store.shared:
            for work, run in (("renewing the lease", self._renew), ("updating the roster", self._update_roster)):
                background.repeat_on_a_thread(work, run, RENEW_EVERY_S, stopping)
        try:
            while True:
                await self._stand_by()
                began_s = time.monotonic()
                await self._serve_a_term(sender)
                # Every term makes all agents reconnect, so the pause grows while terms keep failing quickly.
                pause_s = _BETWEEN_TERMS.after_s(pause_s) if time.monotonic() - began_s < 30 else _BETWEEN_TERMS.first_s
                await asyncio.sleep(pause_s)
        finally:
            stopping.set()

    async def _stand_by(self) -> None:
        while True:
            try:
                if await in_thread(self._try_to_win):
                    return
                self._note_leader()
            except StoreError as error:
                self._handle_store_error(error)
            await asyncio.sleep(LOOK_EVERY_S if self.leader_url or self._store.shared else 1)

    def _try_to_win(self) -> bool:
        if keyring := self._store.keyring():
            if self._store.shared and not self._keys.has_key:
                return False
            self._keys.unlock(keyring)
        with self._loading:
            best = self._peers.best_standby
            won = self._standby.try_to_win(deferring=best is not None and best.contacts > self._contacts_as_standby())
            if cell := self._standby.copy:
                self._list_revoked_tokens(cell)
            return won

    def _list_revoked_tokens(self, cell: Cell) -> None:
        with background.contained(_LISTING_REVOKED):
            self._revoked.compare(cell)

    def _contacts_as_standby(self) -> int:
        cell = self._standby.copy
        return self._contacts.count(contact_window_s(self._leader.settings, len(cell.machines))) if cell else 0

    def _load(self) -> Controller:
        with self._loading:
            return Controller(self._standby.take_cell(), self._leader.settings, self._leader.policies, now())

    def _note_leader(self) -> None:
        self._set_leader_url(self._standby.leader_url)
        self._leader.step_down(LeaderUnavailableError("the masters are choosing a leader"))
        if self._peers.url_is_taken and time.monotonic() - self._started_s < _NEWCOMER_S:
            raise SetupError(f"another master advertises {self._peers.url}; give each its own first --advertise")
        if self._keys.contents and self.leader_url:
            self.ready.set()
            self._log_once(
                logging.INFO,
                f"standing by; the leader is {self.leader_url}",
                extra=event("master.standing_by", url=self.leader_url),
            )
        elif not self._keys.has_key and time.monotonic() - self._started_s > LEASE_S:
            wanted = f"waiting for the cell's key: start a master that has it, or copy it to {self._keys.path}"
            self._log_once(logging.WARNING, wanted, extra=event("key.wanted"))
            self._keys.look_again()

    def _handle_store_error(self, error: StoreError) -> None:
        """Handle a database error while standing by. Stop the master if a retry cannot help, and otherwise log it."""
        if isinstance(error, UnusableError) and (not self.ready.is_set() or isinstance(error, TooNewError)):
            raise SetupError(f"cannot use the database: {error}") from error
        self._standby.lost_sight()
        self._set_leader_url("")
        self._leader.step_down(error)
        self._log_once(
            logging.ERROR,
            f"{self._leader.unavailability}. Tasks keep running; trying again.",
            extra=event("database.failed"),
        )

    async def _serve_a_term(self, sender: OrderSender) -> None:
        self._deposed = False
        self._epoch = None
        self._loop_seen_s = time.monotonic()
        self._set_leader_url("")
        coroutines = {"leading": self._lead(sender), "watching the lease": self._watch_the_lease()}
        if self._store.shared:
            coroutines["watching the standbys"] = self._watch_the_standbys()
        work = [asyncio.create_task(background.essential(*each)) for each in coroutines.items()]
        try:
            done, _ = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except (SetupError, asyncio.CancelledError):
            self._leader.step_down(LeaderUnavailableError("the master is stopping"))
            raise
        except Exception as error:
            if not isinstance(error, StoreError | LeaderUnavailableError):
                log.exception("the loop failed", extra=event("leader.failed"))
            self._leader.step_down(error)
            self._log_once(
                logging.ERROR,
                f"{self._leader.unavailability}. Tasks keep running; standing by.",
                extra=event("master.stepped_down", epoch=self._epoch),
            )
        finally:
            for task in work:
                task.cancel()
            sender.end_term()
            self._contacts.clear()
            if (epoch := self._standby.step_down()) and self._store.shared:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await in_thread(self._store.resign, epoch)
        gc.collect()  # Free the old cell before a new one is loaded.

    async def _lead(self, sender: OrderSender) -> None:
        leader, standby = self._leader, self._standby
        controller = await in_thread(self._load)
        controller.handle(TookOver(__version__, await in_thread(Policies().versions)), now())
        if repairs := self._keys.repairs(controller.cell):
            controller.handle(repairs, now())
            first = controller.step(now())  # No agent is connected yet, so the step's messages are dropped.
            await leader.commit(first.batch, standby.recent)
            self._keys.unlock(repairs.keyring)
        leader.begin(controller, standby.recent, standby.holds_lease)
        self._epoch = epoch = controller.cell.counters.epoch
        self._log_once(logging.INFO, f"leading, in epoch {epoch}", extra=event("master.leading", epoch=epoch))
        self._set_leader_url("", changed=True)
        self._list_revoked_tokens(controller.cell)
        _warn_of_open_namespaces(controller.cell)
        self.ready.set()
        side_tasks = [
            background.start(
                _LISTING_REVOKED, background.restarting(_LISTING_REVOKED, lambda: self._revoked.follow(leader))
            ),
            background.start("looking at the database's replication", self._check_replication()),
        ]
        try:
            await leader.serve(sender)
        finally:
            for task in side_tasks:
                task.cancel()

    async def _check_replication(self) -> None:
        with contextlib.suppress(StoreError):
            if self._store.shared and await in_thread(self._store.replicates_asynchronously):
                log.warning(
                    "the database does not wait for its replicas, so if it fails together with this master, "
                    "acknowledged work can be lost; set synchronous_standby_names",
                    extra=event("database.asynchronous"),
                )

    async def _watch_the_standbys(self) -> None:
        """End the term when more machines reach a standby than reach this master."""
        leader = self._leader
        handover = LeaderHandover(time.monotonic())
        while True:
            await asyncio.sleep(RENEW_EVERY_S)
            # While this master itself refuses agents, the counts prove nothing.
            if not leader.leading or leader.is_crowded():
                handover = LeaderHandover(time.monotonic())
                continue
            window_s = contact_window_s(leader.settings, len(leader.cell.machines))
            own = self._contacts.count(window_s)
            best = self._peers.best_standby
            if handover.is_due(own, best.contacts if best else 0, window_s, time.monotonic()) and best:
                raise LeaderUnavailableError(
                    f"this master yields to {best.url}, which {count(best.contacts, 'machine')} can reach, "
                    f"while {own:,} can reach this one"
                )

    async def _watch_the_lease(self) -> None:
        """End the term when the lease is lost.

        A short database outage is tolerated. After a longer one there may be a new leader, so the agents must be
        dropped.
        """
        while not self._deposed:
            self._loop_seen_s = time.monotonic()
            await asyncio.sleep(LOOK_EVERY_S / 2)
            if not self._standby.holds_lease(grace_s=self._leader.settings.poll_interval_s):
                raise StoreError("it has not answered in time to renew the lease")
        raise DeposedError("another master has taken over the cell")

    def _renew(self) -> None:
        """Renew the lease. This runs on its own thread, so that a long step does not lose the lease."""
        try:
            if time.monotonic() - self._loop_seen_s < _HUNG_S:
                self._standby.renew()
        except DeposedError:
            self._deposed = True
        except StoreError:
            pass  # If this lasts, the lease runs out and `_watch_the_lease` reports it.

    def _update_roster(self) -> None:
        with contextlib.suppress(StoreError):  # The election meets the same error, and reports it.
            self._peers.check_in(self._standby.revision, self._contacts_as_standby())

    def _set_leader_url(self, url: str, *, changed: bool = False) -> None:
        if changed or url != self.leader_url:
            self.leader_url = url
            self._leader_changed.set()
            self._leader_changed = asyncio.Event()

    def _log_once(self, level: int, text: str, extra: dict[str, object]) -> None:
        if text != self._last_logged:
            log.log(level, "%s", text, extra=extra)
        self._last_logged = text


def _warn_of_open_namespaces(cell: Cell) -> None:
    if names := sorted(name for name, tenant in cell.tenants.items() if not tenant.spec.isolation):
        log.warning(
            "isolation is off in %s, so any host or task can connect to the tasks there. %s",
            some(names, 10),
            how_to_isolate(names[0] if len(names) == 1 else "NAME"),
            extra=event("namespace.open", namespaces=len(names)),
        )
