"""What each machine last reported. It is never stored, and steers no placement."""

from collections.abc import Iterable
from operator import add, sub
from typing import NamedTuple

from packhorse.model.attempt import Assignment
from packhorse.model.job import JobKey
from packhorse.model.sizing import CpuMemory
from packhorse.model.usage import Use


class Totals(NamedTuple):
    cpu_milli: int = 0
    wanted_milli: int = 0
    memory_bytes: int = 0


class RecentUse:
    def __init__(self) -> None:
        self.by_job: dict[JobKey, CpuMemory] = {}  # what a task of it wants, on average
        self._uses: dict[str, dict[int, Use]] = {}
        self._totals: dict[str, Totals] = {}
        self._sum = Totals()

    def put(self, machine: str, uses: list[Use]) -> None:
        self._uses[machine] = {each.assignment: each for each in uses}
        amounts = ((each.cpu_milli, each.wanted_milli, each.memory_bytes) for each in uses)
        before, now = self.on(machine), Totals(*map(sum, zip(*amounts, strict=True)))
        self._totals[machine], self._sum = now, Totals(*map(add, self._sum, map(sub, now, before)))

    def of(self, assignment: Assignment) -> Use | None:
        return self._uses.get(assignment.machine, {}).get(assignment.id)

    def on(self, machine: str) -> Totals:
        """It counts tasks that have ended since, until a machine that still has others reports again."""
        return self._totals.get(machine) or Totals()

    def on_all_but(self, machines: Iterable[str]) -> Totals:
        left = self._sum
        for each in filter(None, map(self._totals.get, machines)):
            left = Totals(*map(sub, left, each))
        return left
