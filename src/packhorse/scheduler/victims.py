"""The lowest and fewest tasks whose leaving makes room for one more on a machine."""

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
from packhorse.scheduler.allowance import Allowance, rank
from packhorse.scheduler.claims import claim_ceilings

_ALL_SUBSETS_UP_TO = 8
_SUBSETS = np.arange(2**_ALL_SUBSETS_UP_TO)[:, None] >> np.arange(_ALL_SUBSETS_UP_TO) & 1


class Victim(NamedTuple):
    """A task, or a whole gang."""

    tier: Tier
    rank: int
    here: list[int]  # places, on the machine in question
    everywhere: list[int]
    newest: int  # the highest assignment id; of equals the newest goes, which has the least work to lose


class VictimSet(NamedTuple):
    victims: list[Victim]
    machine: Machines  # with the room that the task may then use


def tiers(victims: Sequence[Victim]) -> list[Tier]:
    """One for each task."""
    return [victim.tier for victim in victims for _ in victim.everywhere]


def candidates(cell: Cell, spec: JobSpec, places: Rows) -> list[Victim]:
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
    """One machine, for trying sets of victims on. A set is a row of 0s and 1s, with a column for each candidate.

    `gone` are the occupants that are leaving anyway, and `taken` is what the plan has put there so far.
    """

    def __init__(
        self, cell: Cell, job: JobState, machine: Machines, gone: Mask | None, taken: Ints | int, victims: list[Victim]
    ) -> None:
        self._cell, self._need, self._machine, self._victims = cell, job.need, machine, victims
        places = np.array([place for victim in victims for place in victim.here], np.intp)
        owners = np.array([at for at, victim in enumerate(victims) for _ in victim.here], np.intp)

        def freed(counted: Mask | slice) -> Ints:
            return cell.occupants.held(places[counted], owners[counted], len(victims), job.need)

        room = machine.room() + (0 if gone is None else cell.occupants.held_on(machine.rows, gone, job.need))
        # The task must fit in the real room, and under each claim; a victim may add to only some of these.
        self._layers = [(room - taken, freed(slice(None)))]
        self._layers += [
            (each.room - taken, freed(each.counts(places))) for each in claim_ceilings(cell, job, machine, gone)
        ]

    def cheapest(self, allowance: Allowance) -> VictimSet | None:
        everyone = list(range(len(self._victims)))
        if len(everyone) <= _ALL_SUBSETS_UP_TO:
            return self._best_subset(everyone, allowance)
        for ceiling in sorted({victim.rank for victim in self._victims}):
            pool = self._by_use([at for at in everyone if self._victims[at].rank <= ceiling], allowance)
            if not self._enough(pool):
                continue
            needed = self._pared(pool[: bisect_left(range(len(pool)), True, key=lambda n: self._enough(pool[:n]))])
            if len(needed) > _ALL_SUBSETS_UP_TO:
                return self._choice(needed)
            return self._best_subset(list(dict.fromkeys(needed + pool))[:_ALL_SUBSETS_UP_TO], allowance)
        return None

    def _after(self, sets: Ints, among: list[int]) -> Machines:
        rooms = [room + sets @ freed[among] for room, freed in self._layers]
        copies = self._machine[np.zeros(len(sets), np.intp)]
        return copies.with_room(rooms[0] if len(rooms) == 1 else np.minimum.reduce(rooms))

    def _fit(self, machines: Machines) -> Mask:
        return room_for(self._cell.columns, machines, self._need) > 0

    def _choice(self, chosen: list[int]) -> VictimSet:
        return VictimSet([self._victims[at] for at in chosen], self._after(np.ones((1, len(chosen)), np.int64), chosen))

    def _enough(self, chosen: list[int]) -> bool:
        return bool(self._fit(self._choice(chosen).machine)[0])

    def _best_subset(self, among: list[int], allowance: Allowance) -> VictimSet | None:
        """By the highest priority in it, then its tasks, then their priorities, then their ages."""
        sets, victims = _SUBSETS[: 2 ** len(among), : len(among)], [self._victims[at] for at in among]
        after = self._after(sets, among)
        facts = [(each.rank + 1, len(each.everywhere), -each.newest) for each in victims]
        priority, tasks, age = np.array(facts, np.int64).reshape(-1, 3).T
        order = np.lexsort((sets @ age, sets @ priority, sets @ tasks, (sets * priority).max(axis=1, initial=0)))
        for at in order[self._fit(after).take(order)].tolist():
            chosen = [victim for victim, goes in zip(victims, sets[at].tolist(), strict=True) if goes]
            if allowance.admits(tiers(chosen)):
                return VictimSet(chosen, after[at : at + 1])
        return None

    def _by_use(self, pool: list[int], allowance: Allowance) -> list[int]:
        """First those that free the most of what is missing for each task lost, and no more than the budgets allow."""
        need, now = self._need, self._choice([]).machine
        devices = np.full(now.gpu_free.shape[1], now.share[0] * ((now.gpu_free >= now.share).sum() < need.devices))
        missing = (np.concatenate((need.amounts, devices, need.extras_of(need))) - now.room()[0]).clip(0)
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

    def _pared(self, chosen: list[int]) -> list[int]:
        """Put back whoever is not needed after all, the most important first."""
        spare = self._fit(self._after(1 - np.eye(len(chosen), dtype=np.int64), chosen))
        for at in sorted((at for at, is_spare in zip(chosen, spare, strict=True) if is_spare), reverse=True):
            if self._enough(rest := [each for each in chosen if each != at]):
                chosen = rest
        return chosen
