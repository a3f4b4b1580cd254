"""Notices when a namespace's budget or error rate allows more preemption than it did, which time alone can do."""

from collections.abc import Iterable
from itertools import chain

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.occupants import Tier
from packhorse.scheduler.allowance import BudgetLeft, headroom


class BudgetWakeup:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._known: dict[Tier, BudgetLeft] = {}

    def has_come(self, parked: Iterable[JobState]) -> bool:
        """Since it was last asked."""
        cell, before = self._cell, self._known
        strained = (each for each in cell.tenants.values() if each.may_be_shielded(cell.now_s))
        rates = {each.spec.name: each.error_rate_percent(cell.now_s) for each in strained}
        # Waiting work is watched too, since it could borrow booked room if only it could be evicted from there.
        borrowers = (Tier.of(job, job.job.version) for job in (parked if cell.booked else ()))
        tiers = dict.fromkeys(chain(cell.occupants.tiers, borrowers) if rates else ())
        self._known = {each: headroom(cell, each, rates[each.namespace]) for each in tiers if each.namespace in rates}
        return any(
            (now.window_is_open or now.tasks > then.tasks)
            if (now := self._known.get(tier))
            else tier.namespace not in rates
            for tier, then in before.items()
            if not then.window_is_open
        )
