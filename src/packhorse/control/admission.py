"""Admission: whether a request about jobs is carried out. Each is checked whole before anything changes."""

from collections import ChainMap
from collections.abc import Collection

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.occupants import Tier
from packhorse.control import quota
from packhorse.control.backlog import check_queue_has_room
from packhorse.control.dependencies import check_dependencies
from packhorse.control.estimator import for_next_version
from packhorse.control.infeasible import check_feasible
from packhorse.control.journal import Journal
from packhorse.control.permits import check_permitted, with_defaults
from packhorse.control.pins import with_pins_in_use
from packhorse.control.secrets import check_may_put, check_secrets
from packhorse.control.storage import check_volumes_are_kept
from packhorse.control.story import shortfall_text
from packhorse.model.change import AssignmentDropped, JobRemoved
from packhorse.model.decision import Outcome
from packhorse.model.event import RefusedError, Remove, Scale, Stop, Submit
from packhorse.model.job import MAX_GANG, MAX_REPLICAS, Awaiting, Job, JobSpec, Kind, Timetable
from packhorse.model.rollout import Reversion, Rollout
from packhorse.model.secret import Secret
from packhorse.scheduler.shrinking import best_to_keep

MAX_TASKS_PER_REQUEST = 1_000_000
_REFUSALS_SHOWN = 10
_FAILURES_KEPT = 20


def submit(journal: Journal, request: Submit, policies: Collection[str]) -> None:
    cell = journal.cell
    if (tasks := sum(spec.replicas for spec in request.specs)) > MAX_TASKS_PER_REQUEST:
        raise RefusedError(f"{tasks:,} tasks in one request is over the limit of {MAX_TASKS_PER_REQUEST:,}")
    requests, given = [], check_may_put(cell, request.secrets)
    for written in request.specs:
        namespace, known = cell.tenant(written.namespace).spec, cell.jobs.get(written.key)
        spec = with_defaults(namespace, written)
        if isinstance(spec.policy, str) and spec.policy not in policies:
            raise RefusedError(f"{spec.key}: this cell has no policy {spec.policy}; it has {', '.join(policies)}")
        if known and known.spec.kind is not spec.kind and not _at_rest(known):
            raise RefusedError(
                f"{spec.key} is a {known.spec.kind} job and cannot become a {spec.kind} job while it runs; "
                "stop it first, or use another name"
            )
        if known:
            check_volumes_are_kept(known, spec)
            check_hosting(known, spec)
        afresh = known is None or request.again or _starts_over(known, spec)
        if known and spec.image and not (afresh or spec.pins):
            spec = with_pins_in_use(known, spec)
        if afresh or known is None or known.spec != spec:
            _check_allowed(cell, spec, given.get(spec.namespace))
            requests.append(
                _next_version(
                    journal, known, spec, afresh=afresh, run_now=request.again, canaries=request.with_canaries
                )
            )
    check_dependencies(cell, [each.job.spec for each in requests])
    check_queue_has_room(cell, requests)
    check_feasible(journal, [each.job for each in requests])
    _admit(journal, requests)
    for secret in request.secrets:
        journal.record(secret)


def _check_allowed(cell: Cell, spec: JobSpec, given: dict[str, Secret] | None = None) -> None:
    tenant = cell.tenants[spec.namespace]
    check_permitted(tenant.spec, spec)
    check_secrets(ChainMap(given or {}, tenant.secrets), spec)


def check_hosting(known: JobState, spec: JobSpec) -> None:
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
    """What holds for all of a job's tasks, whatever their version."""
    return spec.priority, spec.purchase, spec.preemption


def _sort_of(spec: JobSpec) -> str:
    return "a group of VMs" if spec.vm else "a function" if spec.slots else "a job that agents run"


def _starts_over(known: JobState, spec: JobSpec) -> bool:
    """Batch tasks and gangs split their work by how many they are, so those of another split count for nothing."""
    resized = (spec.kind is Kind.BATCH or spec.gang) and spec.replicas != known.spec.replicas
    return resized or known.job.stopped or known.spec.kind is not spec.kind


def scale(journal: Journal, request: Scale) -> None:
    job = journal.cell.job(request.job)
    if job.spec.slots:
        raise RefusedError(f"{job.key} is a function; lease or release its slots instead")
    if job.spec.vm:
        raise RefusedError(f"{job.key} is a group of VMs; ask for it again with more replicas, or release some")
    if job.spec.kind is Kind.SYSTEM:
        raise RefusedError(f"{job.key} is a system job: it runs once on each eligible machine and cannot be scaled")
    if job.job.stopped:
        raise RefusedError(f"{job.key} is stopped; run its file again to start it")
    if not 0 <= request.replicas <= (most := MAX_GANG if job.spec.gang else MAX_REPLICAS):
        raise RefusedError(f"replicas must be between 0 and {most:,}")
    spec = structs.replace(job.spec, replicas=request.replicas)
    if spec.replicas > job.spec.replicas:
        _check_allowed(journal.cell, spec)
    if spec.replicas != job.spec.replicas:
        requests = [_next_version(journal, job, spec, afresh=spec.gang)]
        check_queue_has_room(journal.cell, requests)
        if spec.replicas > job.spec.replicas:
            check_feasible(journal, [requests[0].job])
        _admit(journal, requests)


def leave_out(journal: Journal, job: JobState, task: int) -> None:
    """Scale a service down by this very task."""
    kept = set(job.indexes()) - {task}
    request = _next_version(journal, job, structs.replace(job.spec, replicas=len(kept)), afresh=False)
    _put(journal, request._replace(job=structs.replace(request.job, skipped=_gaps(kept))))


def start_run(journal: Journal, job: JobState, timetable: Timetable) -> None:
    """Of a scheduled job. It cannot be refused: it waits for quota instead."""
    request = _next_version(journal, job, structs.replace(job.spec, pins={}), afresh=True, run_now=True)
    _put(journal, request._replace(job=structs.replace(request.job, timetable=timetable)))


def revert(journal: Journal, job: JobState, version: int, reversion: Reversion) -> None:
    """To what the job ran before, at its present size. Tasks that still run that stay as they are."""
    spec = job.specs[version].at_size(job.spec.replicas)
    _check_allowed(journal.cell, spec)
    request = _next_version(journal, job, spec, afresh=False)
    failed = (*job.job.failed_versions, reversion.version)[-_FAILURES_KEPT:]
    proven = request.job.estimate and structs.replace(request.job.estimate, trial=None)
    back = structs.replace(request.job, reversion=reversion, failed_versions=failed, estimate=proven)
    _admit(journal, [request._replace(job=back)])


def stop(journal: Journal, request: Stop) -> None:
    job = journal.cell.job(request.job)
    if not job.job.stopped:
        journal.record(structs.replace(job.job, stopped=True, booking=None))
        journal.revisit(job.key)


def remove(journal: Journal, request: Remove) -> None:
    job = journal.cell.job(request.job)
    if not _at_rest(job):
        raise RefusedError(f"{job.key} still has tasks; stop it and let them end first")
    if job.volumes:
        raise RefusedError(f"{job.key} still has volumes; delete their data with `packhorse volume release`")
    for assignment_id in list(job.assignments):
        journal.record(AssignmentDropped(job.key, assignment_id))
    journal.record(JobRemoved(job.key))
    journal.revisit(job.key)


def _at_rest(job: JobState) -> bool:
    return not job.live_count and (job.job.stopped or job.complete or job.job.awaiting is Awaiting.SCHEDULE)


def _admit(journal: Journal, requests: list[quota.Request]) -> None:
    """A refusal for quota is put on record, and nothing else is."""
    if refused := list(quota.refusals(journal.cell, requests, journal.now.wall_s)):
        lines = []
        for job, grounds in refused:
            journal.reject(job, Outcome.REJECTED_QUOTA, "quota", grounds)
            may_queue = job.spec.kind is Kind.BATCH and not job.spec.queues_for_quota
            ways = "Ask for less, stop other jobs, " + "add over_quota: queue, " * may_queue + "or ask an operator."
            lines.append(f"{job.key} is {shortfall_text(grounds)}. {'Ask an operator.' if grounds.note else ways}")
        raise RefusedError("\n".join(lines[:_REFUSALS_SHOWN]))
    for request in requests:
        _put(journal, request)


def _put(journal: Journal, request: quota.Request) -> None:
    job, known, _ = request
    going_on = known.spec.replicas if known and job.run_since < job.version else 0
    journal.cell.counters.arrival += 1
    journal.ranks_changed |= bool(
        known and known.live_count and Tier.of(known, known.job.version) != Tier.of(JobState(job), job.version)
    )
    journal.put_job(structs.replace(job, arrival=journal.cell.counters.arrival))
    asked = job.spec.resources.resized(journal.cell.jobs[job.key].need.charge) if job.estimate else job.spec.resources
    journal.arrivals.append((asked, job.spec.replicas - going_on))


def _next_version(
    journal: Journal,
    known: JobState | None,
    spec: JobSpec,
    *,
    afresh: bool,
    run_now: bool = False,
    canaries: bool = True,
) -> quota.Request:
    cell, version, going_on = journal.cell, known.job.version + 1 if known else 1, None if afresh else known
    alike = going_on if going_on and going_on.spec.runs_like(spec) else None
    timetable = (
        known.job.timetable if known and known.spec.schedule == spec.schedule and not known.job.stopped else None
    )
    job = Job(
        spec=spec,
        version=version,
        created_revision=known.job.created_revision if known else cell.counters.revision + 1,
        submitted_at=journal.now.wall_s,
        arrival=0,
        run_since=version if going_on is None else going_on.job.run_since,
        skipped=() if going_on is None else _skipped(cell, going_on, spec.replicas),
        troubled=alike.job.troubled if alike else (),
        awaiting=_awaiting(known, spec, new_run=afresh or (spec.kind is Kind.BATCH and not alike), run_now=run_now),
        quota_gpu_milli=alike.job.quota_gpu_milli if alike else quota.counted_gpu_milli(cell, spec.resources),
        rollout=_rollout(cell, going_on, spec, canaries=canaries) if going_on else None,
        failed_versions=known.job.failed_versions if known else (),
        estimate=for_next_version(cell, known, spec, version),
        timetable=timetable or (Timetable(spec.schedule.next_after(journal.now.wall_s)) if spec.schedule else None),
    )
    return quota.Request(job, known, restarts=alike is None)


def _rollout(cell: Cell, known: JobState, spec: JobSpec, *, canaries: bool) -> Rollout | None:
    """A second update keeps the first one's fallback, since what that brought is not proven yet."""
    earlier = known.job.rollout
    if spec.kind is Kind.BATCH or spec.runs_like(known.spec):
        return earlier
    healthy = sum(each.active and each.progress.healthy for each in known.live())
    fallback = earlier.fallback if earlier else known.job.version
    if not (earlier or healthy) or spec.runs_like(known.specs[fallback]):
        return None
    return Rollout(
        fallback,
        cell.now_s,
        max(healthy, earlier.healthy_before if earlier else 0),
        promoted=not (canaries and spec.update.canary),
    )


def _awaiting(known: JobState | None, spec: JobSpec, *, new_run: bool, run_now: bool) -> Awaiting | None:
    if known and not new_run and not known.job.awaiting:
        return None
    between_runs = not known or known.job.stopped or known.complete or known.job.awaiting is Awaiting.SCHEDULE
    if spec.schedule and between_runs and not run_now:
        return Awaiting.SCHEDULE
    return Awaiting.DEPENDENCY if spec.after else Awaiting.QUOTA if spec.queues_for_quota else None


def _skipped(cell: Cell, job: JobState, replicas: int) -> tuple[int, ...]:
    """A service that shrinks keeps the tasks that leave the best spread. One that grows fills the gaps first."""
    if replicas >= job.spec.replicas or job.spec.kind is not Kind.SERVICE:
        return job.job.skipped[max(0, replicas - job.spec.replicas) :]
    # Tasks that have volumes are known to each other by index, so the highest go.
    kept = set(job.indexes()[:replicas] if job.spec.volumes else best_to_keep(cell, job, replicas))
    return _gaps(kept)


def _gaps(kept: set[int]) -> tuple[int, ...]:
    return tuple(index for index in range(max(kept, default=0)) if index not in kept)
