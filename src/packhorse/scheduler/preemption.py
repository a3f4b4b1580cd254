"""Places tasks in the room of lower priorities, when no free room will do.

The filters are run on the cell as it would be without everything up to some priority, and the lowest priority
that helps is found by bisection. Machines are then tried in order of the least that they could cost.
"""

from bisect import bisect_left
from functools import partial

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.fit import UNBOUNDED, Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.need import FIRM, Dimension
from packhorse.cell.occupants import ID, ROW, TIER
from packhorse.model.decision import Obstacle, Ranked
from packhorse.model.plan import Placement
from packhorse.model.rules import Strategy
from packhorse.scheduler.affinity import in_conflict
from packhorse.scheduler.allocation import choose_devices, choose_ports
from packhorse.scheduler.allowance import Allowance, outranks, outranks_any, rank
from packhorse.scheduler.domains import cheapest
from packhorse.scheduler.filters import domain_rules
from packhorse.scheduler.ranking import Ranker, rankers
from packhorse.scheduler.sampling import Filtered, filter_rows
from packhorse.scheduler.victims import Victim, VictimSearch, VictimSet, candidates, tiers

POLICY, PARTS = "preemption@1", ("victims",)

# A cost is the highest victim's priority plus one, in the high bits, and then the number of victims.
_COUNT_BITS = 32
_IMPOSSIBLE = 2**61
_TRIALS_PER_TASK = 24  # after this many, the best machine that is known to work will do


def within_reach(cell: Cell, job: JobState, allowance: Allowance, ceiling: int = UNBOUNDED) -> Mask:
    """The occupants that are leaving, and those up to this priority of which the job may preempt any."""
    evictable = cell.occupants.where(lambda tier: rank(job.spec, tier) <= ceiling and allowance.left(tier) > 0)
    return evictable & ~cell.occupants.stopping() | cell.occupants.leaving(cell.now_s)


def may_preempt(cell: Cell, job: JobState) -> bool:
    return job.spec.preemption.evict_others and outranks_any(cell, job.spec)


def preempt(
    cell: Cell, job: JobState, tasks: list[int], strategies: tuple[Strategy, ...], rows: Rows | None = None
) -> list[Placement]:
    """Placements for some of the tasks, or for all of a gang's, or none. On these machines, or on any."""
    rows = np.array(tasks, np.intp) if job.spec.kind.one_per_machine else rows
    allowance, wanted = Allowance(cell, job.spec), len(tasks) if job.spec.gang else 1
    ceilings = sorted({-1} | {rank(job.spec, tier) for tier in cell.occupants.tiers if allowance.left(tier)})
    tried: dict[int, tuple[Filtered, Mask]] = {}

    def helps(ceiling: int) -> bool:
        reach = within_reach(cell, job, allowance, ceiling)
        tried[ceiling] = filter_rows(cell, job, rows, reach), reach
        return int(tried[ceiling][0].room.sum()) >= wanted

    if not helps(ceilings[-1]):
        return []
    lowest = ceilings[bisect_left(ceilings, True, hi=len(ceilings) - 1, key=helps)]
    # A budget may allow some of the lowest but too few. Then anything within reach is considered.
    for ceiling in dict.fromkeys((lowest, ceilings[-1])):
        if len(placements := _Search(cell, job, *tried[ceiling], lowest).place(tasks, strategies)) >= wanted:
            return placements
    return []


def obstacle(cell: Cell, job: JobState, rows: Rows | None, wanted: int) -> Obstacle | None:
    """For a job that found no room: what keeps it from the room of lower priorities, if that would do."""
    spec, allowance, occupants = job.spec, Allowance(cell, job.spec), cell.occupants
    lower = {tier for tier in occupants.tiers if outranks(cell, spec, tier)}

    def fits_without(leaving: set[object]) -> bool:
        gone = occupants.where(leaving.__contains__) & ~occupants.stopping() | occupants.leaving(cell.now_s)
        return int(filter_rows(cell, job, rows, gone).room.sum()) >= wanted

    if all(map(allowance.covers_all, lower)) or not fits_without(set(lower)):
        return None
    if not spec.preemption.evict_others:
        return Obstacle.DECLINES
    return Obstacle.BUDGET if fits_without({t for t in lower if not allowance.shielded(t)}) else Obstacle.ERROR_RATE


class _Search:
    """Works on the machines that would fit. A position is an index into those."""

    def __init__(self, cell: Cell, job: JobState, found: Filtered, reach: Mask, lowest: int) -> None:
        self._cell, self._job, self._reach, self._allowance = cell, job, reach, Allowance(cell, job.spec)
        feasible = found.room.nonzero()[0]
        self._machines = Machines.of(cell.columns, found.machines.rows.take(feasible), job.need)
        self._room = found.room.take(feasible).clip(max=1 if job.spec.kind.one_per_machine else UNBOUNDED)
        self._gone: Mask = cell.occupants.leaving(cell.now_s)
        self._everyone = np.arange(len(feasible))
        self._taken: dict[int, Ints] = {}
        self._ports: dict[int, set[int]] = {}
        self._choices: dict[int, tuple[VictimSet, bool]] = {}  # with whether it must wait for anybody
        self._costs, self._ties = _least_costs(cell, job, self._machines, reach & ~self._gone, self._gone, lowest)
        # One placement may open a domain that has free room, and free room comes first.
        rule_names = {rule.name for rule in domain_rules(cell, job)}
        self._just_one = not job.spec.gang and any(each.filter in rule_names for each in found.funnel.refusals)

    def place(self, tasks: list[int], strategies: tuple[Strategy, ...]) -> list[Placement]:
        cell, job, rows = self._cell, self._job, self._machines.rows
        rules = domain_rules(cell, job)
        wishes = [ranker for _, ranker in rankers(cell, job, strategies, self._machines, self._room)]
        placements: list[Placement] = []
        for index in tasks[:1] if self._just_one else tasks:
            contenders = self._room.nonzero()[0]
            for rule in rules:
                contenders = rule.among(contenders, rows)
            if (position := self._best(contenders, wishes)) is None:
                break
            index = rows.item(position) if job.spec.kind.one_per_machine else index
            placements.append(self._take(index, position, len(contenders), len(placements)))
            for rule in rules:
                rule.add(rows.item(position))
            for ranker in wishes:
                ranker.placed(position)
        return placements

    def _best(self, contenders: Rows, wishes: list[Ranker]) -> int | None:
        """`_costs` holds a lower bound until a machine is tried, so the first that is cheapest once tried is best."""
        everyone, trials = self._everyone, 0
        while len(contenders):
            if trials == 2:  # if a budget is nearly spent, most machines need not be tried
                contenders = contenders[self._costs.take(contenders) & 2**_COUNT_BITS - 1 <= self._affordable()]
            if trials >= _TRIALS_PER_TASK and len(known := np.intersect1d(contenders, list(self._choices))):
                contenders, trials = known.astype(np.intp), 0
            best = cheapest(contenders, everyone, self._costs)
            if not len(best) or self._costs[best[0]] == _IMPOSSIBLE:
                break
            for ranker in wishes:
                best = ranker.best(best)
            position = cheapest(best, everyone, self._ties).item(0)
            if position in self._choices and self._allowance.admits(tiers(self._choices[position][0].victims)):
                return position
            self._try(position)
            trials += 1
        return None

    def _affordable(self) -> int:
        by_namespace: dict[str, int] = {}
        for tier in self._cell.occupants.tiers:
            by_namespace[tier.namespace] = max(by_namespace.get(tier.namespace, 0), self._allowance.left(tier))
        return sum(by_namespace.values())

    def _try(self, position: int) -> None:
        cell, machine = self._cell, self._machines[position : position + 1]
        places, _ = cell.occupants.on(machine.rows)
        # Tasks that an anti-affinity keeps it from must go, however much room there is.
        rivals = np.array(self._rivals(position), np.intp)
        forced = candidates(cell, self._job.spec, rivals[~self._gone.take(rivals)])
        gone = self._gone.copy() if forced else self._gone
        gone[[place for victim in forced for place in victim.everywhere]] = True
        leaving = gone.take(places)

        def cheapest_with(gone: Mask | None, victims: list[Victim]) -> VictimSet | None:
            trial = VictimSearch(cell, self._job, machine, gone, self._taken.get(position, 0), victims)
            return trial.cheapest(self._allowance)

        choice = cheapest_with(gone, candidates(cell, self._job.spec, places[self._reach.take(places) & ~leaving]))
        if choice and forced:
            victims = forced + choice.victims
            choice = choice._replace(victims=victims) if self._allowance.admits(tiers(victims)) else None
        if choice is None:
            self._costs[position] = _IMPOSSIBLE
            self._choices.pop(position, None)
            return
        at_once = None if choice.victims or len(rivals) else cheapest_with(None, []) if leaving.any() else choice
        self._choices[position] = at_once or choice, at_once is None
        highest = max((victim.rank for victim in choice.victims), default=-1)
        self._costs[position] = (highest + 1 << _COUNT_BITS) + len(tiers(choice.victims))
        self._ties[position] = -_IMPOSSIBLE - (at_once is not None)

    def _rivals(self, position: int) -> list[int]:
        """The places of the tasks that an anti-affinity keeps from this machine's."""
        conflicts = in_conflict(self._cell, self._job, self._machines.rows.item(position))
        return [self._cell.occupants.place_of[each] for each in conflicts]

    def _take(self, index: int, position: int, feasible: int, turn: int) -> Placement:
        cell, need, table = self._cell, self._job.need, self._cell.occupants.table
        (victims, machine), waits = self._choices[position]
        places = [place for victim in victims for place in victim.everywhere]
        self._allowance.spend(tiers(victims))
        self._gone[places] = True
        here, _ = cell.occupants.on(machine.rows)
        leaving = here[self._gone.take(here)].tolist() if waits else []
        share = machine.share.item()
        gpus = choose_devices(machine.gpu_free[0].tolist(), need, share)
        devices = [share * (device in gpus) for device in range(machine.gpu_free.shape[1])]
        ports = self._take_ports(position, leaving, turn)
        spec = cell.columns.machines[machine.rows.item()].spec
        amounts = *need.amounts[: Dimension.PORTS], sum(port in spec.port_range for port in ports), *need.amounts[FIRM]
        self._taken[position] = self._taken.get(position, 0) + np.array([*amounts, *devices, *need.extras_of(need)])
        self._room[position] -= 1
        # What the victims leave over may be enough for another task, here or where the rest of their gang was.
        rivals = self._rivals(position)
        touched = [position, *(self._choices if rivals else ())]
        if len(places) > len(victims):
            touched += np.isin(self._machines.rows, table[ROW, places]).nonzero()[0].tolist()
        for each in touched:
            self._costs[each] = 0
            self._choices.pop(each, None)
        ids, awaits = tuple(table[ID, places].tolist()), tuple(sorted(set(table[ID, leaving + rivals].tolist())))
        return Placement(index, spec.name, gpus, ports, feasible, (Ranked(spec.name, [len(ids)]),), (), ids, awaits)

    def _take_ports(self, position: int, leaving: list[int], turn: int) -> tuple[int, ...]:
        cell, spec, row = self._cell, self._job.spec, self._machines.rows.item(position)
        if not spec.ports:
            return ()
        ours = self._ports.setdefault(position, set())
        taken = cell.occupants.ports_kept(row, leaving) | ours
        turn += cell.counters.salt + cell.counters.assignment
        ours.update(chosen := choose_ports(spec, cell.columns.machines[row].spec.port_range, taken, turn))
        return chosen


def _least_costs(
    cell: Cell, job: JobState, machines: Machines, evictable: Mask, gone: Mask, lowest: int
) -> tuple[Ints, Ints]:
    """For each machine, a cost that its victims cannot be under, and a tie-break that favours recent work."""
    occupants, need, count = cell.occupants, job.need, len(machines)
    places, positions = occupants.on(machines.rows)
    places, positions = places[kept := evictable.take(places)], positions[kept]

    def most(values: Ints) -> Ints:
        found = np.full(count, -_IMPOSSIBLE)
        np.maximum.at(found, positions, values)
        return found

    left = occupants.vacated(machines, gone, need)
    wanted = ((at, amount) for at, amount in enumerate(need.amounts) if amount)
    missing = [(amount - left.free[:, at], occupants.table[at].take(places)) for at, amount in wanted]
    if need.devices:
        ready = (left.gpu_free >= left.share[:, None]).sum(axis=1)
        missing.append((need.devices - ready, occupants.devices(places)))
    victims = np.zeros(count, np.int64)
    for short, freed in missing:
        if (short > 0).any():
            victims = np.maximum(victims, -(-short // np.maximum(most(freed), 1)))
    tier_numbers = occupants.table[TIER].take(places)
    smallest_gang = -most(-occupants.by_tier(lambda tier: tier.evicts).take(tier_numbers))
    # A gang's tasks may find victims below the priority that the whole of it needs.
    priority = -most(-occupants.by_tier(partial(rank, job.spec)).take(tier_numbers)) if job.spec.gang else lowest
    costs = (np.minimum(priority, 2**16) + 1 << _COUNT_BITS) + np.maximum(victims, smallest_gang).clip(max=2**31)
    return np.where(victims > 0, costs, 0), -most(occupants.table[ID].take(places))
