"""Holds the live assignments as NumPy arrays, to work out what machines would have free if some of them left."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from packhorse.cell.columns import Columns, Ints, Mask, Rows
from packhorse.cell.compiled import compiled
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.need import FIRM, Dimension, Need
from packhorse.model.attempt import OVERDUE_S, Assignment, StopCause
from packhorse.model.job import Job, Preemption, Purchase

# The end time of an occupant whose end is not known. Batch work ends some day, and a service never does.
SOME_DAY, NEVER = 2**60, 2**61
# No task is made to wait for an occupant that has longer than this to stop, unless that occupant was preempted.
_PATIENCE_S = 300

# The rows of the table. The amounts come first, so a Dimension also indexes it. Its CPU and memory are reservations.
#   _SHARE    the millionths that the occupant takes of each of its GPUs
#   _DEVICES  a bit mask of those GPUs
#   _CUSTOM   a hash of its custom resources, which serves only to group occupants that hold the same
#   ROW, ID   its machine's row in the columns, and its assignment's id
#   TIER      the number of its tier, or 0 if the place is not in use
#   ENDS_S    the cell time by which it will have ended
#   _SYSTEM   1 if it belongs to a system job
#   _LEAVING  1 if it will soon be gone, -1 if it is stopping slowly, and 0 if it has not been told to stop
_SHARE, _DEVICES, _CUSTOM, ROW, ID, TIER, ENDS_S, _SYSTEM, _LEAVING = range(len(Dimension), len(Dimension) + 9)
_AMOUNTS = len(Dimension)
_GATHERED_UP_TO_ROWS = 64  # for more machines than this, `on` scans the whole table


class Tier(NamedTuple):
    """All that decides whether a task may be evicted, and at what cost.

    A cell has far fewer tiers than tasks, so the rules of preemption are evaluated once for each tier.
    """

    namespace: str
    priority: int
    purchase: Purchase
    preemption: Preemption
    stateful: bool
    evicts: int  # how many tasks are evicted when one is, which is more than 1 only for a gang

    @classmethod
    def of(cls, job: JobState, version: int) -> "Tier":
        """Return the tier of a task of one version. An outdated task has the job's present priority, as for quota."""
        spec, theirs = job.spec, job.specs[version]
        evicts = theirs.replicas if theirs.gang else 1
        return cls(spec.namespace, spec.priority, theirs.purchase, spec.preemption, spec.stateful, evicts)


class Occupants:
    """A table of all live assignments, which preemption and backfill use to try removing some of them.

    An *occupant* is a live assignment. It has one column of `table`, which is called its *place*, until it ends. The
    place is then reused. A set of occupants is either an array of places or a mask over all places.

    `Columns` has the sum of what each machine's tasks hold, and this table has the parts of that sum. `Ledger` keeps
    the two in agreement.
    """

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._space: Ints = np.zeros((_LEAVING + 1, 0), np.int64)
        self.table = self._space  # a view of the part of `_space` that has been used
        self.place_of: dict[int, int] = {}  # by assignment id
        self._jobs: list[JobState | None] = []  # by place
        self._on_row = defaultdict[int, dict[int, None]](dict)  # the places on each machine, as an ordered set
        self._spare_places: list[int] = []
        self.tiers: dict[Tier, int] = {}  # the number of each tier that has an occupant
        self._numbered: list[Tier | None] = [None]  # the tiers by number; 0 marks a place that is not in use
        self._members: Counter[int] = Counter()  # how many occupants each tier has, by number
        # The job, version and tier number of the last lookup, since a job's tasks tend to come together.
        self._last_joined: tuple[Job | None, int, int] = None, 0, 0

    def leaving(self, now_s: float) -> Mask:
        """Return a mask of the occupants whose room can be counted on. They will soon stop, and are not overdue."""
        soon_gone: Mask = (self.table[_LEAVING] > 0) & (self.table[ENDS_S] > now_s - OVERDUE_S)
        return soon_gone

    def stopping(self) -> Mask:
        """Return a mask of all occupants that have been told to stop, however long they may take."""
        return np.asarray(self.table[_LEAVING], np.bool_)

    def work(self) -> Mask:
        """Return the occupants that keep a machine in use, which system tasks and stopping ones do not."""
        staying: Mask = (self.table[TIER] > 0) & (self.table[_SYSTEM] == 0) & (self.table[_LEAVING] == 0)
        return staying

    def put(self, job: JobState, assignment: Assignment, need: Need, row: int) -> None:
        """Add an assignment, or bring it up to date."""
        if (place := self.place_of.get(assignment.id)) is None:
            (place,) = self._occupy(job, [assignment], [row])
        else:
            self._leave_tier(place)
        machine = self._columns.machines[row].spec
        cpu, memory, disk, network, _, firm_cpu, firm_memory = need.amounts
        devices = 0
        for device in assignment.gpus:
            devices |= (device < machine.gpus) << device
        self.table[:, place] = (
            cpu,
            memory,
            disk,
            network,
            self._dynamic_ports(assignment, row) if assignment.ports else 0,
            firm_cpu,
            firm_memory,
            need.share_of(machine.gpu_memory_bytes) if devices else 0,
            devices - (devices >> 63 << 64),  # as a signed word
            hash(job.needs[assignment.version].custom),
            row,
            assignment.id,
            self._join_tier(job, assignment.version),
            _ends_s(job, assignment),
            need.system,
            0 if assignment.gone_by is None else 1 if _goes_soon(job, assignment) else -1,
        )

    def add_alike(self, job: JobState, assignments: Sequence[Assignment], need: Need, rows: Rows) -> None:
        """Add new assignments of one version that have no GPUs and are not stopping, by copying the first."""
        first, *others = assignments
        self.put(job, first, need, rows.item(0))
        places = np.array(self._occupy(job, others, other_rows := rows[1:].tolist()), np.intp)
        table, model = self.table, self.place_of[first.id]
        table[:, places] = table[:, model, None]
        table[ROW, places], table[ID, places] = rows[1:], [each.id for each in others]
        if first.ports:
            table[Dimension.PORTS, places] = list(map(self._dynamic_ports, others, other_rows))
        if table[ENDS_S, model] < SOME_DAY:
            table[ENDS_S, places] = [_ends_s(job, each) for each in others]
        self._members[table.item(TIER, model)] += len(others)

    def _occupy(self, job: JobState, assignments: Sequence[Assignment], rows: Sequence[int]) -> list[int]:
        """Give each assignment a place, and return the places."""
        places, spare, on_row = [], self._spare_places, self._on_row
        for assignment, row in zip(assignments, rows, strict=True):
            if not spare:
                self._add_places()
            places.append(place := spare.pop())
            self.place_of[assignment.id], self._jobs[place] = place, job
            on_row[row][place] = None
        return places

    def _dynamic_ports(self, assignment: Assignment, row: int) -> int:
        machine = self._columns.machines[row].spec
        return sum([machine.first_port <= port <= machine.last_port for port in assignment.ports])

    def set_reservation(self, assignment_id: int, need: Need) -> None:
        table, place = self._space.data, self.place_of[assignment_id]
        table[Dimension.CPU, place], table[Dimension.MEMORY, place] = need.amounts[: Dimension.DISK]

    def remove(self, assignment_id: int) -> None:
        place = self.place_of.pop(assignment_id)
        del self._on_row[self.table.item(ROW, place)][place]
        self._leave_tier(place)
        self.table[TIER, place] = self.table[_LEAVING, place] = 0
        self._jobs[place] = None
        self._spare_places.append(place)

    def at(self, place: int) -> tuple[JobState, Assignment]:
        if (job := self._jobs[place]) is None:
            raise LookupError(f"place {place} is not in use")
        return job, job.assignments[self.table.item(ID, place)]

    def tier_at(self, place: int) -> Tier:
        if (tier := self._numbered[self.table.item(TIER, place)]) is None:
            raise LookupError(f"place {place} is not in use")
        return tier

    def on(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the places of these machines' occupants, and for each place the position of its machine in `rows`."""
        if len(rows) <= _GATHERED_UP_TO_ROWS:
            each_row = [self._on_row.get(row, ()) for row in rows.tolist()]
            return np.fromiter(chain(*each_row), np.intp), np.arange(len(rows)).repeat(list(map(len, each_row)))
        position = np.full(len(self._columns), -1)
        position[rows] = np.arange(len(rows))
        positions = position.take(self.table[ROW])
        places = ((positions >= 0) & (self.table[TIER] > 0)).nonzero()[0]
        return places, positions.take(places)

    def by_tier(self, value: Callable[[Tier], int]) -> Ints:
        """Return `value` of each tier, indexed by the tier's number. A number that is not in use gets 0."""
        return np.array([0 if tier is None else value(tier) for tier in self._numbered], np.int64)

    def among(self, places: Rows, test: Callable[[Tier], bool]) -> Mask:
        """Return whether each of these occupants has a tier that passes the test.

        Unlike `where`, it tests only their tiers. With many namespaces, those are a small part of all tiers.
        """
        numbers, passing = self.table[TIER].take(places), np.zeros(len(self._numbered), np.bool_)
        for number in np.bincount(numbers).nonzero()[0].tolist():
            passing[number] = (tier := self._numbered[number]) is not None and test(tier)
        chosen: Mask = passing.take(numbers)
        return chosen

    def where(self, test: Callable[[Tier], bool]) -> Mask:
        """Return a mask of the occupants whose tier passes the test."""
        chosen: Mask = self.by_tier(test).astype(np.bool_).take(self.table[TIER])
        return chosen

    def these(self, assignment_ids: Iterable[int]) -> Mask:
        """Return a mask of the occupants with these assignment ids."""
        chosen = np.zeros(self.table.shape[1], np.bool_)
        chosen[[self.place_of[each] for each in assignment_ids]] = True
        return chosen

    def held(self, places: Rows, groups: Rows, count: int, need: Need) -> Ints:
        """Sum what these occupants hold into `count` groups. `groups` gives each occupant's group.

        The result has a row for each group, laid out like `Machines.room` for `need`.
        """
        first_extra = _AMOUNTS + self._columns.gpu_free.shape[1]
        totals = np.zeros((count, first_extra + need.extras), np.int64)
        _add_held(self._space, places, groups, totals)
        for place, group in zip(places.tolist(), groups.tolist(), strict=True) if need.reserved else ():
            job, occupant = self.at(place)
            if above := job.needs[occupant.version].above_request:  # reserved work already counts this as free
                totals[group, : Dimension.DISK] -= above
                totals[group, FIRM] -= above
        first_port = first_extra + len(need.custom)
        if need.custom and len(places):
            _, firsts, kinds = np.unique(self.table[_CUSTOM].take(places), return_index=True, return_inverse=True)
            customs = [dict(job.needs[each.version].custom) for job, each in map(self.at, places[firsts].tolist())]
            for at, (name, _) in enumerate(need.custom, first_extra):
                np.add.at(totals[:, at], groups, np.array([each.get(name, 0) for each in customs]).take(kinds))
        for place, group in zip(places.tolist(), groups.tolist(), strict=True) if need.host_ports else ():
            if ports := self.at(place)[1].ports:
                totals[group, first_port:] += [port in ports for port in need.host_ports]
        return totals

    def held_by_tier(self) -> dict[Tier, list[int]]:
        """Return what each tier holds: the amounts by `Dimension`, and then the GPUs by device index."""
        totals = np.zeros((len(self._numbered), _AMOUNTS + self._columns.gpu_free.shape[1]), np.int64)
        _add_held(self._space, np.arange(self.table.shape[1]), self.table[TIER], totals)
        return {tier: totals[number].tolist() for tier, number in self.tiers.items()}

    def devices(self, places: Rows) -> Ints:
        """Return how many GPUs each of these occupants uses."""
        return np.asarray(np.bitwise_count(self.table[_DEVICES].take(places).view(np.uint64)), np.int64)

    def ports_kept(self, row: int, leaving: Iterable[int]) -> set[int]:
        """Return the ports of a machine that stay taken when the occupants in these places have left."""
        given_up = Counter(port for place in leaving for port in self.at(place)[1].ports)
        return {port for port, holders in self._columns.ports_taken[row].items() if holders > given_up[port]}

    def held_on(self, rows: Rows, chosen: Mask, need: Need) -> Ints:
        """Return what the chosen occupants hold on each of these machines, laid out as `held` does."""
        places, positions = self.on(rows)
        kept = chosen.take(places)
        return self.held(places[kept], positions[kept], len(rows), need)

    def vacated(self, machines: Machines, gone: Mask, need: Need) -> Machines:
        """Return the machines as they would be without the occupants in `gone`."""
        return machines.with_room(machines.room() + self.held_on(machines.rows, gone, need))

    def _add_places(self) -> None:
        used, more = len(self._jobs), min(len(self._jobs) // 2 + 64, 4096)
        if used + more > self._space.shape[1]:
            # Grow in large steps: copying a large table stalls the master, and untouched zeros take no memory.
            self._space = np.zeros((len(self.table), 2**14 if used < 2**13 else max(2**21, 2 * used)), np.int64)
            self._space[:, :used] = self.table
        self.table = self._space[:, : used + more]
        self._jobs += [None] * more
        self._spare_places += reversed(range(used, used + more))

    def _join_tier(self, job: JobState, version: int) -> int:
        last_job, last_version, number = self._last_joined
        if last_job is not job.job or last_version != version:
            if not (number := self.tiers.get(tier := Tier.of(job, version), 0)):
                number = self.tiers[tier] = [*self._numbered, None].index(None, 1)
                self._numbered[number : number + 1] = [tier]
            self._last_joined = job.job, version, number
        self._members[number] += 1
        return number

    def _leave_tier(self, place: int) -> None:
        number = self.table.item(TIER, place)
        self._members[number] -= 1
        if not self._members[number]:
            del self.tiers[self.tier_at(place)]
            self._numbered[number], self._last_joined = None, (None, 0, 0)


def _goes_soon(job: JobState, stopping: Assignment) -> bool:
    cause = stopping.stop
    return cause is StopCause.PREEMPTED or (cause is not None and job.grace_s(stopping.version, cause) <= _PATIENCE_S)


def _ends_s(job: JobState, assignment: Assignment) -> int:
    if assignment.gone_by is not None:
        return math.ceil(assignment.gone_by)
    spec = job.settings(assignment.version)
    if (stay_s := spec.longest_stay_s(assignment.progress.failures)) is not None:
        return math.ceil((assignment.started_at or assignment.placed_at) + stay_s)
    return SOME_DAY if spec.kind.runs_to_completion else NEVER


@compiled
def _add_held(table: Ints, places: Rows, groups: Rows, totals: Ints) -> None:
    for at in range(len(places)):
        place, group = places[at], groups[at]
        for amount in range(_AMOUNTS):
            totals[group, amount] += table[amount, place]
        for device in range(64 if table[_DEVICES, place] else 0):
            if table[_DEVICES, place] >> device & 1:
                totals[group, _AMOUNTS + device] += table[_SHARE, place]
