"""Chooses the machine to which a task should move, by the effect on its job's soft rules."""

from collections.abc import Callable, Iterator

import numpy as np

from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.need import WHOLE_DEVICE, Dimension
from packhorse.model.attempt import Assignment
from packhorse.model.move import Goal
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.rules import HOST, Mode
from packhorse.scheduler.allowance import PreemptionAllowance
from packhorse.scheduler.domains import count_by, counted_rows
from packhorse.scheduler.growth import keeps_room_to_grow, limits_growth
from packhorse.scheduler.levelling import rise_and_overcommit
from packhorse.scheduler.policy import Floats
from packhorse.scheduler.preemption import may_preempt
from packhorse.scheduler.ranking import avoidance_counts, preference_weights
from packhorse.scheduler.rebalance.tentative_cell import Target, TentativeCell
from packhorse.scheduler.together import wants_together

_TRIED = 16
_LAST = 1000.0  # a cost that puts empty machines after those in use, and risky ones after both

Choose = Callable[[Rows], int | None]


def spread_keys(job: JobState) -> list[str]:
    """Return the attributes over which the job spreads, most important first."""
    spec, policy = job.spec, job.spec.policy
    named = [step.spread for step in policy if step.spread] if isinstance(policy, tuple) else []
    keys = [HOST] * (spec.spread.host is not Mode.OFF) + [*spec.spread.max_skew, *named, *spec.spread.domains()]
    return list(dict.fromkeys(keys)) if spec.replicas > 1 else []


def best_target(
    tentative: TentativeCell,
    assignment: Assignment,
    goal: Goal,
    choose: Choose | None = None,
    *,
    uses_headroom: bool = False,
) -> Target | None:
    """Return the best machine to move a task to, or None.

    `choose` picks among the best few, which are in order. By default, it takes the first that can bear the task.
    Free room comes first. To repair spread or relieve a hot machine, production may also preempt lower bands,
    but not a gang.
    """
    job = tentative.view(tentative.cell.jobs[assignment.job], without=assignment)
    job = job.using_headroom() if uses_headroom else job
    choose = choose or (
        lambda rows: next((row for row in rows.tolist() if _can_bear(tentative, row, assignment, goal)), None)
    )
    if len(rows := _best_rows(tentative, job, assignment, goal, None)) and (row := choose(rows)) is not None:
        return Target(row, preempts=False, uses_headroom=uses_headroom)
    plain = job.need.production and not (job.need.devices or job.need.extras)
    if goal in (Goal.HOT, Goal.SPREAD) and plain and tentative.scope.is_urgent and may_preempt(tentative.cell, job):
        occupants, allowance = tentative.cell.occupants, PreemptionAllowance(tentative.cell, job.spec)
        lower = occupants.where(
            lambda tier: tier.priority < PRODUCTION_PRIORITY and tier.evicts == 1 and allowance.left(tier) > 0
        )
        rows = _best_rows(tentative, job, assignment, goal, lower & ~occupants.stopping()) if lower.any() else rows[:0]
        if len(rows) and (row := choose(rows)) is not None:
            return Target(row, preempts=True, uses_headroom=uses_headroom)
    return None


def _best_rows(tentative: TentativeCell, job: JobState, assignment: Assignment, goal: Goal, gone: Mask | None) -> Rows:
    """Return the few machines with room that suit the soft rules best, the best first."""
    source, columns = tentative.cell.row(assignment), tentative.columns
    allowed = (tentative.room(job, gone=gone) > 0) & (columns.tasks[: len(columns)] > 0 if goal is Goal.EMPTY else True)
    allowed &= columns.free[: len(columns), Dimension.PORTS] >= len(job.spec.ports) if gone is not None else True
    allowed &= True if tentative.scope.targets is None else tentative.scope.targets
    allowed[source] = False
    rows = allowed.nonzero()[0]
    costs_there, is_risky = _packing_costs(tentative, job, rows, goal)
    # `harms` holds the change in each soft rule's cost, for each candidate. A candidate's `verdict` is its first change
    # that is not zero, and `by_spread` says whether that change is in a spread rule.
    verdict, by_spread, harms = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.bool_), []
    for is_spread, costs in _costs(tentative, job, source):
        harms.append(harm := costs.take(rows) - costs[source])
        by_spread |= (verdict == 0) & (harm != 0) & is_spread
        verdict = np.where(verdict == 0, harm, verdict)
    order = np.lexsort((costs_there, *reversed(harms)))
    # A move for spread must improve spread, and a move to empty a machine must do no harm. Neither may put its
    # target at risk. The other two goals are worth some harm if they are urgent.
    if goal in (Goal.SPREAD, Goal.EMPTY) or not tentative.scope.is_urgent:
        order = order[(((verdict < 0) & by_spread if goal is Goal.SPREAD else verdict <= 0) & ~is_risky).take(order)]
    return rows.take(order[:_TRIED])


def _costs(tentative: TentativeCell, job: JobState, source: int) -> Iterator[tuple[bool, Ints]]:
    """Yield each soft rule's cost for every machine, in the engine's order, with whether it is a spread rule."""
    cell, keys, others = tentative.cell, spread_keys(job), counted_rows(tentative.cell, job)

    def crowding(key: str) -> Ints:
        domains = cell.columns.domains(key)
        counts = count_by(domains.codes, len(domains.values), others)
        counts[0] = max(counts[0], counts[domains.codes[source]])  # lacking the attribute is no gain
        return counts.take(domains.codes)

    if HOST in keys:
        yield True, crowding(HOST)
    if (reasons := avoidance_counts(cell, job)) is not None:
        yield False, reasons
    if (weights := preference_weights(cell, job)) is not None:
        yield False, -weights
    if wants_together(cell, job):
        yield False, -crowding(job.spec.together.within)
    yield from ((True, crowding(key)) for key in keys if key != HOST)


def _packing_costs(tentative: TentativeCell, job: JobState, rows: Rows, goal: Goal) -> tuple[Floats, Mask]:
    """Return a cost for each machine, and whether the task would overcommit it, or limit its room to grow.

    Measured production is levelled, as it is when it is first placed, and so is any task that leaves a hot machine.
    Other tasks go to the fullest machine, so that the move is likely to last.
    """
    columns, need = tentative.columns, job.need
    sized = columns.free[rows, : Dimension.DISK] / columns.capacity[rows, : Dimension.DISK].clip(1)
    costs: Floats = sized.mean(axis=1) + columns.gpu_free[rows].sum(axis=1) / WHOLE_DEVICE
    is_risky = np.zeros(len(rows), np.bool_)
    if goal is Goal.HOT:
        costs = 1 - sized.min(axis=1)
    if need.production and columns.profiled_tasks:
        rises, is_risky = rise_and_overcommit(columns, rows, need, np.zeros(len(rows), np.int64))
        costs = rises + costs * (goal is Goal.HOT) if need.profiles and not need.devices else costs
    is_for_others = goal is Goal.EMPTY or (goal is Goal.BLOCKED and not tentative.scope.is_urgent)
    if need.production and (is_for_others or keeps_room_to_grow(columns, need)):
        is_risky |= limits_growth(columns, Machines.of(columns, rows, need), need)
    return costs + _LAST * ((columns.tasks.take(rows) == 0) + 2 * is_risky), is_risky


def _can_bear(tentative: TentativeCell, row: int, assignment: Assignment, goal: Goal) -> bool:
    """Return whether the machine can carry the observed use of its tasks plus this one, whatever the charges say.

    An optional move is checked against peak use, so that the next peak does not undo it. A production task may squeeze
    the lower bands, unless it moves only to empty a machine.
    """
    tentative.effort -= 2
    jobs, use = tentative.cell.jobs, tentative.peak_use if goal in (Goal.SPREAD, Goal.EMPTY) else tentative.use
    outranks = goal is not Goal.EMPTY and jobs[assignment.job].need.production
    neighbours = (other for other in tentative.on(row) if jobs[other.job].need.production or not outranks)
    totals = map(sum, zip(*map(use, (assignment, *neighbours)), strict=True))
    return all(map(int.__le__, totals, tentative.columns.capacity[row].tolist()))
