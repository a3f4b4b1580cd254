"""Computes what an assignment inherits from its task's earlier assignments, and what it keeps of a report."""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.tenant import unhealthy
from packhorse.model.attempt import Assignment, End, Phase, Progress, gang_failures

_MACHINES_REMEMBERED = 8


def succeeding(job: JobState, earlier: list[Assignment], new: Assignment, start: Progress | None) -> Assignment:
    """Return a task's new assignment with what it inherits from the earlier ones."""
    return structs.replace(
        new,
        progress=start or continued(job, earlier),
        last_error_at=earlier[-1].last_error_at,
        failed_on=_failed_on(job, earlier[-1]),
        served_before=any(each.has_served and each.version in job.current for each in earlier),
    )


def continued(job: JobState, earlier: list[Assignment]) -> Progress:
    """Return the progress with which a task's next assignment starts.

    Attempt numbers keep rising wherever the task runs. A move does not reset the count of failures, and a move after a
    failure does not reset the streak either. A version that restarts the task resets both.
    """
    attempt, last = max(map(_next_attempt, earlier)), earlier[-1]
    if last.version not in job.current:
        return Progress(attempt)
    in_trouble = last.stop.follows_a_failure if last.stop else not last.live
    streak, last_exit = (
        (last.progress.streak, last.last_failure or last.progress.last_exit) if in_trouble else (0, None)
    )
    return Progress(attempt, failures=last.progress.failures, streak=streak, last_exit=last_exit)


def _next_attempt(assignment: Assignment) -> int:
    last_exit = None if assignment.live else assignment.progress.last_exit
    never_started = assignment.withheld or (last_exit is not None and not last_exit.started)
    return assignment.progress.attempt + (not never_started)


def _failed_on(job: JobState, last: Assignment) -> tuple[str, ...]:
    """Return, for the task's next assignment, the last few machines that the task has left after a failure."""
    if last.version not in job.current:
        return ()
    if not (last.stop and last.stop.follows_a_failure) or last.machine in last.failed_on:
        return last.failed_on
    return (*last.failed_on, last.machine)[-_MACHINES_REMEMBERED:]


def resumed(job: JobState, successor: Assignment, ended: Assignment) -> Assignment:
    """Update a successor that was placed while the task was still stopping, now that the old attempt has ended."""
    if not job.specs[successor.version].gang:
        version = job if successor.version in job.current else job.fallback()
        return structs.replace(successor, progress=continued(version, job.of_task(ended.task)[:-1]))
    # Tasks tend to crash when a peer goes, so the run has not failed if this peer turns out to have been lost.
    last_exit = ended.progress.last_exit
    if ended.version in job.current and last_exit and last_exit.end in (End.LOST, End.EVICTED):
        failures = min(successor.progress.failures, ended.progress.failures)
        return structs.replace(successor, progress=structs.replace(successor.progress, failures=failures))
    return successor


def advanced(cell: Cell, assignment: Assignment, progress: Progress) -> Assignment:
    """Return the assignment with its new progress, and with the times at which it started, was healthy and failed."""
    now_s, spec = cell.now_s, cell.jobs[assignment.job].settings(assignment.version)
    before, started_at, last_error_at = assignment.progress, assignment.started_at, assignment.last_error_at
    if progress.phase is Phase.RUNNING and (before.phase is not Phase.RUNNING or progress.attempt != before.attempt):
        started_at = now_s
    # A slow start does not count as trouble once it is over, but turning unhealthy after being healthy does.
    relapsed = progress.relapses > before.relapses or (before.relapses and unhealthy(assignment, spec, now_s))
    if (progress.failures > before.failures or relapsed) and not assignment.stop:
        last_error_at = now_s
    healthy_at = assignment.healthy_at or (now_s if progress.healthy else None)
    return structs.replace(
        assignment, progress=progress, started_at=started_at, healthy_at=healthy_at, last_error_at=last_error_at
    )


def next_gang_run(job: JobState) -> Progress:
    """Return the progress with which every task of the gang starts its next run."""
    attempt = max((each.progress.attempt for each in job.assignments.values()), default=0) + 1
    members = job.members()
    causes = [each for each in members if not each.stop and not did_its_part(job, each)]
    last_exit = causes[0].progress.last_exit if causes else None
    streak = max((each.progress.streak for each in causes), default=0)
    return Progress(attempt, failures=gang_failures(members), streak=streak, last_exit=last_exit)


def did_its_part(job: JobState, member: Assignment) -> bool:
    """Return whether this task of a batch gang has succeeded, so that its exit does not break the gang."""
    return job.spec.kind.runs_to_completion and member.result is End.SUCCEEDED
