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
from packhorse.control.infeasible import check_feasible
from packhorse.control.journal import Journal
from packhorse.control.permits import check_permitted, with_defaults
from packhorse.control.pins import with_pins_in_use
from packhorse.control.secrets import check_may_put, check_secrets
from packhorse.control.storage import check_volumes_are_kept
from packhorse.control.story import shortfall_text
from packhorse.control.versions import gaps, next_version, starts_over
from packhorse.model.change import AssignmentDropped, JobRemoved
from packhorse.model.decision import Outcome
from packhorse.model.event import RefusedError, Remove, Scale, Stop, Submit
from packhorse.model.job import MAX_GANG, MAX_REPLICAS, Awaiting, JobSpec, Kind, Timetable
from packhorse.model.rollout import Reversion
from packhorse.model.secret import Secret

MAX_TASKS_PER_REQUEST = 1_000_000
_REFUSALS_SHOWN = 10
_FAILURES_KEPT = 20


def submit(journal: Journal, request: Submit, policies: Collection[str]) -> None:
    cell = journal.cell
    if (tasks := sum(spec.replicas for spec in request.specs)) > MAX_TASKS_PER_REQUEST:
        raise RefusedError(f"{tasks:,} tasks in one request is over the limit of {MAX_TASKS_PER_REQUEST:,}")
    given = check_may_put(cell, request.secrets)
    asked = (_asked_for(journal, spec, request, policies, given.get(spec.namespace)) for spec in request.specs)
    requests = [each for each in asked if each is not None]
    check_dependencies(cell, [each.job.spec for each in requests])
    check_queue_has_room(cell, requests)
    check_feasible(journal, [each.job for each in requests])
    _admit(journal, requests)
    for secret in request.secrets:
        journal.record(secret)


def _asked_for(
    journal: Journal, written: JobSpec, request: Submit, policies: Collection[str], given: dict[str, Secret] | None
) -> quota.Request | None:
    """The next version of one of the request's jobs, unless it is already so."""
    cell = journal.cell
    spec, known = with_defaults(cell.tenant(written.namespace).spec, written), cell.jobs.get(written.key)
    if isinstance(spec.policy, str) and spec.policy not in policies:
        raise RefusedError(f"{spec.key}: this cell has no policy {spec.policy}; it has {', '.join(policies)}")
    if known:
        _check_may_become(known, spec)
    afresh = known is None or request.again or starts_over(known, spec)
    if known and not afresh:
        spec = with_pins_in_use(known, spec) if spec.image and not spec.pins else spec
        if spec == known.spec:
            return None
    _check_allowed(cell, spec, given)
    return next_version(journal, known, spec, afresh=afresh, run_now=request.again, canaries=request.with_canaries)


def _check_may_become(known: JobState, spec: JobSpec) -> None:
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
    most = MAX_GANG if job.spec.gang else MAX_REPLICAS
    if not 0 <= request.replicas <= most:
        raise RefusedError(f"replicas must be between 0 and {most:,}")
    spec = structs.replace(job.spec, replicas=request.replicas)
    if spec.replicas > job.spec.replicas:
        _check_allowed(journal.cell, spec)
    if spec.replicas != job.spec.replicas:
        requests = [next_version(journal, job, spec, afresh=spec.gang)]
        check_queue_has_room(journal.cell, requests)
        if spec.replicas > job.spec.replicas:
            check_feasible(journal, [requests[0].job])
        _admit(journal, requests)


def leave_out(journal: Journal, job: JobState, task: int) -> None:
    """Scale a service down by this very task."""
    kept = set(job.indexes()) - {task}
    request = next_version(journal, job, structs.replace(job.spec, replicas=len(kept)), afresh=False)
    _put(journal, request._replace(job=structs.replace(request.job, skipped=gaps(kept))))


def start_run(journal: Journal, job: JobState, timetable: Timetable) -> None:
    """Of a scheduled job. It cannot be refused: it waits for quota instead."""
    request = next_version(journal, job, structs.replace(job.spec, pins={}), afresh=True, run_now=True)
    _put(journal, request._replace(job=structs.replace(request.job, timetable=timetable)))


def revert(journal: Journal, job: JobState, version: int, reversion: Reversion) -> None:
    """To what the job ran before, at its present size. Tasks that still run that stay as they are."""
    spec = job.specs[version].at_size(job.spec.replicas)
    _check_allowed(journal.cell, spec)
    request = next_version(journal, job, spec, afresh=False)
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
