"""Replays a trace whose tasks come and go, through a real controller on a virtual clock."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from packhorse.control.controller import Controller
from packhorse.formats.trace import TimedTask
from packhorse.model import event as events
from packhorse.model.attempt import Assignment, End, Phase, Progress
from packhorse.model.change import Counters, Snapshot
from packhorse.model.decision import Decision
from packhorse.model.job import DEFAULT_NAMESPACE, JobKey, JobSpec, Kind
from packhorse.model.machine import MachineSpec
from packhorse.model.order import Report
from packhorse.model.settings import Settings
from packhorse.model.sizing import DAY_S
from packhorse.plugins import Policies
from packhorse.scheduler.policy import Policy
from packhorse.sim.experiments.pack import SchedulerFailedError

_REBALANCE_EVERY_S = 300.0
_SETTLED_AFTER_S = 14 * DAY_S  # a cell that has had no event for this long needs no more ticks


class Stay(NamedTuple):
    """One task's time on one machine."""

    task: int  # its position in the trace
    machine: str
    from_s: float
    to_s: float


class _Placed(Struct):
    """Where a task that has arrived is now."""

    task: int
    machine: str = ""
    since_s: float = 0.0
    has_stayed: bool = False


def play(
    machines: Iterable[MachineSpec],
    trace: Sequence[TimedTask],
    settings: Settings,
    *,
    seed: int,
    rebalance: bool,
    on_progress: Callable[[int], None] = lambda arrived: None,
) -> list[Stay]:
    """Return the stays, by task and time. A task that never leaves stays until the trace's last event."""
    return ChurnRun(machines, settings, Policies(), seed, rebalance=rebalance).play(trace, on_progress)


class ChurnRun:
    """Plays one trace. Each task is a batch job of its own, on machines that start and stop tasks at once."""

    def __init__(
        self,
        machines: Iterable[MachineSpec],
        settings: Settings,
        policies: Mapping[str, Policy],
        seed: int,
        *,
        rebalance: bool,
    ) -> None:
        every_s = _REBALANCE_EVERY_S if rebalance else None
        settings = structs.replace(settings, lost_after_s=math.inf, rebalance_every_s=every_s)
        self._now = events.Now(0.0, 0.0)
        self._controller = Controller(Snapshot(counters=Counters(salt=seed)), settings, policies, self._now)
        self._rebalance = rebalance
        self._placed: dict[JobKey, _Placed] = {}
        self._stays: list[Stay] = []
        for machine in machines:
            self._controller.handle(events.Connected(machine), self._now)
        self._settle()

    def play(self, trace: Sequence[TimedTask], on_progress: Callable[[int], None]) -> list[Stay]:
        # At one moment, departures come before arrivals, except that a task cannot leave before it has arrived.
        arrivals = [(each.arrives_s, 1, number) for number, each in enumerate(trace)]
        departures = [
            (each.leaves_s, 2 * (each.leaves_s == each.arrives_s), number)
            for number, each in enumerate(trace)
            if math.isfinite(each.leaves_s)
        ]
        start_s, arrived = min(arrivals)[0], 0
        for at_s, kind, number in sorted(arrivals + departures):
            self._advance(at_s - start_s)
            if kind == 1:
                self._arrive(number, trace[number])
                on_progress(arrived := arrived + 1)
            elif _key(number) in self._placed:
                self._leave(_key(number))
        for key in list(self._placed):
            self._end_stay(self._placed.pop(key), is_last=True)
        return [
            each._replace(from_s=each.from_s + start_s, to_s=each.to_s + start_s)
            for each in sorted(self._stays, key=lambda each: each.task)
        ]

    def _advance(self, to_s: float) -> None:
        """Move the clock on, and let the controller rebalance at each of its times up to then."""
        last_s = min(to_s, self._now.wall_s + _SETTLED_AFTER_S)
        while (
            self._rebalance and (tick_s := (self._now.wall_s // _REBALANCE_EVERY_S + 1) * _REBALANCE_EVERY_S) <= last_s
        ):
            self._now = events.Now(tick_s, tick_s)
            self._tick()
        self._now = events.Now(to_s, to_s)

    def _tick(self) -> None:
        """Tick until no more moves can start."""
        cell, before = self._controller.cell, None
        while cell.round is not before:
            before = cell.round
            self._controller.handle(events.Tick(), self._now)
            self._settle()

    def _arrive(self, number: int, row: TimedTask) -> None:
        controller, key = self._controller, _key(number)
        spec = JobSpec(name=key.name, kind=Kind.BATCH, retries=0, movable=True, resources=row.task.resources)
        self._placed[key] = placed = _Placed(number)
        controller.handle(events.Submit([spec]), self._now)
        try:
            self._settle()
        except SchedulerFailedError as error:
            raise SchedulerFailedError(
                f"the policy {controller.settings.policy_name} failed on {row.task.name}: {error}"
            ) from None
        if not placed.machine:
            del self._placed[key]
            controller.handle(events.Stop(key), self._now)
            controller.handle(events.Remove(key), self._now)

    def _leave(self, key: JobKey) -> None:
        for each in list(self._controller.cell.jobs[key].live()):
            self._report(each, each.progress.ended(End.SUCCEEDED))
        self._end_stay(self._placed.pop(key), is_last=True)
        self._controller.handle(events.Remove(key), self._now)

    def _settle(self) -> None:
        """Take steps, and play the agents, until the controller has nothing more to do."""
        controller = self._controller
        while controller.has_work:
            for change in controller.step(self._now).batch.changes:
                if type(change) is Assignment and change.live and change.job in self._placed:
                    self._obey(change)
                elif type(change) is Decision and change.grounds.funnel and change.grounds.funnel.error:
                    raise SchedulerFailedError(change.grounds.funnel.error)

    def _obey(self, order: Assignment) -> None:
        if order.stop:
            self._report(order, order.progress.ended(End.STOPPED))
        elif not (order.withheld or order.progress.healthy):
            placed = self._placed[order.job]
            self._end_stay(placed, is_last=False)
            placed.machine, placed.since_s = order.machine, self._now.wall_s
            if self._rebalance:  # only a healthy task may move
                self._report(order, structs.replace(order.progress, phase=Phase.RUNNING, healthy=True))

    def _report(self, assignment: Assignment, progress: Progress) -> None:
        self._controller.handle(events.StatusReported(assignment.machine, [Report(assignment.id, progress)]), self._now)

    def _end_stay(self, placed: _Placed, *, is_last: bool) -> None:
        """Record a stay, unless it took no time and the task has another."""
        if placed.machine and (placed.since_s < self._now.wall_s or (is_last and not placed.has_stayed)):
            self._stays.append(Stay(placed.task, placed.machine, placed.since_s, self._now.wall_s))
            placed.has_stayed = True


def _key(number: int) -> JobKey:
    return JobKey(DEFAULT_NAMESPACE, f"task-{number}")
