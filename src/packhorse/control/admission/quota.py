"""Decides whether a namespace's quota allows a request.

Quota counts what jobs request and not what they use, so a change in a task's use never affects it. A *pool* is one of a
namespace's quotas: that of a priority band, or its reserved room.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.quota_usage import quota_usage, usage_as
from packhorse.cell.tenant import RESERVED, Tenant, pledged, pools
from packhorse.model.decision import Grounds, Shortfall
from packhorse.model.instants import format_instant
from packhorse.model.job import Job, JobSpec, Resources
from packhorse.model.namespace import Quota, Usage
from packhorse.model.priority import Band
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.scheduler.static_filters import eligible

_NOTHING = Quota(0, 0, 0, 0, 0)


class QuotaRequest(NamedTuple):
    """The next version of a job, as it would be recorded, together with the job as it is now."""

    job: Job
    known: JobState | None
    restarts: bool  # none of the present tasks counts as a task of the new version

    def with_fields(self, **fields: Any) -> "QuotaRequest":
        """Return a copy with these fields of the job's record replaced."""
        return self._replace(job=structs.replace(self.job, **fields))


def quota_of(tenant: Tenant, pool: str) -> Quota | None:
    """Return the namespace's quota in this pool, or None if it has no limit there."""
    if pool != RESERVED:
        return tenant.spec.quota.get(Band(pool))
    total = tenant.spec.reserved_total
    return Quota(total.cpu_milli, total.memory_bytes, None, total.gpu_milli)


def used(cell: Cell, tenant: Tenant, pool: str) -> Usage:
    """Return what the namespace's jobs count against this pool. A system job counts once for each eligible machine."""
    total = tenant.usage.get(pool, Usage())
    for job in tenant.system_jobs.values():
        if Band.of(job.spec.priority) == pool:
            total = total.plus(_usage(cell, job))
    return total


def counted_gpu_milli(cell: Cell, resources: Resources) -> int | None:
    """Return the share of a GPU that a request for GPU memory counts as, or None if no conversion is needed.

    The memory counts as a share of the cell's smallest device that has enough of it.
    """
    if not resources.gpu_memory_bytes or resources.gpu_milli >= WHOLE_GPU_MILLI:
        return None
    sizes = np.unique(cell.columns.numbers("device sizes", lambda each: each.spec.gpu_memory_bytes)).tolist()
    device = next((size for size in sizes if size >= resources.gpu_memory_bytes), resources.gpu_memory_bytes)
    return max(resources.gpu_milli, -(-resources.gpu_memory_bytes * WHOLE_GPU_MILLI // device))


def refusals(cell: Cell, requests: list[QuotaRequest], wall_s: float) -> Iterator[tuple[Job, Grounds]]:
    """Yield each job that would exceed a quota, and why.

    The requests are counted together. They are never refused if the namespace would then use no more than before.
    """
    groups: dict[tuple[str, str], list[QuotaRequest]] = {}
    for request in requests:
        spec = request.job.spec
        for pool in pools(spec.priority, spec.purchase):
            groups.setdefault((spec.namespace, pool), []).append(request)
    for (namespace, pool), group in groups.items():
        tenant = cell.tenants[namespace]
        if (quota := quota_of(tenant, pool)) is None:
            continue
        before = others = used(cell, tenant, pool)
        for known in (each.known for each in requests if each.known and each.known.key.namespace == namespace):
            if pool in pools(known.spec.priority, known.spec.purchase):  # its new version takes its place
                others = others.plus(_usage(cell, known), -1)
        for request in group:
            asked = _asked(cell, request)
            # A queued job need only fit once it is alone.
            if request.job.awaiting and request.job.spec.queues_for_quota:
                found = shortfall(pool, quota, asked, Usage(), max(wall_s, quota.valid_from or 0))
            else:
                found, others = shortfall(pool, quota, asked, others, wall_s, before), others.plus(asked)
            if found:
                yield request.job, found


def slot_shortfall(cell: Cell, function: JobSpec, wall_s: float) -> Grounds | None:
    """Return what quota lacks for one more slot of the function, or None if it has room."""
    tenant, asked = cell.tenants[function.namespace], Usage.of_task(function.resources)
    for pool in pools(function.priority, function.purchase):
        if (quota := quota_of(tenant, pool)) and (
            found := shortfall(pool, quota, asked, used(cell, tenant, pool), wall_s)
        ):
            return found
    return None


def allows_fallback(cell: Cell, job: JobState, tasks: Iterable[int]) -> bool:
    """Return whether quota lets these tasks get the last good version, which may request more than the new one."""
    spec, tenant = job.fallback().spec, cell.tenants[job.key.namespace]
    each_task = Usage.of_task(spec.resources)
    has_quota = any(quota_of(tenant, pool) for pool in pools(spec.priority, spec.purchase))
    if not has_quota or (new := Usage.of_task(job.spec.resources)).at_least(each_task) == new:
        return True
    on_it = {each.task for each in job.live() if each.active and each.version not in job.current}.union(tasks)
    for pool in pools(spec.priority, spec.purchase):
        if quota := quota_of(tenant, pool):
            before = used(cell, tenant, pool)
            others, wall_s = before.plus(_usage(cell, job), -1), cell.wall_time(cell.now_s)
            if shortfall(pool, quota, each_task.times(len(on_it)), others, wall_s, before):
                return False
    return True


def why_held_back(cell: Cell, job: JobState, wall_s: float, *, alone: bool = False) -> Grounds | None:
    """Return what quota lacks for a job that waits for it, or None if the job may start.

    With `alone`, count as if it were the namespace's only job. Quota that is pledged to jobs with unmet dependencies
    does not count here, since those jobs may be waiting for this one.
    """
    tenant, asked = cell.tenants[job.key.namespace], _asked(cell, QuotaRequest(job.job, job, restarts=False))
    for pool in pools(job.spec.priority, job.spec.purchase):
        if (quota := quota_of(tenant, pool)) is not None:
            others = Usage() if alone else used(cell, tenant, pool).plus(tenant.usage.get(pledged(pool), Usage()), -1)
            if found := shortfall(pool, quota, asked, others, wall_s):
                return found
    return None


def shortfall(
    pool: str, quota: Quota, asked: Usage, others: Usage, wall_s: float, before: Usage | None = None
) -> Grounds | None:
    """Return the amounts by which `asked` and `others` together exceed the quota, or None if they fit.

    A total that is no more than `before` always fits. Outside its period of validity, a quota allows nothing.
    """
    note = ""
    if not quota.valid_at(wall_s):
        begun = (quota.valid_from or 0) <= wall_s
        verb, edge = ("ended", quota.valid_until) if begun else ("begins", quota.valid_from)
        note = f"{verb} at {format_instant(edge or 0)}"
    amounts = zip(Usage._fields, asked, others, (_NOTHING if note else quota).limits, before or Usage(), strict=True)
    short = tuple(
        Shortfall(name, mine, theirs, limit)
        for name, mine, theirs, limit, earlier in amounts
        if limit is not None and mine and mine + theirs > max(limit, earlier)
    )
    return Grounds(pool=str(pool), shortfalls=short, note=note) if short else None


def _usage(cell: Cell, job: JobState) -> Usage:
    return quota_usage(job, int(eligible(cell, job).sum()) if job.spec.kind.one_per_machine else 0)


def _asked(cell: Cell, request: QuotaRequest) -> Usage:
    job, known, restarts = request
    spec, tasks = job.spec, job.spec.replicas
    if spec.kind.one_per_machine:
        tasks = int(eligible(cell, JobState(job)).sum())
    elif known and not restarts:
        tasks -= sum(task < spec.replicas for task in known.results)
    return usage_as(known or JobState(job), job, tasks, known.current if known and not restarts else ())
