"""A cell's simulated masters and their database, and the faults that a scenario can inject into them."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.control.controller import Controller
from packhorse.formats.scenario.events import ScenarioEvent
from packhorse.formats.scenario.reading import Scenario
from packhorse.master.ha.standby import Standby
from packhorse.master.processes.channel import WRITER_PATIENCE_S
from packhorse.model.change import Batch, Change
from packhorse.model.event import Now
from packhorse.model.leader_lease import LOOK_EVERY_S
from packhorse.scheduler.policy import Policy
from packhorse.sim.clock import VirtualClock
from packhorse.sim.fakes.master import FakeMaster
from packhorse.sim.invariants import convergence
from packhorse.sim.invariants.placement import require
from packhorse.store.database import AwayError, DeposedError, StoreError
from packhorse.store.sqlite import open_in_memory
from packhorse.store.store import Store

# While a leader is healthy, an election round changes only the standbys' copies of the cell, so most are skipped.
_QUIET_ROUND_S = 20.0


class FakeMasters:
    """Runs the real leader election over an in-memory database, and checks that there is never more than one leader."""

    def __init__(
        self,
        scenario: Scenario,
        policies: Mapping[str, Policy],
        masters: list[FakeMaster],
        clock: VirtualClock,
        now: Callable[[], Now],
        on_takeover: Callable[[FakeMaster], None],
    ) -> None:
        self._scenario = scenario
        self._policies = policies
        self._masters = masters
        self._clock = clock
        self._now = now
        self._on_takeover = on_takeover
        self.store = Store(open_in_memory(), shared=len(masters) > 1)
        self._back_at_s = 0.0  # when the database's outage ends
        self._failure = ""  # how the next commit fails, if it does
        self._next_round_s = 0.0
        self._epoch = 0  # of the latest leader

    def initialise(self, changes: list[Change]) -> None:
        """Create the cell in the database, and start the masters."""
        counters = self.store.take_over(self._scenario.seed).counters
        self.store.commit(Batch(structs.replace(counters, revision=1), changes))
        for master in self._masters:
            master.up = False
        for master in self._masters:
            self._boot(master)

    def play(self, event: ScenarioEvent, leader: FakeMaster | None) -> None:
        self.hold_round()
        if event.verb == "fail_commit":
            self._failure = event.failure
        elif event.verb in ("kill_writer", "freeze_writer"):
            # A writer that is killed may have committed without saying so, and its batch is then committed again.
            if event.verb == "kill_writer" or event.duration_s >= WRITER_PATIENCE_S:
                self._failure = self._failure or "repeated"
            if leader and event.duration_s:
                leader.delay_commits(min(event.duration_s, WRITER_PATIENCE_S))
        elif event.verb == "database_down":
            self._back_at_s = max(self._back_at_s, self._clock.now_s + event.duration_s)
        elif leader and event.verb == "freeze_master":
            leader.frozen = True
            self._clock.after(event.duration_s, partial(self._thaw, leader))
        elif leader:
            leader.up = False
            leader.step_down()
            boot = partial(self._boot, leader)
            self._clock.after(event.duration_s, boot) if event.duration_s else boot()
        self._schedule_round(LOOK_EVERY_S)

    def commit(self, batch: Batch) -> tuple[bool, bool]:
        """Commit a batch. Return whether it was stored, and whether its master knows that it was."""
        failure, self._failure = self._failure, ""
        committed = failure != "refused" and self._clock.now_s >= self._back_at_s
        try:
            for _ in range(committed + (committed and failure == "repeated")):
                self.store.commit(batch)
                require(batch.counters.epoch == self._epoch, "a deposed master has committed")
        except DeposedError:
            committed = False
        if not (known := committed and failure != "ambiguous"):
            self._schedule_round(LOOK_EVERY_S)
        return committed, known

    def hold_round(self) -> None:
        """Hold one election round: the leader renews its lease, and then each standby tries to take it."""
        for master in sorted((each for each in self._masters if each.running), key=lambda each: not each.controller):
            try:
                self._take_turn(master)
            except DeposedError:
                master.step_down()
            except StoreError:
                pass
        holders = [each for each in self._masters if each.controller and each.standby and each.standby.holds_lease()]
        require(len(holders) <= 1, "two masters hold the lease")
        is_quiet = any(each.running for each in holders) and self._clock.now_s >= self._back_at_s
        self._schedule_round(_QUIET_ROUND_S if is_quiet else LOOK_EVERY_S)

    def _take_turn(self, master: FakeMaster) -> None:
        assert master.standby, "a master that is up has a standby"
        if self._clock.now_s < self._back_at_s:
            if not master.controller:
                master.standby.lost_sight()
            raise AwayError
        if master.controller:
            master.standby.renew()
        elif master.standby.try_to_win():
            cell = master.standby.take_cell()
            if self.store.shared and (snapshot := self.store.load()):
                convergence.check_same(cell, Cell(snapshot, cell.settings, 0))
            self._epoch = cell.counters.epoch
            master.controller = Controller(cell, self._scenario.settings, self._policies, self._now())
            self._on_takeover(master)

    def _schedule_round(self, delay_s: float) -> None:
        def hold(at_s: float) -> None:
            if at_s == self._next_round_s:
                self.hold_round()

        if not self._clock.now_s < self._next_round_s <= self._clock.now_s + delay_s:
            self._next_round_s = self._clock.now_s + delay_s
            self._clock.at(self._next_round_s, partial(hold, self._next_round_s))

    def _boot(self, master: FakeMaster) -> None:
        master.up, master.standby = True, Standby(self.store, self._scenario.settings, master.name, self._now)
        self.hold_round()

    def _thaw(self, master: FakeMaster) -> None:
        master.thaw()
        self._schedule_round(LOOK_EVERY_S)
