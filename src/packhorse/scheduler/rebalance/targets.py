"""Where a task could move to, and what each place would do to its job's wishes."""

from collections.abc import Iterator

import numpy as np

from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.job_state import JobState
from packhorse.cell.need import WHOLE_DEVICE, Dimension
from packhorse.model.attempt import Assignment
from packhorse.model.move import Goal
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.rules import HOST, Mode
from packhorse.scheduler.allowance import Allowance
from packhorse.scheduler.domains import count_by, counted_rows
from packhorse.scheduler.policy import Floats
from packhorse.scheduler.preemption import may_preempt
from packhorse.scheduler.ranking import avoidance_counts, preference_weights
from packhorse.scheduler.rebalance.tentative_cell import Target, TentativeCell
from packhorse.scheduler.together import wants_together

_TRIED = 16


def spread_keys(job: JobState) -> list[str]:
    """The most important first."""
    spec, policy = job.spec, job.spec.policy
    named = [step.spread for step in policy if step.spread] if isinstance(policy, tuple) else []
    keys = [HOST] * (spec.spread.host is not Mode.OFF) + [*spec.spread.max_skew, *named, *spec.spread.domains()]
    return list(dict.fromkeys(keys)) if spec.replicas > 1 else []


def best_target(draft: TentativeCell, each: Assignment, goal: Goal) -> Target | None:
    """Free room comes first. To keep production spread and unthrottled, the room of lower priorities will do."""
    job = draft.view(draft.cell.jobs[each.job], without=each)
    if (row := _best_row(draft, job, each, goal, None)) is not None:
        return Target(row, preempts=False)
    plain = job.need.production and not (job.need.devices or job.need.extras)
    if goal in (Goal.HOT, Goal.SPREAD) and plain and may_preempt(draft.cell, job):
        occupants, allowance = draft.cell.occupants, Allowance(draft.cell, job.spec)
        lower = occupants.where(lambda tier: tier.priority < PRODUCTION_PRIORITY and allowance.left(tier) > 0)
        if (row := _best_row(draft, job, each, goal, lower & ~occupants.stopping())) is not None:
            return Target(row, preempts=True)
    return None


def _best_row(draft: TentativeCell, job: JobState, each: Assignment, goal: Goal, gone: Mask | None) -> int | None:
    """Of equals, the fullest, so that later moves need not undo this one."""
    source, columns = draft.cell.row(each), draft.columns
    allowed = (draft.room(job, gone=gone) > 0) & (draft.work > 0 if goal is Goal.EMPTY else True)
    allowed &= columns.free[: len(columns), Dimension.PORTS] >= len(job.spec.ports) if gone is not None else True
    allowed[source] = False
    rows = allowed.nonzero()[0]
    verdict, by_spread, harms = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.bool_), []
    for is_spread, costs in _costs(draft, job, source):
        harms.append(harm := costs.take(rows) - costs[source])
        by_spread |= (verdict == 0) & (harm != 0) & is_spread
        verdict = np.where(verdict == 0, harm, verdict)
    order = np.lexsort((_left_over(draft, rows), *reversed(harms)))
    if goal in (Goal.SPREAD, Goal.EMPTY):  # the other two are worth some harm to the job's wishes
        order = order[((verdict < 0) & by_spread if goal is Goal.SPREAD else verdict <= 0).take(order)]
    tried: list[int] = rows.take(order[:_TRIED]).tolist()
    return next((row for row in tried if _can_bear(draft, row, each, goal)), None)


def _costs(draft: TentativeCell, job: JobState, source: int) -> Iterator[tuple[bool, Ints]]:
    """By machine, in the order that placement ranks them. Each says whether it is about spread."""
    cell, keys, others = draft.cell, spread_keys(job), counted_rows(draft.cell, job)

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


def _left_over(draft: TentativeCell, rows: Rows) -> Floats:
    columns = draft.columns
    sized = columns.free[rows, : Dimension.DISK] / columns.capacity[rows, : Dimension.DISK].clip(1)
    left: Floats = sized.mean(axis=1) + columns.gpu_free[rows].sum(axis=1) / WHOLE_DEVICE
    left[draft.work.take(rows) == 0] += 1000  # a machine that is not in use comes last
    return left


def _can_bear(draft: TentativeCell, row: int, each: Assignment, goal: Goal) -> bool:
    """Whatever the charges say, no move may overload a machine with what its tasks are seen to use.

    A move that could as well be left must not need undoing at the next peak. One that cannot may cost the lower bands.
    """
    draft.effort -= 2
    jobs, use = draft.cell.jobs, draft.peak_use if goal in (Goal.SPREAD, Goal.EMPTY) else draft.use
    outranks = goal is not Goal.EMPTY and jobs[each.job].need.production
    rivals = (other for other in draft.on(row) if jobs[other.job].need.production or not outranks)
    totals = map(sum, zip(*map(use, (each, *rivals)), strict=True))
    return all(map(int.__le__, totals, draft.columns.capacity[row].tolist()))
