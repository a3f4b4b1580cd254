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
from packhorse.model.quantities import count
from packhorse.plugins import Policies
from packhorse.store.database import DeposedError, StoreError, TooNewError, UnusableError

_HUNG_S = 30.0  # a loop that is stuck for this long loses its lease
_BETWEEN_TERMS = Backoff(first_s=0.5, longest_s=5.0)
_NEWCOMER_S = 30.0
_LISTING = "listing revoked tokens"

log = logging.getLogger(__name__)


class Leadership:
    def __init__(self, leader: Leader, keys: Keys, peers: Peers) -> None:
        self._leader, self._store, self._keys, self._peers = leader, leader.store, keys, peers
        self._candidate = Standby(leader.store, leader.settings, peers.url, now)
        self.ready = asyncio.Event()  # it has the keyring, and leads or knows who does
        self.leader_url = ""
        self._epoch: int | None = None  # of this term, once it leads
        self._news, self._said = asyncio.Event(), ""
        self._started_s = self._pulse_s = time.monotonic()
        self._deposed, self._loading = False, threading.Lock()  # a term may end while its load goes on
        self._contacts, self._revoked = Contacts(), RevokedTokens(keys.path.parent)

    def next_change(self) -> asyncio.Event:
        """Set when another master leads, or this one."""
        return self._news

    def note_contact(self, digest: str) -> None:
        """Somebody has called as an agent. Only a machine's credential counts, or anybody could unseat the leader."""
        cell = self._leader.cell if self._leader.leading else self._candidate.copy
        if cell and (caller := cell.holders.get(digest)) and caller.subject.startswith(machine_subject("")):
            self._contacts.note(digest)

    async def serve(self, outlet: OrderSender) -> None:
        stopping, pause_s = threading.Event(), 0.0
        if self._store.shared:
            for work, run in (("renewing the lease", self._renew), ("updating the roster", self._attend)):
                background.repeat_on_a_thread(work, run, RENEW_EVERY_S, stopping)
        try:
            while True:
                await self._stand_by()
                began_s = time.monotonic()
                await self._take_a_term(outlet)
                # Every term makes all agents connect, so one that fails at once is not soon followed by another.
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
                self._weigh(error)
            await asyncio.sleep(LOOK_EVERY_S if self.leader_url or self._store.shared else 1)

    def _try_to_win(self) -> bool:
        if keyring := self._store.keyring():
            if self._store.shared and not self._keys.has_key:
                return False
            self._keys.unlock(keyring)
        with self._loading:
            best = self._peers.best_standby
            won = self._candidate.try_to_win(deferring=best is not None and best.contacts > self._contacts_as_standby())
            if cell := self._candidate.copy:
                self._list_revoked_tokens(cell)
            return won

    def _list_revoked_tokens(self, cell: Cell) -> None:
        with background.contained(_LISTING):
            self._revoked.compare(cell)

    def _contacts_as_standby(self) -> int:
        cell = self._candidate.copy
        return self._contacts.count(contact_window_s(self._leader.settings, len(cell.machines))) if cell else 0

    def _load(self) -> Controller:
        with self._loading:
            return Controller(self._candidate.take_cell(), self._leader.settings, self._leader.policies, now())

    def _note_leader(self) -> None:
        self._point_to(self._candidate.leader_url)
        self._leader.step_down(LeaderUnavailableError("the masters are choosing a leader"))
        if self._peers.url_is_taken and time.monotonic() - self._started_s < _NEWCOMER_S:
            raise SetupError(f"another master advertises {self._peers.url}; give each its own first --advertise")
        if self._keys.contents and self.leader_url:
            self.ready.set()
            self._say(
                logging.INFO,
                f"standing by; the leader is {self.leader_url}",
                extra=event("master.standing_by", url=self.leader_url),
            )
        elif not self._keys.has_key and time.monotonic() - self._started_s > LEASE_S:
            wanted = f"waiting for the cell's key: start a master that has it, or copy it to {self._keys.path}"
            self._say(logging.WARNING, wanted, extra=event("key.wanted"))
            self._keys.look_again()

    def _weigh(self, error: StoreError) -> None:
        if isinstance(error, UnusableError) and (not self.ready.is_set() or isinstance(error, TooNewError)):
            raise SetupError(f"cannot use the database: {error}") from error
        self._candidate.lost_sight()
        self._point_to("")
        self._leader.step_down(error)
        self._say(
            logging.ERROR,
            f"{self._leader.unavailability}. Tasks keep running; trying again.",
            extra=event("database.failed"),
        )

    async def _take_a_term(self, outlet: OrderSender) -> None:
        self._deposed, self._epoch, self._pulse_s = False, None, time.monotonic()
        self._point_to("")
        assignments = {"leading": self._lead(outlet), "watching the lease": self._watch_the_lease()}
        if self._store.shared:
            assignments["watching the standbys"] = self._watch_the_standbys()
        work = [asyncio.create_task(background.essential(*each)) for each in assignments.items()]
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
            self._say(
                logging.ERROR,
                f"{self._leader.unavailability}. Tasks keep running; standing by.",
                extra=event("master.stepped_down", epoch=self._epoch),
            )
        finally:
            for task in work:
                task.cancel()
            outlet.drop_all()
            self._contacts.clear()
            if (epoch := self._candidate.step_down()) and self._store.shared:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await in_thread(self._store.resign, epoch)
        gc.collect()  # the old cell, before a new one is loaded beside it

    async def _lead(self, outlet: OrderSender) -> None:
        leader, candidate = self._leader, self._candidate
        controller = await in_thread(self._load)
        controller.handle(TookOver(__version__, await in_thread(Policies().versions)), now())
        if repairs := self._keys.repairs(controller.cell):
            controller.handle(repairs, now())
            first = controller.step(now())  # no agent is connected, so its messages are for nobody
            await leader.commit(first.batch, candidate.recent)
            self._keys.unlock(repairs.keyring)
        leader.begin(controller, candidate.recent, candidate.holds_lease)
        self._epoch = epoch = controller.cell.counters.epoch
        self._say(logging.INFO, f"leading, in epoch {epoch}", extra=event("master.leading", epoch=epoch))
        self._point_to("", changed=True)
        self._list_revoked_tokens(controller.cell)
        self.ready.set()
        lesser = [
            background.start(_LISTING, background.restarting(_LISTING, lambda: self._revoked.follow(leader))),
            background.start("looking at the database's replication", self._check_replication()),
        ]
        try:
            await leader.serve(outlet)
        finally:
            for task in lesser:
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
        """Ends the term when more machines reach a standby than reach this master."""
        leader, handover = self._leader, LeaderHandover(time.monotonic())
        while True:
            await asyncio.sleep(RENEW_EVERY_S)
            if not leader.leading or leader.is_crowded():  # agents that it turns away itself are no sign of anything
                handover = LeaderHandover(time.monotonic())
                continue
            window_s = contact_window_s(leader.settings, len(leader.cell.machines))
            own, best = self._contacts.count(window_s), self._peers.best_standby
            if handover.is_due(own, best.contacts if best else 0, window_s, time.monotonic()) and best:
                raise LeaderUnavailableError(
                    f"this master yields to {best.url}, which {count(best.contacts, 'machine')} can reach, "
                    f"while {own:,} can reach this one"
                )

    async def _watch_the_lease(self) -> None:
        """A short outage is ridden out. In a longer one there may be a new leader, so the agents are let go."""
        while not self._deposed:
            self._pulse_s = time.monotonic()
            await asyncio.sleep(LOOK_EVERY_S / 2)
            if not self._candidate.holds_lease(grace_s=self._leader.settings.poll_interval_s):
                raise StoreError("it has not answered in time to renew the lease")
        raise DeposedError("another master has taken over the cell")

    def _renew(self) -> None:
        """On a thread of its own, so that a long step costs no lease."""
        try:
            if time.monotonic() - self._pulse_s < _HUNG_S:
                self._candidate.renew()
        except DeposedError:
            self._deposed = True
        except StoreError:
            pass  # if this lasts, the lease runs out, and the leader says so

    def _attend(self) -> None:
        with contextlib.suppress(StoreError):  # which the election meets too, and reports
            self._peers.check_in(self._candidate.revision, self._contacts_as_standby())

    def _point_to(self, url: str, *, changed: bool = False) -> None:
        if changed or url != self.leader_url:
            self.leader_url, news, self._news = url, self._news, asyncio.Event()
            news.set()

    def _say(self, level: int, text: str, extra: dict[str, object]) -> None:
        if text != self._said:
            log.log(level, "%s", text, extra=extra)
        self._said = text
