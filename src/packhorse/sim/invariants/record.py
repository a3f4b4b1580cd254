"""Checks the decision record: every decision replays, and no task is recorded as gone while it still runs."""

from collections.abc import Mapping

from packhorse.cell.cell import Cell, checkpoint_of
from packhorse.control.replay import Replay
from packhorse.model.attempt import Orphan, OrphansGone
from packhorse.model.change import Batch
from packhorse.model.decision import Decision, Outcome
from packhorse.scheduler.policy import Policy
from packhorse.sim.invariants.placement import require
from packhorse.sim.machines.machine import FakeMachine

_CHECKPOINT_EVERY = 37  # commits


class RecordCheck:
    """Sees every batch of a run, and replays its decisions from a recent checkpoint."""

    def __init__(self, policies: Mapping[str, Policy], machines: Mapping[str, FakeMachine]) -> None:
        self._policies, self._machines = policies, machines
        self._replay: Replay | None = None

    def begin(self, cell: Cell) -> None:
        self._replay = self._replay or Replay(checkpoint_of(cell), self._policies)

    def check(self, cell: Cell, batch: Batch) -> None:
        assert self._replay, "begin() is called first"
        decisions = [each for each in batch.changes if type(each) is Decision]
        for old, instead, *_ in self._replay.follow(batch, decisions):
            require(not instead, f"decision {old.seq}, {old.outcome} {old.machine or old.cause}, replays as {instead}")
        if batch.counters.revision % _CHECKPOINT_EVERY == 0:
            self._replay = Replay(checkpoint_of(cell), self._policies)
        closed = {each.assignment: each.grounds.left or "" for each in decisions if each.outcome is Outcome.RELEASED}
        for change in batch.changes:
            if type(change) is Orphan:
                del closed[change.assignment]
        closed |= {
            each: gone.machine for gone in batch.changes if type(gone) is OrphansGone for each in gone.assignments
        }
        for assignment, name in closed.items():
            running = name in self._machines and assignment in self._machines[name].running
            require(not running, f"the record says that assignment {assignment} has left {name}, where it still runs")
