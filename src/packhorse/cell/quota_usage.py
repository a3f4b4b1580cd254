"""Counts what a job takes of its namespace's quota."""

from collections.abc import Collection
from functools import reduce

from packhorse.cell.job_state import JobState
from packhorse.model.job import Awaiting, Job
from packhorse.model.namespace import Usage


def quota_usage(state: JobState, system_tasks: int = 0) -> Usage:
    """Return what the job counts against quota. For a system job, the caller gives the number of tasks."""
    job, spec = state.job, state.spec
    if job.stopped or (job.awaiting and (spec.queues_for_quota or job.awaiting is not Awaiting.DEPENDENCY)):
        return Usage()
    tasks = system_tasks if spec.kind.one_per_machine else spec.replicas - len(state.results)
    return usage_as(state, job, tasks, state.current)


def usage_as(state: JobState, job: Job, tasks: int, current: Collection[int]) -> Usage:
    """Return what the job would count against quota with this record, number of tasks and current versions.

    Tasks that go on running keep their quota. So lowering `parallelism`, which stops no task, frees none of theirs.
    Nor does a smaller version that never starts.
    """

    def of_task(version: int) -> Usage:
        return Usage.of_task(state.specs[version].resources)

    active = state.active_by_version().items()
    if job.spec.slots:
        return reduce(Usage.plus, (of_task(version).times(count) for version, count in active), Usage())
    running, outdated = 0, Usage()
    for version, count in active:
        if version in current:
            running += count
        elif not job.spec.kind.runs_to_completion:  # a batch job's outdated tasks stop at once
            outdated = outdated.plus(of_task(version), min(count, tasks - outdated.tasks))
    if (on_fallback := len(state.scheduling.on_fallback)) and state.job.rollout:
        outdated = outdated.plus(of_task(state.job.rollout.fallback), min(on_fallback, tasks - outdated.tasks))
    at_once = min(tasks, max(job.spec.parallelism or tasks, running))
    asked = Usage.of_task(job.spec.resources, job.quota_gpu_milli).times(at_once)
    return asked.at_least(outdated) if outdated.tasks else asked
