"""Filtering: finds how many of a job's tasks each machine can take, and why the other machines were refused.

Each filter looks at all the machines at once, and yields *bounds*. A bound is an array that gives each machine a task
count, or a mask that admits any number of tasks or none. A machine's room is the minimum over all bounds. `narrow`
applies the bounds in order and charges each refused machine to the first bound that left it no room. Those counts form
the *funnel* that `packhorse why` shows.

To add a filter, write its function, list it in `FILTERS`, and word its refusal in `reasons` and its remedy in `advice`.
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

# The last argument is `gone`: the occupants to treat as having left, if any.
Filter = Callable[[Cell, JobState, Machines, Mask | None], Iterable[FitLimit]]


def _static(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> list[FitLimit]:
    return [FitLimit(each.name, each.room.take(machines.rows), each.detail) for each in static_bounds(cell, job.spec)]


def _volume_machine(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> list[FitLimit]:
    return [FitLimit("volume", machines.rows == cell.machines[job.home].number, job.home)] if job.home else []


def _excluded(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> list[FitLimit]:
    """Refuse the machines on which the job keeps failing while it does well elsewhere."""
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
    """Refuse the machines that are on offer to another scheduler for work of the same or a higher priority.

    System jobs and reserved work ignore offers, and a job may always keep the room that it is vacating.
    """
    spec, free = job.spec, np.ones(len(cell.columns), np.bool_)
    if not spec.kind.one_per_machine and spec.purchase is not Purchase.RESERVED:
        for offer in cell.external.offers.values():
            if offer.scheduler != spec.scheduler and offer.priority >= spec.priority:
                free[cell.machines[offer.machine].number] = False
        free[own_rows(cell, job)] = True
    return FitLimit("offered", free.take(machines.rows))


FILTERS: tuple[Filter, ...] = (_static, _volume_machine, _excluded, affinity_bounds, _resources, _per_machine, _domains)


def _depends_on_own_tasks(spec: JobSpec) -> bool:
    """Return whether placing one of the job's tasks can change where a hard rule allows the next."""
    return has_hard_spread(spec) or spec.together.mode is Mode.REQUIRE or bool(spec.anti_affinity)


def domain_rules(cell: Cell, job: JobState) -> list[DomainRule]:
    """Return the hard rules that must be checked again after each placement."""
    if job.home or not _depends_on_own_tasks(job.spec):
        return []
    return [*spread_rules(cell, job), *own_anti_affinity(cell, job), *one_domain(cell, job)]


def equivalence_class(job: JobState) -> Hashable:
    """Return a key that is equal for jobs that pass the same filters and may preempt or borrow the same room.

    A job whose result depends on its own state, such as where its tasks or volumes are, gets a class to itself.
    """
    spec = job.spec
    if spec.kind.one_per_machine or spec.volumes or spec.affinity or has_hard_spread(spec):
        return job.key
    if spec.together.mode is Mode.REQUIRE or (spec.anti_affinity and (job.live_count or spec.gang)):
        return job.key
    if job.job.excluded or job.scheduling.on_fallback or (spec.gang and job.assignments) or job.live_count > job.active:
        return job.key
    rights = spec.priority, spec.purchase, spec.preemption, spec.stateful, spec.longest_stay_s(), spec.scheduler
    labels = tuple(spec.labels.items()), tuple(str(rule) for rule in spec.anti_affinity if rule.weight is None)
    return job.need, rules_key(spec), rights, spec.replicas if spec.gang else 1, labels


def all_bounds(cell: Cell, job: JobState, machines: Machines, gone: Mask | None = None) -> list[FitLimit]:
    """Run every filter. The caller must already have added the room of the occupants in `gone` to `machines`."""
    found = [bound for run_filter in FILTERS for bound in run_filter(cell, job, machines, gone)]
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
    """Return how many of the job's tasks each machine has room for, and which filters refused the others.

    Pass `whole` if `machines` consists of whole domains, which makes it possible to check that a domain could hold all
    the tasks of a job that must stay together. The bounds named in `first` are applied before the others.
    """
    room, left = filled(len(machines), UNBOUNDED), len(machines)
    steps: list[tuple[FitLimit, int, Ints, Ints]] = []  # a bound, the machines it removed, the room before and after
    found, together = all_bounds(cell, job, machines, gone), job.spec.together
    if whole and together.mode is Mode.REQUIRE and not (job.home or len(counted_rows(cell, job))):
        roomy = could_hold_all(cell, job, machines.rows, reduce(_apply_bound, found, room))
        found.append(FitLimit("together_room", roomy, together.within))
    for bound in sorted(found, key=lambda bound: bound.name not in first) if first else found:
        before, room = room, _apply_bound(room, bound)
        if removed := left - int(np.count_nonzero(room)):
            left -= removed
            steps.append((bound, removed, before, room))
    # The closest miss is reported only when no machine fits, so do not pay to find it otherwise.
    if left:
        return room, tuple([Refusal(bound.name, removed, bound.detail, bound.needs) for bound, removed, _, _ in steps])
    return room, tuple([_refusal(cell, machines, *step) for step in steps])


def funnel_of(cell: Cell, examined: int, refusals: tuple[Refusal, ...]) -> Funnel:
    """Build a funnel that leaves out the machines that were removed from the cell, which still have rows."""
    machines = len(cell.columns)
    if refusals and refusals[0].filter == REMOVED:
        removed = int(np.count_nonzero(cell.columns.removed))
        return Funnel(machines - removed, examined - refusals[0].removed, refusals[1:])
    return Funnel(machines, examined, refusals)


def _apply_bound(room: Ints, bound: FitLimit) -> Ints:
    return room * bound.room if bound.room.dtype.kind == "b" else np.minimum(room, np.maximum(bound.room, 0))


def _refusal(cell: Cell, machines: Machines, bound: FitLimit, removed: int, before: Ints, after: Ints) -> Refusal:
    """Describe one bound's refusals. For a resource, name the refused machine that has the most of it free."""
    if bound.offered is None:
        return Refusal(bound.name, removed, bound.detail, bound.needs)
    refused = np.flatnonzero((before > 0) & (after == 0))
    closest = refused[bound.offered.take(refused).argmax()]
    on = cell.columns.machines[machines.rows[closest]].name
    return Refusal(bound.name, removed, bound.detail, bound.needs, max(0, int(bound.offered[closest])), on)
