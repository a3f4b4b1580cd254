"""Picking: assigns a job's tasks, one by one, to machines that were filtered and scored once."""

import math

import numpy as np

from packhorse.cell.columns import Ints, Rows
from packhorse.cell.compiled import compiled
from packhorse.cell.fit import Machines
from packhorse.model.decision import Ranked
from packhorse.model.plan import Placement
from packhorse.scheduler.allocation import choose_devices, choose_ports
from packhorse.scheduler.domains import DomainRule, without
from packhorse.scheduler.policy import Floats, Policy, Scores, Task
from packhorse.scheduler.ranking import Ranker


@compiled
def _lowest_three(contenders: Rows, costs: Floats) -> tuple[int, int, int]:
    """Return the three contenders with the lowest costs, or -1 where there are fewer. The earlier wins a tie."""
    first = second = third = -1
    for each in contenders:
        if third < 0 or costs[each] < costs[third]:
            if first < 0 or costs[each] < costs[first]:
                first, second, third = each, first, second
            elif second < 0 or costs[each] < costs[second]:
                second, third = each, second
            else:
                third = each
    return first, second, third


class Picker:
    """Picks machines for the tasks of one plan.

    It subtracts each placement from `machines`, `room` and `scores`, so the caller must pass copies. A position is an
    index into those arrays, not a row of the cell.
    """

    def __init__(
        self, task: Task, policy: Policy, machines: Machines, room: Ints, scores: Scores, *, with_ports: bool = True
    ) -> None:
        self._with_ports = with_ports and bool(task.spec.ports)
        self._task = task
        self._policy = policy
        self._machines = machines
        self._room = room
        self._parts, self._device = scores
        # Each machine's total cost. The transpose is for speed: NumPy sums long rows far faster than short ones.
        self._total: Floats = np.add.reduce(self._parts.T.copy())
        if not math.isfinite(np.add.reduce(self._total)):
            raise ValueError("the policy gave a score that is not finite")
        self._amounts = np.array(task.need.amounts)
        self._open: Rows = np.arange(len(machines))  # positions with room left
        self._ranked: dict[int, Ranked] = {}
        self._views: dict[int, Machines] = {}
        self._ports: dict[int, set[int]] = {}
        self._sequence = task.cell.counters.assignment  # continues the cell's count of assignments
        self._stale: int | None = None  # the last position used, which is rescored only if another task follows

    def pick(self, tasks: list[int], rules: list[DomainRule], rankers: list[Ranker]) -> list[Placement]:
        """Place each task in turn on the best machine, and stop when no machine may take another."""
        placements, rows = [], self._machines.rows
        for index in tasks:
            contenders = self._open
            for rule in rules:
                contenders = rule.among(contenders, rows)
            if not (feasible := len(contenders)):
                break
            self._rescore()
            narrowed_to = []
            for ranker in rankers:
                contenders = ranker.best(contenders)
                narrowed_to.append(len(contenders))
            best, *runners_up = _lowest_three(contenders, self._total)[: len(contenders)]
            placements.append(self.place(index, best, runners_up, feasible, tuple(narrowed_to)))
            for rule in rules:
                rule.add(rows.item(best))
            for ranker in rankers:
                ranker.placed(best)
        return placements

    def place(
        self, index: int, position: int, runners_up: list[int], feasible: int = 1, narrowed_to: tuple[int, ...] = ()
    ) -> Placement:
        """Put task `index` on the machine at `position`, choose its GPUs and ports, and subtract what it takes."""
        self._sequence += 1
        ranking = tuple([self._ranked.get(at) or self._rank(at) for at in (position, *runners_up)])
        gpus, ports = self._take_devices(position), self._take_ports(position)
        placement = Placement(index, ranking[0].machine, gpus, ports, feasible, ranking, narrowed_to)
        self._room[position] = room = self._room.item(position) - 1
        if not room:  # the machine is full, so its free amounts and its score will not be read again
            self._open = without(self._open, position)
            return placement
        free = self._machines.free[position]
        free -= self._amounts
        self._machines.last_assignment[position] = self._sequence
        self._machines.tasks.data[position] += 1
        self._stale = position
        return placement

    def _rank(self, position: int) -> Ranked:
        """Build and cache a machine's entry for the decision record. The same few machines are often runners-up."""
        name = self._task.cell.columns.machines[self._machines.rows.item(position)].name
        self._ranked[position] = ranked = Ranked(name, self._parts[position].tolist())
        return ranked

    def _rescore(self) -> None:
        """Ask the policy again about the machine that took the last task. No other machine has changed."""
        if (position := self._stale) is not None:
            if position not in self._views:
                self._views[position] = self._machines[position : position + 1]
            parts, device = self._policy.score(self._views[position], self._task)
            self._parts[position] = parts
            self._total[position] = sum(parts.tolist()[0])
            if self._device is not None and device is not None:
                self._device[position] = device[0]
            self._stale = None
            del self._ranked[position]

    def _take_devices(self, position: int) -> tuple[int, ...]:
        need = self._task.need
        if not need.devices:
            return ()
        free, share = self._machines.gpu_free[position], int(self._machines.share[position])
        if self._device is not None and need.devices == 1:
            chosen: tuple[int, ...] = (int(self._device[position]),)
        else:
            chosen = choose_devices(free.tolist(), need, share)
        for device in chosen:
            free[device] -= share
        return chosen

    def _take_ports(self, position: int) -> tuple[int, ...]:
        spec, cell = self._task.spec, self._task.cell
        if not self._with_ports:
            return ()
        row = self._machines.rows[position]
        if position not in self._ports:
            self._ports[position] = set(cell.columns.ports_taken[row])
        taken, port_range = self._ports[position], cell.columns.machines[row].spec.port_range
        chosen = choose_ports(spec, port_range, taken, cell.counters.salt + self._sequence)
        taken.update(chosen)
        return chosen
