"""Preemption: places tasks in room that lower priorities hold, when free room is not enough.

The best machine is the one whose most important victim has the lowest priority. Ties go to the fewest victims, then to
the job's soft rules, then to the machine with the newest work. The search has two stages:

1. `preempt` runs the ordinary filters on the cell as it would be without every evictable task up to some priority. It
   finds the lowest such *ceiling* that makes room by bisection.
2. `_Search` does a best-first search over the machines that passed. Finding the real victims on a machine (`victims`)
   is expensive, so every machine starts with a cheap lower bound on its cost. The machine with the lowest cost is
   evaluated, which replaces its bound with its true cost, until the lowest cost is a true one.

Tasks that are already leaving cost nothing to displace, but the new task must wait for them.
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
from packhorse.scheduler.allowance import PreemptionAllowance, outranks, outranks_any, rank
from packhorse.scheduler.domains import cheapest
from packhorse.scheduler.filters import domain_rules
from packhorse.scheduler.ranking import Ranker, rankers
from packhorse.scheduler.sampling import Filtered, filter_rows
from packhorse.scheduler.victims import Victim, VictimSearch, VictimSet, candidates, tiers

POLICY, PARTS = "preemption@1", ("victims",)

# A cost packs two numbers into one integer, so that they compare in order. The high bits hold the rank of the most
# important victim plus one, and the low bits hold the number of victims.
_COUNT_BITS = 32
_IMPOSSIBLE = 2**61
_EVALUATIONS_PER_TASK = 24  # after this many, settle for the best machine that is known to work


def within_reach(cell: Cell, job: JobState, allowance: PreemptionAllowance, ceiling: int = UNBOUNDED) -> Mask:
    """Return the occupants that are leaving anyway, and those ranked up to `ceiling` that the job may preempt."""
    evictable = cell.occupants.where(lambda tier: rank(job.spec, tier) <= ceiling and allowance.left(tier) > 0)
    return evictable & ~cell.occupants.stopping() | cell.occupants.leaving(cell.now_s)


def may_preempt(cell: Cell, job: JobState) -> bool:
    return job.spec.preemption.evict_others and not job.job.awaits_moves and outranks_any(cell, job.spec)


def preempt(
    cell: Cell, job: JobState, tasks: list[int], strategies: tuple[Strategy, ...], rows: Rows | None = None
) -> list[Placement]:
    """Return placements with their victims: for some of the tasks, or for all or none of a gang.

    If `rows` is given, only those machines are considered.
    """
    rows = np.array(tasks, np.intp) if job.spec.kind.one_per_machine else rows
    allowance, wanted = PreemptionAllowance(cell, job.spec), len(tasks) if job.spec.gang else 1
    # A ceiling of -1 evicts nothing, and uses only the room of tasks that are already leaving.
    ceilings = sorted({-1} | {rank(job.spec, tier) for tier in cell.occupants.tiers if allowance.left(tier)})
    tried: dict[int, tuple[Filtered, Mask]] = {}

    def helps(ceiling: int) -> bool:
        reach = within_reach(cell, job, allowance, ceiling)
        tried[ceiling] = filter_rows(cell, job, rows, reach), reach
        return int(tried[ceiling][0].room.sum()) >= wanted

    if not helps(ceilings[-1]):
        return []
    lowest = ceilings[bisect_left(ceilings, True, hi=len(ceilings) - 1, key=helps)]
    # A budget may allow too few victims under the lowest ceiling. The second pass considers every evictable task.
    for ceiling in dict.fromkeys((lowest, ceilings[-1])):
        if len(placements := _Search(cell, job, *tried[ceiling], lowest).place(tasks, strategies)) >= wanted:
            return placements
    return []


def obstacle(cell: Cell, job: JobState, rows: Rows | None, wanted: int) -> Obstacle | None:
    """Say what stops a blocked job from preempting. Return None if nothing does, or if preempting would not help."""
    spec, allowance, occupants = job.spec, PreemptionAllowance(cell, job.spec), cell.occupants
    lower = {tier for tier in occupants.tiers if outranks(cell, spec, tier)}

    def fits_without(leaving: set[object]) -> bool:
        gone = occupants.where(leaving.__contains__) & ~occupants.stopping() | occupants.leaving(cell.now_s)
        return int(filter_rows(cell, job, rows, gone).room.sum()) >= wanted

    if job.job.awaits_moves:
        return Obstacle.MOVES
    if all(map(allowance.covers_all, lower)) or not fits_without(set(lower)):
        return None
    if not spec.preemption.evict_others:
        return Obstacle.DECLINES
    return Obstacle.BUDGET if fits_without({t for t in lower if not allowance.shielded(t)}) else Obstacle.ERROR_RATE


class _Search:
    """A best-first search for machines and victims, for the tasks of one plan.

    A position is an index into the machines that would fit if every occupant in `reach` left. `_costs` holds the true
    cost of each position in `_evaluated`, and a lower bound for the others.
    """

    def __init__(self, cell: Cell, job: JobState, found: Filtered, reach: Mask, lowest: int) -> None:
        self._cell = cell
        self._job = job
        self._reach = reach
        self._allowance = PreemptionAllowance(cell, job.spec)
        feasible = found.room.nonzero()[0]
        self._machines = Machines.of(cell.columns, found.machines.rows.take(feasible), job.need)
        self._room = found.room.take(feasible).clip(max=1 if job.spec.kind.one_per_machine else UNBOUNDED)
        self._gone: Mask = cell.occupants.leaving(cell.now_s)  # grows as victims are chosen
        self._positions = np.arange(len(feasible))
        self._taken: dict[int, Ints] = {}  # what this plan has put on each machine, laid out like `Machines.room`
        self._ports: dict[int, set[int]] = {}
        self._evaluated: dict[int, tuple[VictimSet, bool]] = {}  # the victims, and whether the task must wait
        self._costs, self._ties = _lower_bounds(cell, job, self._machines, reach & ~self._gone, self._gone, lowest)
        # If a domain rule refused some machines, one placement may make the rule allow a domain that has free room.
        # Free room comes before preemption, so plan only one task.
        rule_names = {rule.name for rule in domain_rules(cell, job)}
        self._just_one = not job.spec.gang and any(each.filter in rule_names for each in found.funnel.refusals)

    def place(self, tasks: list[int], strategies: tuple[Strategy, ...]) -> list[Placement]:
        cell, job, rows = self._cell, self._job, self._machines.rows
        rules = domain_rules(cell, job)
        soft_rules = [ranker for _, ranker in rankers(cell, job, strategies, self._machines, self._room)]
        placements: list[Placement] = []
        for index in tasks[:1] if self._just_one else tasks:
            contenders = self._room.nonzero()[0]
            for rule in rules:
                contenders = rule.among(contenders, rows)
            if (position := self._best(contenders, soft_rules)) is None:
                break
            index = rows.item(position) if job.spec.kind.one_per_machine else index
            placements.append(self._take(index, position, len(contenders), len(placements)))
            for rule in rules:
                rule.add(rows.item(position))
            for ranker in soft_rules:
                ranker.placed(position)
        return placements

    def _best(self, contenders: Rows, soft_rules: list[Ranker]) -> int | None:
        """Return the best position for the next task, or None if no machine works within the budgets.

        A lower bound never exceeds the true cost, so an evaluated machine that still has the lowest cost is the best.
        """
        positions, evaluations = self._positions, 0
        while len(contenders):
            if evaluations == 2:
                # A budget may be nearly spent. Drop the machines that need more victims than all budgets allow.
                contenders = contenders[self._costs.take(contenders) & 2**_COUNT_BITS - 1 <= self._affordable()]
            if evaluations >= _EVALUATIONS_PER_TASK and len(known := np.intersect1d(contenders, list(self._evaluated))):
                contenders, evaluations = known.astype(np.intp), 0
            best = cheapest(contenders, positions, self._costs)
            if not len(best) or self._costs[best[0]] == _IMPOSSIBLE:
                break
            for ranker in soft_rules:
                best = ranker.best(best)
            position = cheapest(best, positions, self._ties).item(0)
            if position in self._evaluated and self._allowance.admits(tiers(self._evaluated[position][0].victims)):
                return position
            self._evaluate(position)
            evaluations += 1
        return None

    def _affordable(self) -> int:
        """Return an upper bound on how many more victims the budgets allow, over all namespaces."""
        by_namespace: dict[str, int] = {}
        for tier in self._cell.occupants.tiers:
            by_namespace[tier.namespace] = max(by_namespace.get(tier.namespace, 0), self._allowance.left(tier))
        return sum(by_namespace.values())

    def _evaluate(self, position: int) -> None:
        """Find the victims on one machine, and replace its lower bound with the true cost."""
        cell, machine = self._cell, self._machines[position : position + 1]
        places, _ = cell.occupants.on(machine.rows)
        # Tasks that conflict with the job through a hard anti-affinity must go, however much room there is.
        conflicting = np.array(self._conflicting(position), np.intp)
        forced = candidates(cell, self._job.spec, conflicting[~self._gone.take(conflicting)])
        gone = self._gone.copy() if forced else self._gone
        gone[[place for victim in forced for place in victim.everywhere]] = True
        leaving = gone.take(places)

        def cheapest_with(gone: Mask | None, victims: list[Victim]) -> VictimSet | None:
            search = VictimSearch(cell, self._job, machine, gone, self._taken.get(position, 0), victims)
            return search.cheapest(self._allowance)

        choice = cheapest_with(gone, candidates(cell, self._job.spec, places[self._reach.take(places) & ~leaving]))
        if choice and forced:
            victims = forced + choice.victims
            choice = choice._replace(victims=victims) if self._allowance.admits(tiers(victims)) else None
        if choice is None:
            self._costs[position] = _IMPOSSIBLE
            self._evaluated.pop(position, None)
            return
        # If no victim is needed, check whether the task also fits without waiting for the tasks that are leaving.
        at_once = None if choice.victims or len(conflicting) else cheapest_with(None, []) if leaving.any() else choice
        self._evaluated[position] = at_once or choice, at_once is None
        highest = max((victim.rank for victim in choice.victims), default=-1)
        self._costs[position] = (highest + 1 << _COUNT_BITS) + len(tiers(choice.victims))
        # An evaluated machine wins ties against the others, above all if the task can start there at once.
        self._ties[position] = -_IMPOSSIBLE - (at_once is not None)

    def _conflicting(self, position: int) -> list[int]:
        """Return the places of the tasks that a hard anti-affinity forbids in this machine's domain."""
        conflicts = in_conflict(self._cell, self._job, self._machines.rows.item(position))
        return [self._cell.occupants.place_of[each] for each in conflicts]

    def _take(self, index: int, position: int, feasible: int, sequence: int) -> Placement:
        """Add an evaluated machine's placement to the plan: spend the budgets, and choose the task's GPUs and ports."""
        cell, need, table = self._cell, self._job.need, self._cell.occupants.table
        (victims, machine), waits = self._evaluated[position]
        places = [place for victim in victims for place in victim.everywhere]
        self._allowance.spend(tiers(victims))
        self._gone[places] = True
        here, _ = cell.occupants.on(machine.rows)
        leaving = here[self._gone.take(here)].tolist() if waits else []
        share = machine.share.item()
        gpus = choose_devices(machine.gpu_free[0].tolist(), need, share)
        devices = [share * (device in gpus) for device in range(machine.gpu_free.shape[1])]
        ports = self._take_ports(position, leaving, sequence)
        spec = cell.columns.machines[machine.rows.item()].spec
        amounts = *need.amounts[: Dimension.PORTS], sum(port in spec.port_range for port in ports), *need.amounts[FIRM]
        self._taken[position] = self._taken.get(position, 0) + np.array([*amounts, *devices, *need.extras_of(need)])
        self._room[position] -= 1
        # The victims may free more than this task takes, here or wherever the rest of their gang runs. Reset the cost
        # of every machine that this could affect to the trivial lower bound, so that it is evaluated again.
        conflicting = self._conflicting(position)
        touched = [position, *(self._evaluated if conflicting else ())]
        if len(places) > len(victims):
            touched += np.isin(self._machines.rows, table[ROW, places]).nonzero()[0].tolist()
        for stale in touched:
            self._costs[stale] = 0
            self._evaluated.pop(stale, None)
        ids, awaits = tuple(table[ID, places].tolist()), tuple(sorted(set(table[ID, leaving + conflicting].tolist())))
        return Placement(index, spec.name, gpus, ports, feasible, (Ranked(spec.name, [len(ids)]),), (), ids, awaits)

    def _take_ports(self, position: int, leaving: list[int], sequence: int) -> tuple[int, ...]:
        cell, spec, row = self._cell, self._job.spec, self._machines.rows.item(position)
        if not spec.ports:
            return ()
        ours = self._ports.setdefault(position, set())
        taken = cell.occupants.ports_kept(row, leaving) | ours
        sequence += cell.counters.salt + cell.counters.assignment
        ours.update(chosen := choose_ports(spec, cell.columns.machines[row].spec.port_range, taken, sequence))
        return chosen


def _lower_bounds(
    cell: Cell, job: JobState, machines: Machines, evictable: Mask, gone: Mask, lowest: int
) -> tuple[Ints, Ints]:
    """Return a lower bound on each machine's cost, and a tie-break that favours the machine with the newest work.

    For each resource that is short, a machine needs at least the shortfall divided by the most that any one evictable
    task frees. The largest of those counts bounds the number of victims.
    """
    occupants, need, count = cell.occupants, job.need, len(machines)
    places, positions = occupants.on(machines.rows)
    places, positions = places[kept := evictable.take(places)], positions[kept]

    def most(values: Ints) -> Ints:
        """Return, for each machine, the largest of `values` over its evictable occupants."""
        found = np.full(count, -_IMPOSSIBLE)
        np.maximum.at(found, positions, values)
        return found

    left = occupants.vacated(machines, gone, need)
    wanted = ((at, amount) for at, amount in enumerate(need.amounts) if amount)
    # For each resource: the shortfall on each machine, and the amount that each occupant would free.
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
    # `lowest` is the ceiling that a whole gang needs. A single member may find victims below it.
    priority = -most(-occupants.by_tier(partial(rank, job.spec)).take(tier_numbers)) if job.spec.gang else lowest
    costs = (np.minimum(priority, 2**16) + 1 << _COUNT_BITS) + np.maximum(victims, smallest_gang).clip(max=2**31)
    return np.where(victims > 0, costs, 0), -most(occupants.table[ID].take(places))
