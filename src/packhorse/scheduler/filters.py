"""Filtering: which machines may take a task, how many each, and what removed the others.

A filter yields bounds. To add one, write the function, list it below, and word its refusal in `reasons`.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from functools import reduce

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask
from packhorse.cell.fit import UNBOUNDED, FitLimit, Machines, bounds, filled, room_for
from packhorse.cell.job_state import JobState
from packhorse.model.decision import Funnel, Refusal
from packhorse.model.job import JobSpec, Purchase
from packhorse.model.rules import Mode
from packhorse.scheduler.affinity import affinity_bounds, own_anti_affinity
from packhorse.scheduler.claims import own_rows, under_claims
from packhorse.scheduler.domains import DomainRule, counted_rows
from packhorse.scheduler.headroom import headroom_bounds
from packhorse.scheduler.spread import has_hard_spread, per_machine, spread_rules
from packhorse.scheduler.static_filters import REMOVED, rules_key, static_bounds
from packhorse.scheduler.together import could_hold_all, one_domain

# The mask, if there is one, is of occupants that count as gone.
Filter = Callable[[Cell, JobState, Machines, Mask | None], Iterable[FitLimit]]


def _standing(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> list[FitLimit]:
    return [FitLimit(each.name, each.room.take(machines.rows), each.detail) for each in static_bounds(cell, job.spec)]


def _home(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> list[FitLimit]:
    return [FitLimit("volume", machines.rows == cell.machines[job.home].number, job.home)] if job.home else []


def _barred(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> list[FitLimit]:
    rows = [cell.machines[name].number for name in job.job.excluded]
    return [FitLimit("barred", ~np.isin(machines.rows, rows))] if rows else []


def _per_machine(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[FitLimit]:
    return per_machine(cell, job, machines)


def _resources(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[FitLimit]:
    return bounds(cell.columns, machines, job.need)


def _domains(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[FitLimit]:
    for rule in domain_rules(cell, job):
        has_domain = rule.has_domain(machines.rows)
        if needs_one := rule.name in ("max_skew", "together"):
            yield FitLimit("no_domain", has_domain, rule.detail)
        allowed = rule.allows(machines.rows)
        yield FitLimit(rule.name, allowed | ~has_domain if needs_one else allowed, rule.detail)


def _unoffered(cell: Cell, job: JobState, machines: Machines) -> FitLimit:
    spec, free = job.spec, np.ones(len(cell.columns), np.bool_)
    if not spec.kind.one_per_machine and spec.purchase is not Purchase.RESERVED:
        for offer in cell.external.offers.values():
            if offer.scheduler != spec.scheduler and offer.priority >= spec.priority:
                free[cell.machines[offer.machine].number] = False
        free[own_rows(cell, job)] = True
    return FitLimit("offered", free.take(machines.rows))


FILTERS: tuple[Filter, ...] = (_standing, _home, _barred, affinity_bounds, _resources, _per_machine, _domains)


def _minds_own_tasks(spec: JobSpec) -> bool:
    return has_hard_spread(spec) or spec.together.mode is Mode.REQUIRE or bool(spec.anti_affinity)


def domain_rules(cell: Cell, job: JobState) -> list[DomainRule]:
    """The hard rules that must be checked again after each placement."""
    if job.home or not _minds_own_tasks(job.spec):
        return []
    return [*spread_rules(cell, job), *own_anti_affinity(cell, job), *one_domain(cell, job)]


def equivalence_class(job: JobState) -> Hashable:
    """Jobs with equal keys pass and fail every filter alike, and have the same right to others' room."""
    spec = job.spec
    if spec.kind.one_per_machine or spec.volumes or spec.affinity or _minds_own_tasks(spec):
        return job.key
    if job.job.excluded or job.scheduling.on_fallback or (spec.gang and job.assignments) or job.live_count > job.active:
        return job.key
    rights = spec.priority, spec.purchase, spec.preemption, spec.stateful, spec.longest_stay_s(), spec.scheduler
    return job.need, rules_key(spec), rights, spec.replicas if spec.gang else 1, *spec.labels.items()


def all_bounds(cell: Cell, job: JobState, machines: Machines, gone: Mask | None = None) -> list[FitLimit]:
    """`machines` are as they would be without the occupants in `gone`."""
    found = [bound for each in FILTERS for bound in each(cell, job, machines, gone)]
    if cell.columns.profiled_tasks or job.need.profiles:
        found += headroom_bounds(cell, job, machines, gone)
    for name, left in under_claims(cell, job, machines, gone) if cell.booked or cell.reserving else ():
        found.append(FitLimit(name, room_for(cell.columns, left, job.need)))
    if cell.external.offers:
        found.append(_unoffered(cell, job, machines))
    return found


def narrow(
    cell: Cell,
    job: JobState,
    machines: Machines,
    gone: Mask | None = None,
    *,
    whole: bool = False,
    first: Collection[str] = (),
) -> tuple[Ints, tuple[Refusal, ...]]:
    """How many of the job's tasks each machine has room for, and what refused those with none.

    `whole` says that the machines come in whole domains, so it can be seen which could hold all the tasks.
    The bounds named in `first` are applied before the others.
    """
    room, left = filled(len(machines), UNBOUNDED), len(machines)
    steps: list[tuple[FitLimit, int, Ints, Ints]] = []
    found, together = all_bounds(cell, job, machines, gone), job.spec.together
    if whole and together.mode is Mode.REQUIRE and not (job.home or len(counted_rows(cell, job))):
        roomy = could_hold_all(cell, job, machines.rows, reduce(_limited, found, room))
        found.append(FitLimit("together_room", roomy, together.within))
    for bound in sorted(found, key=lambda bound: bound.name not in first) if first else found:
        before, room = room, _limited(room, bound)
        if removed := left - int(np.count_nonzero(room)):
            left -= removed
            steps.append((bound, removed, before, room))
    if left:  # what the others came closest to offering matters only when there is no room at all
        return room, tuple([Refusal(bound.name, removed, bound.detail, bound.needs) for bound, removed, _, _ in steps])
    return room, tuple([_refusal(cell, machines, *step) for step in steps])


def funnel_of(cell: Cell, examined: int, refusals: tuple[Refusal, ...]) -> Funnel:
    """Machines that were removed keep their rows, but are no part of any story."""
    machines = len(cell.columns)
    if refusals and refusals[0].filter == REMOVED:
        removed = int(np.count_nonzero(cell.columns.removed))
        return Funnel(machines - removed, examined - refusals[0].removed, refusals[1:])
    return Funnel(machines, examined, refusals)


def _limited(room: Ints, bound: FitLimit) -> Ints:
    return room * bound.room if bound.room.dtype.kind == "b" else np.minimum(room, np.maximum(bound.room, 0))


def _refusal(cell: Cell, machines: Machines, bound: FitLimit, removed: int, before: Ints, after: Ints) -> Refusal:
    if bound.offered is None:
        return Refusal(bound.name, removed, bound.detail, bound.needs)
    refused = np.flatnonzero((before > 0) & (after == 0))
    closest = refused[bound.offered.take(refused).argmax()]
    on = cell.columns.machines[machines.rows[closest]].name
    return Refusal(bound.name, removed, bound.detail, bound.needs, max(0, int(bound.offered[closest])), on)
