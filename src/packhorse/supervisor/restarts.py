"""Decides what an exit means: how the attempt ended, whether another attempt follows, and after what pause."""

from msgspec import structs

from packhorse.model.attempt import FAILING_STREAK, End, Exit, Phase, Progress
from packhorse.model.backoff import Backoff
from packhorse.model.quantities import format_size
from packhorse.supervisor.local_assignment import Exited, LocalAssignment

RESTART_BACKOFF = Backoff(first_s=0.5, longest_s=60.0)
_STEADY_S = 60.0  # an attempt that runs for this long resets the streak of failures
_MOST_DISPLACED = 10  # if no machine can set a task up in this many tries, the task itself is at fault


def after_exit(assignment: LocalAssignment, exited: Exited, now_s: float) -> Progress:
    """Return the assignment's progress after its attempt has exited: either ended, or starting the next attempt."""
    before, template = assignment.progress, assignment.template
    last = _exit(assignment, exited, now_s)
    complete = last.end is End.SUCCEEDED and template.kind.runs_to_completion
    if complete or last.end is End.STOPPED:
        return Progress(before.attempt, Phase.ENDED, failures=before.failures, last_exit=last)
    steady = assignment.started_s is not None and now_s - assignment.started_s >= _STEADY_S
    streak = (0 if steady else before.streak) + 1
    if exited.displaced and streak >= _MOST_DISPLACED:
        last = structs.replace(last, end=End.FAILED)
    # An attempt that was lost in a reboot, displaced or evicted does not count as a failure, unless the task is evicted
    # repeatedly for using more than its share.
    blamed = last.end not in (End.LOST, End.EVICTED) or last.excesses >= FAILING_STREAK
    failures = before.failures + blamed
    out_of_retries = blamed and template.retries is not None and failures > template.retries
    if out_of_retries and last.end is End.EVICTED:
        last = structs.replace(last, end=End.FAILED, detail=f"{last.detail}, for {last.excesses} attempts in a row")
    # The tasks of a gang restart together, which only the master can arrange.
    if assignment.stop_requested or exited.displaced or assignment.eviction_reason or out_of_retries or template.peers:
        return Progress(before.attempt, Phase.ENDED, failures=failures, streak=streak, last_exit=last)
    return Progress(before.attempt + 1, Phase.STARTING, failures=failures, streak=streak, last_exit=last)


def _exit(assignment: LocalAssignment, exited: Exited, now_s: float) -> Exit:
    attempt, template = assignment.progress.attempt, assignment.template
    if assignment.failure_reason:
        return Exit(attempt, End.FAILED, exited.code, assignment.failure_reason)
    if assignment.eviction_reason:  # it is killed without a SIGTERM, so code 0 means that it had finished its work
        done = exited.code == 0 and template.kind.runs_to_completion and not assignment.stop_requested
        earlier = assignment.progress.last_exit
        excesses = 1 + (earlier.excesses if earlier else 0) if assignment.evicted_for_excess else 0
        evicted = Exit(attempt, End.EVICTED, exited.code, assignment.eviction_reason, excesses=excesses)
        return Exit(attempt, End.SUCCEEDED, 0) if done else evicted
    if assignment.progress.phase is Phase.STOPPING:
        notice_s = None if assignment.notice_began_s is None else round(max(now_s - assignment.notice_began_s, 0), 3)
        return Exit(attempt, End.STOPPED, exited.code, notice_s=notice_s)
    if exited.out_of_memory:
        limit_bytes = template.limits.memory_bytes
        detail = f"its limit is {format_size(limit_bytes)}" if limit_bytes else "the machine ran out"
        return Exit(attempt, End.OOM, exited.code, detail)
    if exited.unobserved and template.at_most_once and template.kind.runs_to_completion:
        return Exit(attempt, End.FAILED, None, f"result unknown, as {exited.detail or 'nobody saw it end'}")
    end = End.LOST if exited.code is None else End.FAILED if exited.code else End.SUCCEEDED
    return Exit(attempt, end, exited.code, exited.detail)
