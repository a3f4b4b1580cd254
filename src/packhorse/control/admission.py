"""Admission: whether a request about jobs is carried out. Each is checked whole before anything changes."""

from collections.abc import Collection

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.journal import Journal
from packhorse.model.change import AssignmentDropped, JobRemoved
from packhorse.model.event import RefusedError, Remove, Scale, Stop, Submit
from packhorse.model.job import MAX_REPLICAS, Job, JobSpec, Kind
from packhorse.scheduler.shrinking import best_to_keep

MAX_TASKS_PER_REQUEST = 1_000_000


def submit(journal: Journal, request: Submit, policies: Collection[str]) -> None:
    jobs = journal.cell.jobs
    if (tasks := sum(spec.replicas for spec in request.specs)) > MAX_TASKS_PER_REQUEST:
        raise RefusedError(f"{tasks:,} tasks in one request is over the limit of {MAX_TASKS_PER_REQUEST:,}")
    for spec in request.specs:
        if isinstance(spec.policy, str) and spec.policy not in policies:
            raise RefusedError(f"{spec.key}: this cell has no policy {spec.policy}; it has {', '.join(policies)}")
        if (known := jobs.get(spec.key)) and known.spec.kind is not spec.kind and not _at_rest(known):
            raise RefusedError(
                f"{spec.key} is a {known.spec.kind} job and cannot become a {spec.kind} job while it runs; "
                "stop it first, or use another name"
            )
    for spec in request.specs:
        known = jobs.get(spec.key)
        afresh = known is None or request.again or _starts_over(known, spec)
        if afresh or known is None or known.spec != spec:
            _put_version(journal, known, spec, afresh=afresh)


def _starts_over(known: JobState, spec: JobSpec) -> bool:
    """Batch tasks split their work by how many they are, so those of another split count for nothing."""
    resized = spec.kind is Kind.BATCH and spec.replicas != known.spec.replicas
    return resized or known.job.stopped or known.spec.kind is not spec.kind


def scale(journal: Journal, request: Scale) -> None:
    job = journal.cell.job(request.job)
    if job.spec.kind is Kind.SYSTEM:
        raise RefusedError(f"{job.key} is a system job: it runs once on each eligible machine and cannot be scaled")
    if job.job.stopped:
        raise RefusedError(f"{job.key} is stopped; run its file again to start it")
    if not 0 <= request.replicas <= MAX_REPLICAS:
        raise RefusedError(f"replicas must be between 0 and {MAX_REPLICAS:,}")
    if request.replicas != job.spec.replicas:
        _put_version(journal, job, structs.replace(job.spec, replicas=request.replicas), afresh=False)


def stop(journal: Journal, request: Stop) -> None:
    job = journal.cell.job(request.job)
    if not job.job.stopped:
        journal.record(structs.replace(job.job, stopped=True))
        journal.revisit(job.key)


def remove(journal: Journal, request: Remove) -> None:
    job = journal.cell.job(request.job)
    if not _at_rest(job):
        raise RefusedError(f"{job.key} still has tasks; stop it and let them end first")
    for assignment_id in list(job.assignments):
        journal.record(AssignmentDropped(job.key, assignment_id))
    journal.record(JobRemoved(job.key))
    journal.revisit(job.key)


def _at_rest(job: JobState) -> bool:
    if any(job.live()):
        return False
    return job.job.stopped or (job.spec.kind is Kind.BATCH and all(map(job.finished, job.indexes())))


def _skipped(cell: Cell, job: JobState, replicas: int) -> tuple[int, ...]:
    """A service that shrinks keeps the tasks that leave the best spread. One that grows fills the gaps first."""
    if replicas >= job.spec.replicas or job.spec.kind is not Kind.SERVICE:
        return job.job.skipped[max(0, replicas - job.spec.replicas) :]
    kept = set(best_to_keep(cell, job, replicas))
    return tuple(index for index in range(max(kept, default=0)) if index not in kept)


def _put_version(journal: Journal, known: JobState | None, spec: JobSpec, *, afresh: bool) -> None:
    counters = journal.cell.counters
    counters.arrival += 1
    version, going_on = known.job.version + 1 if known else 1, None if afresh else known
    journal.arrivals.append((spec.resources, spec.replicas - (going_on.spec.replicas if going_on else 0)))
    journal.record(
        Job(
            spec=spec,
            version=version,
            created_revision=known.job.created_revision if known else counters.revision + 1,
            submitted_at=journal.now.wall_s,
            arrival=counters.arrival,
            run_since=version if going_on is None else going_on.job.run_since,
            skipped=() if going_on is None else _skipped(journal.cell, going_on, spec.replicas),
            troubled=going_on.job.troubled if going_on and going_on.spec.runs_like(spec) else (),
        )
    )
    journal.revisit(spec.key)
