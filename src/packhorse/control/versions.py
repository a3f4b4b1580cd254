"""A job's next version: what it takes over from the last, and what it must wait for. Nothing is changed here."""

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control import quota
from packhorse.control.estimator import for_next_version
from packhorse.control.journal import Journal
from packhorse.model.job import Awaiting, Job, JobSpec, Kind, Timetable
from packhorse.model.rollout import Rollout
from packhorse.scheduler.shrinking import best_to_keep


def starts_over(known: JobState, spec: JobSpec) -> bool:
    """Batch tasks and gangs split their work by how many they are, so those of another split count for nothing."""
    resized = (spec.kind is Kind.BATCH or spec.gang) and spec.replicas != known.spec.replicas
    return resized or known.job.stopped or known.spec.kind is not spec.kind


def next_version(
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
    return gaps(kept)


def gaps(kept: set[int]) -> tuple[int, ...]:
    return tuple(index for index in range(max(kept, default=0)) if index not in kept)
