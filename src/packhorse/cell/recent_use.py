"""Holds the latest usage report of each machine. It is never stored, and steers no placement."""

from collections.abc import Iterable
from operator import add, sub
from typing import NamedTuple

from packhorse.model.attempt import Assignment
from packhorse.model.job import JobKey
from packhorse.model.sizing import CpuMemory
from packhorse.model.usage import Use


class Totals(NamedTuple):
    """Measured use, summed over some attempts."""

    cpu_milli: int = 0
    wanted_milli: int = 0
    memory_bytes: int = 0


class RecentUse:
    """What each attempt used according to its machine's last report, with totals for machines and the cell."""

    def __init__(self) -> None:
        self.by_job: dict[JobKey, CpuMemory] = {}  # what one task of each job wants, on average
        self._uses: dict[str, dict[int, Use]] = {}  # by machine and assignment id
        self._totals: dict[str, Totals] = {}
        self._sum = Totals()

    def put(self, machine: str, uses: list[Use]) -> None:
        self._uses[machine] = {each.assignment: each for each in uses}
        amounts = [(each.cpu_milli, each.wanted_milli, each.memory_bytes) for each in uses]
        before, now = self.on(machine), Totals(*map(sum, zip(*amounts, strict=True)))
        self._totals[machine] = now
        self._sum = Totals(*map(add, self._sum, map(sub, now, before)))

    def of(self, assignment: Assignment) -> Use | None:
        return self._uses.get(assignment.machine, {}).get(assignment.id)

    def on(self, machine: str) -> Totals:
        """Return a machine's totals.

        They include tasks that have ended since the report, until a machine that still has other tasks reports again.
        """
        return self._totals.get(machine) or Totals()

    def on_all_but(self, machines: Iterable[str]) -> Totals:
        """Return the totals of the whole cell without these machines."""
        left = self._sum
        for totals in filter(None, map(self._totals.get, machines)):
            left = Totals(*map(sub, left, totals))
        return left
