"""The entry to the pure core: events go in, and steps to commit come out."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from msgspec import Struct

from packhorse.cell.cell import Cell, records_of
from packhorse.control import audit
from packhorse.control.handlers import HANDLERS
from packhorse.control.rules import Rules
from packhorse.control.settling import settle, wake_for_budgets
from packhorse.control.transaction.guard import ContainedFailure
from packhorse.model.capture import Capture
from packhorse.model.change import Batch, Snapshot
from packhorse.model.event import Event, Now
from packhorse.model.mix import ArrivalCounts
from packhorse.model.order import Desired
from packhorse.model.settings import Settings
from packhorse.scheduler.policy import Policy

_Answer = TypeVar("_Answer")


class Step(Struct, frozen=True):
    """What a step has decided. The caller commits `batch`, and only then sends `messages` to the machines."""

    batch: Batch
    messages: dict[str, Desired]


class Controller:
    """Makes every decision of a master, with no I/O, thread or clock of its own.

    The caller passes each event to `handle`, and calls `step` for as long as the controller is `busy`. Many events can
    share one step, and so one commit. `cell` runs ahead of the database by the changes that are yet to be committed.
    """

    def __init__(self, state: Snapshot | Cell, settings: Settings, policies: Mapping[str, Policy], now: Now) -> None:
        """A standby passes the cell that it already has from following the leader's commits."""
        self.cell = state if isinstance(state, Cell) else Cell(state, settings, now.wall_s)
        self.settings, self.policies = settings, policies
        self._rules = Rules(self.cell, settings, policies, now)
        self._ctx = self._rules.ctx
        self._last_assignment = self.cell.counters.assignment  # as of the last step

    def contain_failures(self, listener: Callable[[ContainedFailure], None]) -> None:
        """From now on, pass an exception in a rule to the listener, and go on with all other work.

        An exception in a request is still raised to the request's caller.
        """
        self._ctx.guard.listener = listener

    def time_slices(self, stopwatch: Callable[[], float]) -> None:
        """From now on, end each slice of work by the time that it has taken, and not only by its number of tasks."""
        self._ctx.reconciling.stopwatch = self._ctx.placing.stopwatch = stopwatch

    def handle(self, event: Event[_Answer], now: Now) -> _Answer:
        """Apply an event, and return its answer if it has one.

        A request that is refused raises RefusedError. It changes nothing, though the refusal may be recorded.
        """
        handler = HANDLERS[type(event)]
        self._ctx.clock.set(now)
        self._ctx.guard.unstall()
        if handler.settles_first:
            settle(self._rules)
        answer: _Answer = handler.apply(self._rules, event)
        return answer

    def handle_for(self, caller: str, event: Event[_Answer], now: Now) -> _Answer:
        """Apply an event, and write an audit entry for the caller if it changed anything."""
        position = len(self._ctx.log)
        answer = self.handle(event, now)
        if (describe := HANDLERS[type(event)].describe) and (changes := self._ctx.log.since(position)):
            audit.record(self._ctx, caller, describe(event, changes))
        return answer

    @property
    def uncommitted(self) -> int:
        """The number of changes that the next commit will have, so far."""
        return len(self._ctx.log)

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything to decide or to send, besides changes to commit."""
        return bool(self._ctx.dispatch) or self.may_advance

    @property
    def may_advance(self) -> bool:
        """Whether there is more to decide."""
        rules, ctx = self._rules, self._ctx
        due = ctx.wakeups.any_urgent or rules.queue.awake or rules.mover.due or rules.offers.due
        return bool(due and not ctx.guard.stalled)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self.uncommitted) or self.has_work

    def step(self, now: Now) -> Step:
        """Take a step of one slice."""
        self.advance(now)
        return self.take()

    def advance(self, now: Now) -> None:
        """Decide what the events so far call for, and do one slice of reconciling and one of scheduling."""
        rules = self._rules
        self._ctx.clock.set(now)
        self._ctx.reconciling.renew()
        self._ctx.placing.renew()
        self._ctx.guard.unstall()
        self._ctx.guard.in_turn(
            ("raising charges", rules.estimates.take_kills),  # first, so that no task is placed on a stale charge
            ("reconciling", partial(settle, rules)),
            ("learning the workload", self._learn_mix),  # the policy scores machines by the mix
            ("scheduling", self._place_slice),
            ("reconciling", partial(settle, rules)),  # the victims of that slice need new places
            # The remaining parts get only the room that waiting work has left.
            ("rebalancing", self._advance_moves),
            ("looking at budgets", partial(wake_for_budgets, rules)),
            ("making offers", self._make_offers),
        )
        self._last_assignment = self.cell.counters.assignment
        self._ctx.reconciling.renew()  # for the events that settle first

    def take(self) -> Step:
        """End the step. It may have had several slices."""
        return Step(self._ctx.log.take(), self._ctx.dispatch.take())

    def capture(self) -> Capture:
        """Return a copy of the cell for a what-if. It shares nothing that changes."""
        cell = self.cell
        return Capture(
            records=records_of(cell),
            settings=self.settings,
            wall_s=cell.wall_time(cell.now_s),
            arrivals=self._rules.workload.tally(),
            last_assignments=cell.last_assignments().by_row,
        )

    def resume(self, arrivals: ArrivalCounts) -> None:
        """Go on learning the workload's mix from where the captured controller was."""
        self._rules.workload.resume(arrivals)

    def _learn_mix(self) -> None:
        if mix := self._rules.workload.revise(self._ctx.wakeups.take_arrivals()):
            self._ctx.log.record(mix)

    def _place_slice(self) -> None:
        rules = self._rules
        with self._ctx.placing:
            rules.placer.place_slice()
        if self.cell.counters.assignment > self._last_assignment:
            rules.orchestrator.note_placements()
            rules.offers.rescind()

    def _advance_moves(self) -> None:
        rules = self._rules
        if rules.mover.due and not (rules.queue.awake or self._ctx.wakeups.due):
            rules.mover.advance()
            settle(rules)

    def _make_offers(self) -> None:
        if self._rules.offers.due and not self._ctx.wakeups.due:
            self._rules.offers.make()
