"""The only way in which a rule changes the cell's records. The counters are saved whole with each batch instead."""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.control.transaction.guard import CellDamagedError
from packhorse.model.attempt import Assignment
from packhorse.model.change import Batch, Change, Pinned
from packhorse.model.decision import Decision
from packhorse.model.inventory import Volume
from packhorse.model.job import Job
from packhorse.model.machine import Machine
from packhorse.model.recording import SchedulerCall


class ChangeLog:
    """The changes that have been applied to the cell and are yet to be committed.

    `record` applies a change and lists it together, so the cell in memory always equals the database plus this log.
    """

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._changes: list[Change] = []

    def __len__(self) -> int:
        return len(self._changes)

    def record(self, change: Change) -> None:
        cell = self._cell
        try:
            cell.apply(change)
        except Exception as error:
            raise CellDamagedError(f"applying a change of the kind {type(change).__name__} failed") from error
        # Note which commit will make the change durable. A query about one job then waits for that commit alone.
        if type(change) is Machine:
            cell.machines_revision = cell.counters.revision + 1
        elif (
            type(change) is Assignment or type(change) is Pinned or (type(change) is Volume and change.job in cell.jobs)
        ):
            cell.jobs[change.job].revision = cell.counters.revision + 1
        elif type(change) is Job:
            cell.jobs[change.key].revision = cell.counters.revision + 1
        self._changes.append(change)

    def record_assignments(self, assignments: list[Assignment]) -> None:
        """Record new assignments of one job and version."""
        try:
            self._cell.add_assignments(assignments)
        except Exception as error:
            raise CellDamagedError("applying new assignments failed") from error
        self._cell.jobs[assignments[0].job].revision = self._cell.counters.revision + 1
        self._changes += assignments

    def record_placements(self, decisions: list[Decision]) -> None:
        """Record decisions to place tasks, which are only for the history."""
        self._changes += decisions

    def insert(self, position: int, call: SchedulerCall) -> None:
        """Put a call to the scheduler in front of the changes that came of it."""
        self._changes.insert(position, call)

    def since(self, position: int) -> list[Change]:
        """Return the changes that were recorded after the log had this length."""
        return self._changes[position:]

    def take(self) -> Batch:
        """Empty the log into a batch to commit. The revision rises only if there is a change."""
        counters = self._cell.counters
        changes, self._changes = self._changes, []
        counters.revision += bool(changes)
        counters.time_s = self._cell.now_s
        return Batch(structs.replace(counters), changes)
