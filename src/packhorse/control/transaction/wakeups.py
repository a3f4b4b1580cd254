"""How one rule tells another that there is something to look at, without calling it.

Nothing in the controller sweeps the whole cell. A rule that changes something notes here what that may affect, and the
rule that is concerned takes the note when its turn comes. Dicts serve as sets that keep their order, so that a run can
be repeated exactly.
"""

from collections import deque
from collections.abc import Iterable, Iterator

from msgspec import Struct

from packhorse.cell.cell import Cell
from packhorse.control.transaction.due_jobs import DueJobs
from packhorse.model.attempt import Assignment, End, Progress
from packhorse.model.job import JobKey, Resources


class Openings(Struct):
    """What has happened, since the controller last settled, that may let a waiting task be placed."""

    freed_rows: dict[int, None] = {}  # the machines where room has come free, or will do so sooner than expected
    unthrottled: dict[JobKey, None] = {}  # the jobs whose parallelism allows another task
    machines_changed: bool = False
    neighbours_came: bool = False  # a task that an affinity may select has been placed
    neighbours_left: bool = False  # a task that an anti-affinity may concern has gone
    ranks_changed: bool = False  # running tasks have become easier or harder to preempt


class Wakeups:
    """The notes that have yet to be taken."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.due = DueJobs(cell)
        self._openings = Openings()
        self._watched: set[JobKey] = set()
        self._progressed: dict[JobKey, None] = {}
        self._exits: list[tuple[Assignment, Progress]] = []
        self._oom_kills = deque[Assignment]()
        self._successors: list[Assignment] = []
        self._departures: list[int] = []
        self._arrivals: list[tuple[Resources, int]] = []

    @property
    def any_urgent(self) -> bool:
        """Whether a note calls for a step now. The others can wait for a step that is due for another reason."""
        return bool(self.due or self._openings.freed_rows or self._progressed or self._exits or self._oom_kills)

    # Jobs to reconcile.

    def revisit(self, key: JobKey) -> None:
        self.due.add(key)

    def revisit_all(self, keys: Iterable[JobKey]) -> None:
        for key in keys:
            self.due.add(key)

    # Openings for the jobs in the queue.

    def note_freed_room(self, row: int) -> None:
        self._openings.freed_rows[row] = None

    def note_unthrottled(self, key: JobKey) -> None:
        self._openings.unthrottled[key] = None

    def note_machines_changed(self) -> None:
        self._openings.machines_changed = True

    def note_tasks_came(self, key: JobKey) -> None:
        """That matters to other jobs only if they can select the job by a label."""
        self._openings.neighbours_came |= key in self._cell.labelled

    def note_task_left(self, key: JobKey) -> None:
        self._openings.neighbours_left |= key in self._cell.labelled

    def note_ranks_changed(self) -> None:
        self._openings.ranks_changed = True

    @property
    def openings(self) -> Openings:
        """The openings so far. Several rules read them while the controller settles, and only then are they cleared."""
        return self._openings

    def clear_openings(self) -> None:
        self._openings = Openings()

    # Progress of the jobs that other jobs come `after`.

    def watch(self, key: JobKey) -> None:
        self._watched.add(key)

    def unwatch(self, key: JobKey) -> None:
        self._watched.discard(key)

    def is_watched(self, key: JobKey) -> bool:
        return key in self._watched

    def note_progress(self, key: JobKey) -> None:
        if key in self._watched:
            self._progressed[key] = None

    @property
    def any_progressed(self) -> bool:
        return bool(self._progressed)

    def take_progressed(self) -> Iterable[JobKey]:
        keys, self._progressed = self._progressed, {}
        return keys

    # Attempts that have ended, for the rules on failures and on charges.

    def note_exit(self, before: Assignment, progress: Progress) -> None:
        """`before` is the assignment as it was until this report of an attempt's end."""
        self._exits.append((before, progress))
        if progress.last_exit and progress.last_exit.end is End.OOM:
            self._oom_kills.append(before)

    def take_exits(self) -> list[tuple[Assignment, Progress]]:
        exits, self._exits = self._exits, []
        return exits

    def take_oom_kills(self) -> Iterator[Assignment]:
        while self._oom_kills:
            yield self._oom_kills.popleft()

    # Assignments that wait for others to leave, and assignments that have left.

    def note_successor(self, assignment: Assignment) -> None:
        self._successors.append(assignment)

    def take_successors(self) -> list[Assignment]:
        successors, self._successors = self._successors, []
        return successors

    def note_departure(self, assignment_id: int) -> None:
        self._departures.append(assignment_id)

    def take_departures(self) -> list[int]:
        departures, self._departures = self._departures, []
        return departures

    # New tasks, from which the scheduler learns the workload's mix.

    def note_arrivals(self, request: Resources, tasks: int) -> None:
        self._arrivals.append((request, tasks))

    def take_arrivals(self) -> list[tuple[Resources, int]]:
        arrivals, self._arrivals = self._arrivals, []
        return arrivals
