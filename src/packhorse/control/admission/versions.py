"""Builds a job's next version: what it inherits from the last, and what it must wait for. It changes nothing."""

from itertools import islice

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.admission import quota
from packhorse.control.transaction.context import RuleContext
from packhorse.control.usage.estimator import for_next_version
from packhorse.model.health import Check
from packhorse.model.job import Awaiting, CronState, Job, JobSpec, Kind, Purchase
from packhorse.model.rollout import Floor, Rollout
from packhorse.scheduler.shrinking import best_to_keep


def starts_over(known: JobState, spec: JobSpec) -> bool:
    """Return whether the spec begins a new run, in which no earlier task counts.

    Batch jobs and gangs split their work by the number of tasks, so a change of that number starts them over.
    """
    resized = (spec.kind.runs_to_completion or spec.gang) and spec.replicas != known.spec.replicas
    return resized or known.job.stopped or known.spec.kind is not spec.kind


def has_a_run_under_way(known: JobState) -> bool:
    if not known.spec.kind.runs_to_completion or known.job.stopped or known.complete:
        return False
    return bool(known.results or known.active > known.behind or known.members())


def next_version(
    ctx: RuleContext,
    known: JobState | None,
    spec: JobSpec,
    *,
    afresh: bool,
    again: bool = False,
    canaries: bool = True,
    going_back: bool = False,
) -> quota.QuotaRequest:
    """Return the job's next version, for quota to check.

    With `afresh`, no task of an earlier version counts as a task of this one. `again` says that the user has asked for
    that. `going_back` marks a rollback or a revert.
    """
    cell = ctx.cell
    version = known.job.version + 1 if known else 1
    # `going_on`, `alike` and `serving` are each the present job or None. It is `going_on` if its run continues,
    # `alike` if its tasks also need no restart, and `serving` if it is a running service or system job.
    going_on = None if afresh else known
    alike = going_on if going_on and going_on.spec.runs_like(spec) else None
    cron = known.job.cron if known and known.spec.schedule == spec.schedule and not known.job.stopped else None
    keeps_on = known and not known.job.stopped and known.spec.kind is spec.kind and not spec.kind.runs_to_completion
    serving = known if keeps_on else None
    rollout = _rollout(cell, serving, spec, again=again, canaries=canaries, going_back=going_back) if serving else None
    job = Job(
        spec=spec,
        version=version,
        created_revision=known.job.created_revision if known else cell.counters.revision + 1,
        submitted_at=ctx.clock.now.wall_s,
        arrival=0,
        run_since=version if going_on is None else _run_since(going_on, rollout),
        given_up=bool(alike and spec.gang and alike.complete and not alike.succeeded),
        skipped=_skipped(cell, kept, spec.replicas) if (kept := going_on or (None if spec.gang else serving)) else (),
        avoided=alike.job.avoided if alike else (),
        excluded=alike.job.excluded if alike else (),
        awaiting=_awaiting(known, spec, new_run=afresh or (spec.kind.runs_to_completion and not alike), run_now=again),
        quota_gpu_milli=alike.job.quota_gpu_milli if alike else quota.counted_gpu_milli(cell, spec.resources),
        rollout=rollout,
        floor=_floor(serving, spec, rollout) if serving else None,
        failed_versions=known.job.failed_versions if known else (),
        estimate=for_next_version(cell, known, spec, version),
        cron=cron or (CronState(spec.schedule.next_after(ctx.clock.now.wall_s)) if spec.schedule else None),
    )
    return quota.QuotaRequest(job, known, restarts=alike is None)


def _floor(known: JobState, spec: JobSpec, rollout: Rollout | None) -> Floor | None:
    """Return the least that the new version is charged, so that there is room to revert it.

    A smaller version holds the last good version's room while it is on trial, and after a revert until its tasks have
    gone. If the job lacks room or has no healthy task, the smaller version may be the cure, so it holds nothing extra.
    """
    earlier, version = known.job.floor, known.job.version + 1
    if rollout is None or known.specs[rollout.fallback].runs_like(spec):
        return earlier
    if earlier and known.approved and earlier.last_version == known.job.version:
        return structs.replace(earlier, last_version=version)
    held, asked = known.needs[rollout.fallback].charge, spec.resources.sized
    good = known.specs[rollout.fallback].resources.sized
    least = [charged * (new < old) for charged, new, old in zip(held, asked, good, strict=True)]
    lacks_room = any(not any(each.active for each in known.of_task(task)) for task in known.scheduling.waiting)
    if not any(least) or lacks_room or not rollout.healthy_before or spec.purchase is Purchase.RESERVED:
        return None
    return Floor(least[0], least[1], version, version)


def _run_since(known: JobState, rollout: Rollout | None) -> int:
    """Return the first version of the run. Reverting `run --again` makes the tasks from before it count again."""
    earlier = known.job.rollout
    return earlier.run_since if earlier and earlier.run_since and not rollout else known.job.run_since


def _rollout(
    cell: Cell, known: JobState, spec: JobSpec, *, again: bool, canaries: bool, going_back: bool
) -> Rollout | None:
    """Return the rollout that puts the new version on trial, or None if it needs no trial.

    A second update keeps the first one's fallback, since the first one's version is not approved yet.
    """
    earlier, now_s = known.job.rollout, cell.now_s
    if not (earlier or known.active):
        return None
    fallback = earlier.fallback if earlier else known.job.version
    good, healthy = known.specs[fallback], known.serving
    trial = Rollout(
        fallback,
        now_s,
        max(healthy, earlier.healthy_before if earlier else 0),
        promoted=not (canaries and spec.update.canary),
        fallback_has_served=earlier.fallback_has_served if earlier else any(each.has_served for each in known.live()),
        run_since=(earlier.run_since if earlier else None) or (known.job.run_since if again or spec.gang else None),
    )
    # Checks change in place, but a wrong one could take every task out of service, so they too are put on trial.
    of_checks = structs.replace(trial, promoted=True, rolled_s=now_s)
    if again:
        return trial
    if spec.runs_like(known.spec) and not (going_back and spec.runs_like(good)):
        if _checks(spec) == _checks(known.spec):
            return earlier
        if earlier and known.approved:
            return structs.replace(earlier, since_s=now_s, halted="", rolled_s=earlier.rolled_s and now_s)
    if spec.runs_like(good):
        return None if _checks(spec) == _checks(good) else of_checks
    return trial


def _checks(spec: JobSpec) -> tuple[Check | None, Check | None]:
    return spec.health, spec.liveness


def _awaiting(known: JobState | None, spec: JobSpec, *, new_run: bool, run_now: bool) -> Awaiting | None:
    """Return what the version must wait for before its tasks are placed, if anything."""
    if known and not new_run and not known.job.awaiting:
        return None
    between_runs = not known or known.job.stopped or known.complete or known.job.awaiting is Awaiting.SCHEDULE
    if spec.schedule and between_runs and not run_now:
        return Awaiting.SCHEDULE
    return Awaiting.DEPENDENCY if spec.after else Awaiting.QUOTA if spec.queues_for_quota else None


def _skipped(cell: Cell, job: JobState, replicas: int) -> tuple[int, ...]:
    """Return the task indexes that the job leaves out at its new size.

    A service that shrinks keeps the tasks that leave the best spread. A service that grows fills the gaps first.
    """
    if replicas >= job.spec.replicas or job.spec.kind is not Kind.SERVICE:
        return job.job.skipped[max(0, replicas - job.spec.replicas) :]
    # Tasks that have volumes are known to each other by index, so the highest go.
    kept = set(islice(job.indexes(), replicas) if job.spec.volumes else best_to_keep(cell, job, replicas))
    return gaps(kept)


def gaps(kept: set[int]) -> tuple[int, ...]:
    """Return the indexes below the highest kept one that are not kept."""
    return tuple(index for index in range(max(kept, default=0)) if index not in kept)
