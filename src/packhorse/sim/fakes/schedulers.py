"""Simulates a scenario's external schedulers, frameworks and lease holders. They lag, and die without notice."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from packhorse.cell.cell import Cell, checkpoint_of
from packhorse.control.external.mirror import Mirror, synced_changes, whole
from packhorse.formats.scenario.events import ScenarioEvent
from packhorse.model import external
from packhorse.model.change import Batch, Change
from packhorse.model.event import Event, RefusedError
from packhorse.model.job import JobKey, JobSpec
from packhorse.scheduler.engine import Engine
from packhorse.scheduler.policy import Policy
from packhorse.scheduling._draft import Draft, proposal_for
from packhorse.sim.clock import VirtualClock
from packhorse.sim.fakes.master import FakeMaster
from packhorse.sim.invariants import placement
from packhorse.sim.invariants.placement import require

_TURN_S, _DECLINED_S = 1.0, 5.0
_PATIENCE_S = 30.0  # how long a scheduler may take to place a task that fits, beyond its lag


def _as_sent(change: Change) -> Change:
    """Pass a change through its JSON encoding, as the sync stream would."""
    return msgspec.convert(msgspec.json.decode(msgspec.json.encode(change)), type(change), str_keys=True)


class FakeSchedulers:
    """Runs all external clients. The schedulers share one mirror of the cell, which is checked after every commit."""

    def __init__(
        self, clock: VirtualClock, leader: Callable[[], FakeMaster | None], policies: Mapping[str, Policy]
    ) -> None:
        self._clock = clock
        self._leader = leader
        self._policies = policies
        self._copy: tuple[Cell, Mirror, Engine] | None = None  # a leader's cell, its mirror and an engine
        self._replicas = 0
        # For each scheduler, the tasks that wait although they would fit, and since when.
        self._fitting_s: dict[str, dict[tuple[JobKey, int], float]] = {}
        self._alive_until_s: dict[str, float] = {}  # by scheduler: when the last of its replicas dies

    def play(self, event: ScenarioEvent) -> None:
        self._replicas += 1
        until_s = self._clock.now_s + event.duration_s
        if event.lease:
            self._lease(event.lease, until_s)
        elif event.verb == "scheduler":
            self._note_replica(event.scheduler_name, until_s)
            self._repeat(partial(self._schedule, event.scheduler_name, str(self._replicas), event.lag_s), until_s)
        else:
            self._repeat(partial(self._take_offers, event.scheduler_name, event.lag_s), until_s)

    def follow(self, cell: Cell, batch: Batch) -> None:
        if self._copy and self._copy[0] is cell:
            self._copy[1].follow(batch.counters, map(_as_sent, synced_changes([batch])))
            rows = len(cell.columns)
            same = (self._copy[1].cell.columns.free[:rows] == cell.columns.free[:rows]).all()
            require(same, "an outside scheduler's copy of the cell has gone astray")

    def _note_replica(self, name: str, until_s: float) -> None:
        """Note that a replica starts. A scheduler is not blamed for the time when none of its replicas was running."""
        alive_until_s = self._alive_until_s.get(name, 0)
        if alive_until_s <= self._clock.now_s:
            self._fitting_s.pop(name, None)
        self._alive_until_s[name] = max(alive_until_s, until_s)

    def _repeat(self, turn: Callable[[], float], until_s: float) -> None:
        """Call `turn` repeatedly until `until_s`. Each call returns how long to wait before the next."""
        if self._clock.now_s < until_s:
            self._clock.after(max(turn(), _TURN_S), partial(self._repeat, turn, until_s))

    def _tell(self, event: Event[object]) -> Any:
        """Send an event to the leader, and return its answer, or None if there is no leader or it refuses.

        Any new assignment is checked at once, before later events can change the cell.
        """
        if not ((leader := self._leader()) and leader.controller):
            return None
        cell, answer = leader.controller.cell, None
        before = cell.counters.assignment
        with suppress(RefusedError):
            answer = leader.tell(event)
        if cell.counters.assignment > before:
            for made in (
                each for each in placement.residents(cell) if each.id > before and placement.is_external(cell, each)
            ):
                placement.check_new(cell, made, cell.machines[made.machine])
        return answer

    def _schedule(self, name: str, replica: str, lag_s: float) -> float:
        wanted = self._tell(external.AskForWork(name, replica))
        if not (copy := self._catch_up()):
            return 0
        cell, mirror, engine = copy
        self._check_is_served(cell, name, lag_s)
        # All proposals are made from the same copy of the cell, so they can conflict with each other.
        for job in filter(None, map(mirror.waiting, wanted or ())):
            proposal = proposal_for(mirror.cell, job, engine, Draft.use_built_in)
            self._clock.after(lag_s, partial(self._tell, proposal))
        return lag_s + _TURN_S / 2 if wanted else 0

    def _catch_up(self) -> tuple[Cell, Mirror, Engine] | None:
        if not ((leader := self._leader()) and (controller := leader.controller)):
            self._fitting_s.clear()
            return None
        if not (self._copy and self._copy[0] is controller.cell):
            if controller.uncommitted:
                return None
            start = checkpoint_of(controller.cell)
            mirror = Mirror(start.records.counters, start.settings, map(_as_sent, whole(start)))
            self._copy, self._fitting_s = (controller.cell, mirror, Engine(start.settings, self._policies)), {}
        return self._copy

    def _check_is_served(self, cell: Cell, name: str, lag_s: float) -> None:
        jobs = [job for job in cell.jobs.values() if job.spec.scheduler == name and job.placeable]
        fitting = [(job.key, next(iter(job.scheduling.waiting))) for job in jobs if placement.would_fit(cell, job)]
        before, now_s = self._fitting_s.get(name, {}), self._clock.now_s
        self._fitting_s[name] = {each: before.get(each, now_s) for each in fitting}
        for (job, _), since_s in self._fitting_s[name].items():
            in_time = now_s - since_s < _PATIENCE_S + 3 * lag_s
            require(in_time, f"{job} would fit, and its scheduler leaves it behind")

    def _take_offers(self, name: str, lag_s: float) -> float:
        if (answer := self._tell(external.AskForOffers(name))) is None:
            self._tell(external.Register(name, JobSpec(name=name)))
            return 0
        offers, wanted = answer
        for offer in offers:
            self._clock.after(lag_s, partial(self._answer, name, offer.id, [each.job for each in wanted]))
        return min(lag_s, 3 * _TURN_S)

    def _answer(self, name: str, offer: str, jobs: list[JobSpec | JobKey]) -> None:
        self._tell(external.Accept(name, offer, jobs))
        self._tell(external.Decline(name, offer, _DECLINED_S))

    def _lease(self, request: external.TakeLease, until_s: float) -> None:
        """Take a lease. Its holder alternates between busy and idle, and releases it when told to stop."""
        if not (slot := self._tell(request)):
            return
        idle = request.idle

        def renew() -> float:
            nonlocal idle
            idle = not idle
            renewed = self._tell(external.RenewLease(slot.job, slot.id, idle))
            if renewed and renewed.stop:
                self._tell(external.ReleaseLease(slot.job, slot.id))
            return request.term_s / 2

        self._clock.after(request.term_s / 2, partial(self._repeat, renew, until_s))
