"""Chooses the victims on one machine: the least important and fewest tasks whose eviction makes room for one task.

A victim's rank is its priority, except that reserved work takes its own room back first. Sets of victims are compared
by their highest rank, then by their number of tasks, then by the sum of their ranks, and last by age. A gang is one
victim that counts as all its tasks.

With up to eight candidates, every subset is tested at once by a matrix product, so the result is optimal. With more,
the search is greedy. It takes the lowest rank ceiling that is enough, adds the most useful candidates until the task
fits, and puts back any that turn out not to be needed. If at most eight remain, it then tests every subset of those and
the next most useful candidates. Every victim chosen is needed, but a smaller set may exist.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.fit import Machines, room_for
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Dimension
from packhorse.cell.occupants import ID, Tier
from packhorse.model.job import JobSpec
from packhorse.scheduler.allowance import PreemptionAllowance, rank
from packhorse.scheduler.claims import claim_ceilings

_ALL_SUBSETS_UP_TO = 8
# Row n holds the bits of n, so the top left corner lists every subset of any smaller number of candidates.
_SUBSETS = np.arange(2**_ALL_SUBSETS_UP_TO)[:, None] >> np.arange(_ALL_SUBSETS_UP_TO) & 1


class Victim(NamedTuple):
    """A unit of eviction: one task, or a whole gang."""

    tier: Tier
    rank: int
    here: list[int]  # the places of its tasks on the machine being searched
    everywhere: list[int]  # the places of all its tasks
    newest: int  # its assignment id. Among equals the newest is evicted, because it has the least work to lose.


class VictimSet(NamedTuple):
    """Victims that together make room for the task."""

    victims: list[Victim]
    machine: Machines  # the one machine, with the room that the task may use once they have gone


def tiers(victims: Sequence[Victim]) -> list[Tier]:
    """Return the tier of every task that these victims consist of, which is what budgets count."""
    return [victim.tier for victim in victims for _ in victim.everywhere]


def candidates(cell: Cell, spec: JobSpec, places: Rows) -> list[Victim]:
    """Group these occupants into victims, and sort them by lowest rank and then newest first."""
    occupants, found = cell.occupants, dict[object, Victim]()
    for place in places.tolist():
        tier, (job, _) = occupants.tier_at(place), occupants.at(place)
        key = job.key if tier.evicts > 1 else place
        if key not in found:
            gang = [occupants.place_of[each.id] for each in job.live() if each.active] if tier.evicts > 1 else [place]
            found[key] = Victim(tier, rank(spec, tier), [], gang, occupants.table.item(ID, place))
        found[key].here.append(place)
    return sorted(found.values(), key=lambda victim: (victim.rank, -victim.newest))


class VictimSearch:
    """Tests sets of victims on one machine. A set is a row of 0s and 1s, with a column for each candidate.

    `gone` marks the occupants that are leaving anyway, and `taken` is what the plan has already put on the machine.
    """

    def __init__(
        self, cell: Cell, job: JobState, machine: Machines, gone: Mask | None, taken: Ints | int, victims: list[Victim]
    ) -> None:
        self._cell = cell
        self._need = job.need
        self._machine = machine
        self._victims = victims
        places = np.array([place for victim in victims for place in victim.here], np.intp)
        owners = np.array([at for at, victim in enumerate(victims) for _ in victim.here], np.intp)

        def freed(counted: Mask | slice) -> Ints:
            return cell.occupants.held(places[counted], owners[counted], len(victims), job.need)

        room = machine.room() + (0 if gone is None else cell.occupants.held_on(machine.rows, gone, job.need))
        # The task must fit in the real room and under each claim, and a victim may count towards only some claims. So
        # there is one layer for each: the room now, and a (victims, resources) matrix of what evictions add.
        self._layers = [(room - taken, freed(slice(None)))]
        self._layers += [
            (claim.room - taken, freed(claim.counts(places))) for claim in claim_ceilings(cell, job, machine, gone)
        ]

    def cheapest(self, allowance: PreemptionAllowance) -> VictimSet | None:
        """Return the best set of victims that the budgets allow, or None if no such set makes room."""
        indexes = list(range(len(self._victims)))
        if len(indexes) <= _ALL_SUBSETS_UP_TO:
            return self._best_subset(indexes, allowance)
        for ceiling in sorted({victim.rank for victim in self._victims}):
            pool = self._most_useful_first([at for at in indexes if self._victims[at].rank <= ceiling], allowance)
            if not self._enough(pool):
                continue
            # Take the shortest prefix of the pool that makes room.
            needed = self._without_spares(
                pool[: bisect_left(range(len(pool)), True, key=lambda n: self._enough(pool[:n]))]
            )
            if len(needed) > _ALL_SUBSETS_UP_TO:
                return self._victim_set(needed)
            return self._best_subset(list(dict.fromkeys(needed + pool))[:_ALL_SUBSETS_UP_TO], allowance)
        return None

    def _machine_after(self, sets: Ints, among: list[int]) -> Machines:
        """Return one copy of the machine for each set, with the room that evicting the set would leave."""
        rooms = [room + sets @ freed[among] for room, freed in self._layers]
        copies = self._machine[np.zeros(len(sets), np.intp)]
        return copies.with_room(rooms[0] if len(rooms) == 1 else np.minimum.reduce(rooms))

    def _fit(self, machines: Machines) -> Mask:
        return room_for(self._cell.columns, machines, self._need) > 0

    def _victim_set(self, chosen: list[int]) -> VictimSet:
        return VictimSet(
            [self._victims[at] for at in chosen], self._machine_after(np.ones((1, len(chosen)), np.int64), chosen)
        )

    def _enough(self, chosen: list[int]) -> bool:
        return bool(self._fit(self._victim_set(chosen).machine)[0])

    def _best_subset(self, among: list[int], allowance: PreemptionAllowance) -> VictimSet | None:
        """Test every subset of a few candidates, and return the best one that makes room and is within the budgets."""
        sets, victims = _SUBSETS[: 2 ** len(among), : len(among)], [self._victims[at] for at in among]
        after = self._machine_after(sets, among)
        facts = [(each.rank + 1, len(each.everywhere), -each.newest) for each in victims]
        priority, tasks, age = np.array(facts, np.int64).reshape(-1, 3).T
        # `lexsort` sorts by its last key first: the highest rank, the task count, the sum of ranks, the age.
        order = np.lexsort((sets @ age, sets @ priority, sets @ tasks, (sets * priority).max(axis=1, initial=0)))
        for at in order[self._fit(after).take(order)].tolist():
            chosen = [victim for victim, goes in zip(victims, sets[at].tolist(), strict=True) if goes]
            if allowance.admits(tiers(chosen)):
                return VictimSet(chosen, after[at : at + 1])
        return None

    def _most_useful_first(self, pool: list[int], allowance: PreemptionAllowance) -> list[int]:
        """Sort candidates by how much of the shortfall they free per task evicted, and drop those over the budgets."""
        need, now = self._need, self._victim_set([]).machine
        devices = np.full(now.gpu_free.shape[1], now.share[0] * ((now.gpu_free >= now.share).sum() < need.devices))
        missing = (np.concatenate((need.amounts, devices, need.extras_of(need))) - now.room()[0]).clip(0)
        # (victims, resources): the fraction of each resource's shortfall that each victim would cover.
        useful = np.minimum(np.minimum.reduce([freed for _, freed in self._layers]), missing) / np.maximum(missing, 1)
        useful[:, len(Dimension) : len(Dimension) + len(devices)] /= max(need.devices, 1)
        worth = useful.sum(axis=1).tolist()
        pool = sorted(pool, key=lambda at: -worth[at] / len(self._victims[at].everywhere))
        if allowance.admits(tiers([self._victims[at] for at in pool])):
            return pool
        allowed: list[int] = []
        for at in pool:
            if allowance.admits(tiers([self._victims[each] for each in (*allowed, at)])):
                allowed.append(at)
        return allowed

    def _without_spares(self, chosen: list[int]) -> list[int]:
        """Put back the victims that are not needed after all, the most important first."""
        # Test all the sets that leave out one victim at once. Only a victim that is spare alone can be put back.
        spare = self._fit(self._machine_after(1 - np.eye(len(chosen), dtype=np.int64), chosen))
        for at in sorted((at for at, is_spare in zip(chosen, spare, strict=True) if is_spare), reverse=True):
            if self._enough(rest := [each for each in chosen if each != at]):
                chosen = rest
        return chosen
