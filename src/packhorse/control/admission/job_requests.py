"""Admits or refuses requests to submit, scale, restart, stop and remove jobs.

Each request is checked in full before anything changes.
"""

from collections import ChainMap
from collections.abc import Collection

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.occupants import Tier
from packhorse.control.admission import quota
from packhorse.control.admission.backlog import check_queue_has_room
from packhorse.control.admission.dependencies import check_dependencies
from packhorse.control.admission.grants import check_permitted, with_defaults
from packhorse.control.admission.infeasible import check_feasible
from packhorse.control.admission.routes import check_routes, without_moved_routes
from packhorse.control.admission.secrets import check_may_put, check_secrets, record_secret
from packhorse.control.admission.versions import gaps, has_a_run_under_way, next_version, starts_over
from packhorse.control.decision_text import shortfall_text
from packhorse.control.storage.image_pins import with_pins_in_use
from packhorse.control.storage.volumes import attach_waiting, check_volumes_are_kept
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import End
from packhorse.model.change import JobRemoved
from packhorse.model.decision import Outcome
from packhorse.model.event import RefusedError, Remove, Restart, Scale, Stop, Submit
from packhorse.model.job import MAX_GANG, MAX_REPLICAS, Awaiting, CronState, JobSpec
from packhorse.model.rollout import Reversion
from packhorse.model.secret import Secret

MAX_TASKS_PER_REQUEST = 1_000_000
_REFUSALS_SHOWN = 10
_FAILURES_KEPT = 20


def submit(ctx: RuleContext, request: Submit, policies: Collection[str]) -> None:
    """Admit all of the request's jobs and secrets, or none. A job that is unchanged gets no new version."""
    cell = ctx.cell
    if (tasks := sum(spec.replicas for spec in request.specs)) > MAX_TASKS_PER_REQUEST:
        raise RefusedError(f"{tasks:,} tasks in one request is over the limit of {MAX_TASKS_PER_REQUEST:,}")
    given = check_may_put(cell, request.secrets)
    asked = (_asked_for(ctx, spec, request, policies, given.get(spec.namespace)) for spec in request.specs)
    requests = [each for each in asked if each is not None]
    check_dependencies(cell, [each.job.next_run or each.job.spec for each in requests])
    check_routes(cell, [each.job.spec for each in requests])
    check_queue_has_room(cell, requests)
    check_feasible(ctx, [each.job for each in requests])
    _admit(ctx, requests)
    for secret in request.secrets:
        record_secret(ctx, secret)


def _asked_for(
    ctx: RuleContext, written: JobSpec, request: Submit, policies: Collection[str], given: dict[str, Secret] | None
) -> quota.QuotaRequest | None:
    """Check one of the request's jobs, and return its next version, or None if the job is already as asked."""
    cell = ctx.cell
    spec, known = with_defaults(cell.tenant(written.namespace).spec, written), cell.jobs.get(written.key)
    if isinstance(spec.policy, str) and spec.policy not in policies:
        raise RefusedError(f"{spec.key}: this cell has no policy {spec.policy}; it has {', '.join(policies)}")
    if known:
        _check_may_become(known, spec)
    if known and spec.schedule and not request.again and _would_disturb_a_run(known, spec):
        if known.job.next_run and _means_the_same(known, spec, known.job.next_run):
            return None
        _check_allowed(cell, spec, given)
        return _from_the_next_run(ctx, known, spec)
    afresh = known is None or request.again or starts_over(known, spec)
    if known and not afresh:
        spec = _with_pins(known, spec)
        ends_a_trial = request.is_rollback and known.job.rollout
        if _means_the_same(known, spec, known.spec) and not (ends_a_trial or known.job.next_run):
            return None
    _check_allowed(cell, spec, given)
    return next_version(
        ctx,
        known,
        spec,
        afresh=afresh,
        again=request.again,
        canaries=request.with_canaries,
        going_back=request.is_rollback,
    )


def _means_the_same(known: JobState, asked: JobSpec, stored: JobSpec) -> bool:
    """Return whether the specs are equal, apart from a surge of 1 that is now left to a default that comes to 1."""
    tasks = known.active if asked.kind.one_per_machine else asked.replicas
    comes_to_one = asked.update.max_surge is None and (asked.kind.runs_to_completion or asked.update.surge(tasks) == 1)
    if comes_to_one and stored.update.max_surge == 1:
        return structs.replace(asked, update=structs.replace(asked.update, max_surge=1)) == stored
    return asked == stored


def _with_pins(known: JobState, spec: JobSpec) -> JobSpec:
    return with_pins_in_use(known, spec) if spec.image and not spec.pins else spec


def _would_disturb_a_run(known: JobState, spec: JobSpec) -> bool:
    """Return whether an edit of a scheduled job must wait for the next run.

    Once one edit waits, later edits wait too, even between runs, so that the last run's result is kept.
    """
    if not known.spec.schedule or known.job.stopped or not (known.job.next_run or has_a_run_under_way(known)):
        return False
    return starts_over(known, spec) or not _with_pins(known, spec).runs_like(known.spec)


def _from_the_next_run(ctx: RuleContext, known: JobState, spec: JobSpec) -> quota.QuotaRequest:
    """Return a version that keeps `spec` for the next run.

    Only the schedule, and the limits that become more generous, change at once. A stricter limit may suit only the new
    program.
    """
    current = known.spec
    max_runtime_s = current.max_runtime_s and spec.max_runtime_s and max(current.max_runtime_s, spec.max_runtime_s)
    retries = spec.retries if (spec.retries or 0) > (current.retries or 0) else current.retries
    current = structs.replace(current, schedule=spec.schedule, max_runtime_s=max_runtime_s, retries=retries)
    request = next_version(ctx, known, current, afresh=False)
    return request.with_fields(next_run=spec)


def _check_may_become(known: JobState, spec: JobSpec) -> None:
    """Refuse a change that the existing job cannot undergo."""
    if known.spec.kind is not spec.kind and not _at_rest(known):
        raise RefusedError(
            f"{spec.key} is a {known.spec.kind} job and cannot become a {spec.kind} job while it runs; "
            "stop it first, or use another name"
        )
    check_volumes_are_kept(known, spec)
    check_hosting(known, spec)


def _check_allowed(cell: Cell, spec: JobSpec, given: dict[str, Secret] | None = None) -> None:
    tenant = cell.tenants[spec.namespace]
    check_permitted(tenant.spec, spec)
    check_secrets(ChainMap(given or {}, tenant.secrets), spec)


def check_hosting(known: JobState, spec: JobSpec) -> None:
    """Refuse to turn a function, a group of VMs or an ordinary job into another sort, or to disturb VMs or slots."""
    if (was := _sort_of(known.spec)) != _sort_of(spec):
        if known.assignments or not _at_rest(known):
            raise RefusedError(f"{spec.key} is {was}; use another name, or stop and remove it first")
    elif spec.vm and known.live_count and (known.job.stopped or not spec.runs_like(known.spec)):
        raise RefusedError(f"{spec.key} has VMs, which this would replace; release them, or use another name")
    elif spec.slots and known.live_count and _rank_of(known.spec) != _rank_of(spec):
        raise RefusedError(
            f"{spec.key} has slots of another priority, purchase or preemption; let them end, or use another name"
        )


def _rank_of(spec: JobSpec) -> object:
    """Return the fields that hold for all of a job's tasks, whatever their version."""
    return spec.priority, spec.purchase, spec.preemption


def _sort_of(spec: JobSpec) -> str:
    return "a group of VMs" if spec.vm else "a function" if spec.slots else "a job that agents run"


def scale(ctx: RuleContext, request: Scale) -> None:
    job = ctx.cell.job(request.job)
    if job.spec.slots:
        raise RefusedError(f"{job.key} is a function; lease or release its slots instead")
    if job.spec.vm:
        raise RefusedError(f"{job.key} is a group of VMs; ask for it again with more replicas, or release some")
    if job.spec.kind.one_per_machine:
        raise RefusedError(f"{job.key} is a system job: it runs once on each eligible machine and cannot be scaled")
    if job.job.stopped:
        raise RefusedError(f"{job.key} is stopped; run its file again to start it")
    most = MAX_GANG if job.spec.gang else MAX_REPLICAS
    if not 0 <= request.replicas <= most:
        raise RefusedError(f"replicas must be between 0 and {most:,}")
    spec = structs.replace(job.spec, replicas=request.replicas)
    next_run = job.job.next_run and structs.replace(job.job.next_run, replicas=request.replicas)
    if spec.replicas < job.spec.replicas and job.complete:  # a completed job keeps its result
        if spec.schedule:
            _admit(ctx, [_from_the_next_run(ctx, job, next_run or spec)])
        return
    if spec.replicas > job.spec.replicas:
        _check_allowed(ctx.cell, spec)
    elif failed := [task for task, end in job.results.items() if task >= spec.replicas and end is not End.SUCCEEDED]:
        raise RefusedError(f"task {min(failed)} of {job.key} has failed, which this would hide; stop the job instead")
    if spec.replicas != job.spec.replicas:
        requests = [next_version(ctx, job, spec, afresh=spec.gang).with_fields(next_run=next_run)]
        check_queue_has_room(ctx.cell, requests)
        if spec.replicas > job.spec.replicas:
            check_feasible(ctx, [requests[0].job])
        _admit(ctx, requests)


def restart(ctx: RuleContext, request: Restart) -> None:
    """Replace every task with one of the same spec and images, on trial like any update."""
    job = ctx.cell.job(request.job)
    if job.spec.kind.runs_to_completion or job.spec.placed_only:
        raise RefusedError(f"{job.key} is not a service or a system job that agents run; use `packhorse run --again`")
    if job.job.stopped:
        raise RefusedError(f"{job.key} is stopped; run its file again to start it")
    _check_allowed(ctx.cell, job.spec)
    _admit(ctx, [next_version(ctx, job, job.spec, afresh=True, again=True)])


def leave_out(ctx: RuleContext, job: JobState, task: int) -> None:
    """Scale a service down by one, by removing this particular task."""
    kept = set(job.indexes()) - {task}
    request = next_version(ctx, job, structs.replace(job.spec, replicas=len(kept)), afresh=False)
    _put(ctx, request.with_fields(skipped=gaps(kept)))


def start_run(ctx: RuleContext, job: JobState, cron: CronState) -> None:
    """Start a run of a scheduled job. The run is never refused, and waits for quota if it must."""
    spec = structs.replace(job.job.next_run or job.spec, pins={})
    _put(ctx, next_version(ctx, job, spec, afresh=True, again=True).with_fields(cron=cron))


def revert(ctx: RuleContext, job: JobState, version: int, reversion: Reversion) -> None:
    """Go back to an earlier version, at the job's present size. Tasks that still run that version stay as they are."""
    spec = without_moved_routes(ctx.cell, job.specs[version].at_size(job.spec.replicas))
    _check_allowed(ctx.cell, spec)
    request = next_version(ctx, job, spec, afresh=False, going_back=True)
    proven = request.job.estimate and structs.replace(request.job.estimate, probation=None)
    _admit(ctx, [request.with_fields(reversion=reversion, failed_versions=with_failure(job), estimate=proven)])


def with_failure(job: JobState) -> tuple[int, ...]:
    """Return the job's failed versions, with the versions that are on trial now added."""
    since = job.job.rollout.fallback if job.job.rollout else job.job.version
    failed = {*job.job.failed_versions, *(version for version in job.current if version > since)}
    return tuple(sorted(failed))[-_FAILURES_KEPT:]


def stop(ctx: RuleContext, request: Stop) -> None:
    job = ctx.cell.job(request.job)
    if not job.job.stopped:
        ctx.log.record(structs.replace(job.job, stopped=True, booking=None))
        ctx.wakeups.due.add_requested(job.key)


def remove(ctx: RuleContext, request: Remove) -> None:
    job = ctx.cell.job(request.job)
    if not _at_rest(job):
        raise RefusedError(f"{job.key} still has tasks; stop it and let them end first")
    if job.spec.schedule and not job.job.stopped:
        raise RefusedError(f"{job.key} is scheduled to run again; stop it first")
    if job.volumes:
        raise RefusedError(f"{job.key} still has volumes; give them up with `packhorse volume release`")
    ctx.log.record(JobRemoved(job.key, tuple(job.assignments)))
    ctx.wakeups.revisit(job.key)


def _at_rest(job: JobState) -> bool:
    return not job.live_count and (job.job.stopped or job.complete or job.job.awaiting is Awaiting.SCHEDULE)


def _admit(ctx: RuleContext, requests: list[quota.QuotaRequest]) -> None:
    """Record the new versions if quota allows them all. Otherwise record only the refusals, and raise RefusedError."""
    if refused := list(quota.refusals(ctx.cell, requests, ctx.clock.now.wall_s)):
        lines = []
        for job, grounds in refused:
            ctx.decisions.rejected(job, Outcome.REJECTED_QUOTA, "quota", grounds)
            may_queue = job.spec.kind.runs_to_completion and not job.spec.queues_for_quota
            ways = "Ask for less, stop other jobs, " + "add over_quota: queue, " * may_queue + "or ask an operator."
            lines.append(f"{job.key} is {shortfall_text(grounds)}. {'Ask an operator.' if grounds.note else ways}")
        raise RefusedError("\n".join(lines[:_REFUSALS_SHOWN]))
    for request in requests:
        _put(ctx, request)


def _put(ctx: RuleContext, request: quota.QuotaRequest) -> None:
    job, known, _ = request
    going_on = known.spec.replicas if known and job.run_since < job.version else 0
    ctx.cell.counters.arrival += 1
    if known and known.live_count and Tier.of(known, known.job.version) != Tier.of(JobState(job), job.version):
        ctx.wakeups.note_ranks_changed()
    ctx.updates.put_job(structs.replace(job, arrival=ctx.cell.counters.arrival))
    attach_waiting(ctx, ctx.cell.jobs[job.key])
    asked = job.spec.resources.resized(ctx.cell.jobs[job.key].need.charge) if job.estimate else job.spec.resources
    ctx.wakeups.note_arrivals(asked, job.spec.replicas - going_on)
