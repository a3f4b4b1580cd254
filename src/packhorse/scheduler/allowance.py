"""Decides who may preempt whom, and how many: by priority, then by each namespace's error rate and budget."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask
from packhorse.cell.fit import UNBOUNDED
from packhorse.cell.occupants import Tier
from packhorse.model.job import JobSpec, Purchase
from packhorse.model.namespace import Protection
from packhorse.model.priority import MAX_PRIORITY, Band


class BudgetLeft(NamedTuple):
    """How many tasks of one tier the namespace's budget and error rate allow to be preempted, by any job."""

    tasks: int  # how many more the budget allows
    window_is_open: bool  # nothing was preempted in the window, so one preemptor may exceed `tasks`
    shielded: bool = False  # the namespace's error rate is too high for any preemption


def takes_back(spec: JobSpec, tier: Tier) -> bool:
    """Return whether this is reserved work evicting spot work, which ignores priorities and spends no budget."""
    return spec.purchase is Purchase.RESERVED and tier.purchase is Purchase.SPOT


def outranks(cell: Cell, spec: JobSpec, tier: Tier) -> bool:
    """Return whether priorities and purchase options let the job preempt tasks of this tier."""
    if tier.purchase is Purchase.RESERVED or tier.priority > spec.priority - cell.settings.preemption_gap:
        return takes_back(spec, tier)
    return not Band.of(tier.priority) is Band.of(spec.priority) is Band.PRODUCTION


def rank(spec: JobSpec, tier: Tier) -> int:
    """Return a tier's place in the order of victims. This is its priority, but reserved work evicts spot work first."""
    return tier.priority + (MAX_PRIORITY + 1) * (spec.purchase is Purchase.RESERVED and not takes_back(spec, tier))


def outranks_any(cell: Cell, spec: JobSpec) -> bool:
    return any(outranks(cell, spec, tier) for tier in cell.occupants.tiers)


def protection(cell: Cell, tier: Tier) -> Protection:
    """Return the budget and error rate limit that protect this tier: its job's own, or else its namespace's."""
    return cell.tenants[tier.namespace].spec.protection(tier.preemption, stateful=tier.stateful)


def budget_left(cell: Cell, tier: Tier, error_rate_percent: float) -> BudgetLeft:
    tenant, terms = cell.tenants[tier.namespace], protection(cell, tier)
    unshielded = tier.purchase is Purchase.SPOT or Band.of(tier.priority) is Band.BEST_EFFORT
    if error_rate_percent > terms.error_rate_percent and not unshielded:
        return BudgetLeft(0, window_is_open=False, shielded=True)
    in_window = tenant.preempted(cell.now_s)
    cap = int(terms.budget_percent * (tenant.running + in_window) / 100 + 1e-9)
    return BudgetLeft(
        max(cap - in_window, 0), bool(terms.budget_percent) and not (in_window or tenant.spec.strict_budget)
    )


class PreemptionAllowance:
    """How many tasks one job may still preempt. It counts the victims of a plan, during which the cell is unchanged."""

    def __init__(self, cell: Cell, spec: JobSpec) -> None:
        self._cell = cell
        self._spec = spec
        self._spent: Counter[str] = Counter()
        self._error_rates: dict[str, float] = {}
        self._budgets: dict[Tier, BudgetLeft] = {}

    def left(self, tier: Tier) -> int:
        """Return how many tasks of this tier the job's next task may preempt."""
        room, spent = self._budget(tier), self._spent[tier.namespace]
        # A gang is one preemptor, however many of its tasks need victims.
        return UNBOUNDED if room.window_is_open and (self._spec.gang or not spent) else max(room.tasks - spent, 0)

    def shielded(self, tier: Tier) -> bool:
        return self._budget(tier).shielded

    def _budget(self, tier: Tier) -> BudgetLeft:
        if tier not in self._budgets:
            self._budgets[tier] = self._before_plan(tier)
        return self._budgets[tier]

    def _before_plan(self, tier: Tier) -> BudgetLeft:
        cell, spec, namespace = self._cell, self._spec, tier.namespace
        if not (spec.preemption.evict_others and outranks(cell, spec, tier)):
            return BudgetLeft(0, window_is_open=False)
        if takes_back(spec, tier):
            return BudgetLeft(UNBOUNDED, window_is_open=True)
        if namespace not in self._error_rates:
            self._error_rates[namespace] = cell.tenants[namespace].error_rate_percent(cell.now_s)
        return budget_left(cell, tier, self._error_rates[namespace])

    def covers_all(self, tier: Tier) -> bool:
        """Return whether the job may preempt any number of this tier's tasks."""
        return self.left(tier) >= max(self._cell.tenants[tier.namespace].running, 1)

    def sure_victims(self) -> Mask:
        """Return the occupants that the job could preempt, however many of them it needed."""
        return self._cell.occupants.where(self.covers_all) & ~self._cell.occupants.stopping()

    def admits(self, victims: Iterable[Tier]) -> bool:
        """Return whether the budgets allow all these victims, given as one tier for each task.

        Jobs in one namespace can have different budgets. The tightest budgets are counted first.
        """
        counted: Counter[str] = Counter()
        paid_for = Counter(tier for tier in victims if not (takes_back(self._spec, tier) and self.left(tier)))
        for left, namespace, tasks in sorted((self.left(t), t.namespace, n) for t, n in paid_for.items()):
            counted[namespace] += tasks
            if counted[namespace] > left:
                return False
        return True

    def spend(self, victims: Iterable[Tier]) -> None:
        self._spent.update(tier.namespace for tier in victims if not takes_back(self._spec, tier))
