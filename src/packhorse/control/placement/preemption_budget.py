"""Follows preemption budgets through time: wakes jobs when a budget eases, and keeps its window across a failover."""

from collections.abc import Iterable
from itertools import chain

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.occupants import Tier
from packhorse.control.transaction.clock import CLOCK_STEP_S
from packhorse.control.transaction.context import RuleContext
from packhorse.model.change import ClockStepped
from packhorse.scheduler.allowance import BudgetLeft, budget_left


class BudgetWakeup:
    """Detects that a preemption budget has eased, by comparing what is left of each with the last look."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._known: dict[Tier, BudgetLeft] = {}

    def has_eased(self, parked: Iterable[JobState]) -> bool:
        """Return whether any budget allows more preemption than it did at the last call."""
        cell, before = self._cell, self._known
        shielded = (each for each in cell.tenants.values() if each.may_be_shielded(cell.now_s))
        rates = {each.spec.name: each.error_rate_percent(cell.now_s) for each in shielded}
        # Waiting work is watched too, since it could borrow booked room if only it could be evicted from there.
        borrowers = (Tier.of(job, job.job.version) for job in (parked if cell.booked else ()))
        tiers = dict.fromkeys(chain(cell.occupants.tiers, borrowers) if rates else ())
        self._known = {
            each: budget_left(cell, each, rates[each.namespace]) for each in tiers if each.namespace in rates
        }
        return any(
            (now.window_is_open or now.tasks > then.tasks)
            if (now := self._known.get(tier))
            else tier.namespace not in rates
            for tier, then in before.items()
            if not then.window_is_open
        )


def resume(ctx: RuleContext) -> None:
    """Extend each eviction that still counted at the last commit by the time without a leader.

    A failover then does not reopen a budget's window early.
    """
    cell, last_commit_s = ctx.cell, ctx.cell.counters.time_s
    if (unwatched_s := cell.now_s - last_commit_s - CLOCK_STEP_S) > 0:
        for eviction in [each for tenant in cell.tenants.values() for each in tenant.evictions]:
            if eviction.expires_s >= last_commit_s:
                ctx.log.record(structs.replace(eviction, expires_s=eviction.expires_s + unwatched_s))


class WindowClock:
    """Commits the time every few seconds while any eviction counts, so that `resume` knows when the leader stopped."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._looked_s = self._cell.now_s

    def tick(self) -> None:
        cell, since_s = self._cell, self._looked_s
        if cell.now_s - since_s >= CLOCK_STEP_S:
            self._looked_s = cell.now_s
            if any(tenant.preempted(since_s) for tenant in cell.tenants.values()):
                self._ctx.log.record(ClockStepped())
