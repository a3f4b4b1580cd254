"""Puts decisions and exits into words."""

import signal
from collections.abc import Callable

from msgspec import structs

from packhorse.cell.tenant import RESERVED
from packhorse.control.placement import swaps
from packhorse.model.attempt import End, Exit, StopCause
from packhorse.model.decision import Decision, Grounds, Outcome
from packhorse.model.job import BUILT_IN_SCHEDULER, Awaiting, JobKey
from packhorse.model.move import REQUESTED, Goal
from packhorse.model.offer import OFFER_POLICY
from packhorse.model.quantities import count, format_duration, format_size, format_thousandths
from packhorse.model.viewer import Viewer
from packhorse.scheduler import preemption
from packhorse.scheduler.reasons import funnel_text

STOP_TEXT = {
    StopCause.JOB_STOPPED: "the job was stopped",
    StopCause.SCALED_DOWN: "the job was scaled down",
    StopCause.UPDATED: "a newer version replaces it",
    StopCause.MACHINE_LOST: "its machine was lost",
    StopCause.MACHINE_UNFIT: "its machine no longer suits it",
    StopCause.DRAINED: "its machine is draining",
    StopCause.DRAIN_DEADLINE: "its machine's drain reached its deadline",
    StopCause.TAINTED: "its machine has a taint that evicts it",
    StopCause.KEEPS_FAILING: "it kept failing on that machine",
    StopCause.RETRIED: "it failed there, and is tried again elsewhere",
    StopCause.SURGE_NEEDED: "it was not healthy, and a drain needed the job's surge",
    StopCause.NOT_NEEDED: "its earlier attempt had finished after all",
    StopCause.PREEMPTED: "it was preempted",
    StopCause.GANG_BROKEN: "another task of its gang ended",
    StopCause.ROOM_NOT_FREED: "a task that it was to replace could not be killed",
    StopCause.MIGRATED: "it was moved",
    StopCause.MOVE_UNDONE: "it was being moved here, and did not become healthy",
    StopCause.RELEASED: "its holder gave it back",
    StopCause.LEASE_EXPIRED: "its lease was not renewed",
    StopCause.RECYCLED: "it had been leased for as long as a slot may be",
}
_GOALS = {
    Goal.BLOCKED: "to make room for {}",
    Goal.HOT: "to relieve a machine that is overloaded, or is about to be",
    Goal.SPREAD: "to restore its job's spread",
    Goal.EMPTY: "to empty a machine that is not needed",
}
_AMOUNTS: dict[str, Callable[[int], str]] = {
    "cpu_milli": lambda milli: f"{format_thousandths(milli)} CPU",
    "memory_bytes": lambda size: f"{format_size(size)} of memory",
    "disk_bytes": lambda size: f"{format_size(size)} of disk",
    "gpu_milli": lambda milli: f"{format_thousandths(milli)} GPU",
    "tasks": lambda tasks: count(tasks, "task"),
}
_SIGNALS = {128 + number.value: number.name for number in signal.Signals}


def exit_text(last: Exit) -> str:
    """Describe how an attempt ended, as a phrase that follows its subject: "exited with code 1"."""
    if last.end is End.OOM:
        return f"was killed for running out of memory (OOM); {last.detail}"
    if last.end is End.STOPPED:
        return "was stopped"
    if last.end is End.EVICTED:
        return f"was evicted: {last.detail}"
    if last.end is End.LOST:
        return f"was given up: {last.detail}" if last.detail else "was lost with its machine"
    if last.detail:
        return f"failed: {last.detail}"
    return f"exited with code {last.code}" + (f" ({_SIGNALS[last.code]})" if last.code in _SIGNALS else "")


def amount_text(amount: str, value: int) -> str:
    return _AMOUNTS[amount](value)


def shortfall_text(grounds: Grounds) -> str:
    """Describe a lack of quota, as a phrase that follows "the job is"."""
    pool = "reserved room" if grounds.pool == RESERVED else f"{grounds.pool} quota"
    if grounds.note:
        return f"outside its namespace's {pool}, which {grounds.note}"
    parts = (
        f"by {amount_text(name, asked + used - limit)} (it asks for {amount_text(name, asked)}; "
        f"the limit is {amount_text(name, limit)}"
        + (f", of which others have {amount_text(name, used)})" if used else ")")
        for name, asked, used, limit in map(structs.astuple, grounds.shortfalls)
    )
    return f"over its namespace's {pool} {' and '.join(parts)}"


def why_refused(grounds: Grounds, viewer: Viewer) -> str:
    return funnel_text(grounds.funnel, viewer) if grounds.funnel else f"it was {shortfall_text(grounds)}"


def quota_wait_text(grounds: Grounds | None) -> str:
    if grounds and grounds.shortfalls:
        return f"it is queued for quota, as it is {shortfall_text(grounds)}"
    return "it is queued for quota, behind other jobs of its namespace"


def _notice_text(grounds: Grounds) -> str:
    given_s = grounds.exit.notice_s if grounds.exit else None
    if grounds.notice_s is None or given_s is None:
        return ""
    how = "was killed" if given_s >= grounds.notice_s else "exited"
    return f", and {how} {format_duration(round(given_s, 1))} into its notice of {format_duration(grounds.notice_s)}"


def goal_text(goal: Goal | None, for_job: JobKey | None, viewer: Viewer) -> str:
    if goal is None:
        return "as an operator asked"
    return _GOALS[goal].format(for_job if for_job and viewer.sees(for_job.namespace) else "a job of another namespace")


def decision_text(decision: Decision, viewer: Viewer) -> str:
    grounds, funnel = decision.grounds, decision.grounds.funnel
    machine, left = viewer.name(decision.machine), viewer.name(grounds.left, "its machine")
    if decision.outcome.is_refusal:
        subject = f"version {decision.version}" if grounds.tasks else "a slot"
        return f"{subject} was refused, as {why_refused(grounds, viewer)}"
    if decision.outcome is Outcome.PREEMPTED:
        by = grounds.by if grounds.by and viewer.sees(grounds.by.namespace) else "a job of another namespace"
        right = "whose reserved room it was using" if decision.cause == RESERVED else "which has a higher priority"
        return f"preempted on {left} for {by}, {right}, with a notice of {format_duration(grounds.notice_s or 0)}"
    if decision.outcome is Outcome.MIGRATED:
        why = goal_text(None if decision.cause == REQUESTED else Goal(decision.cause), grounds.by, viewer)
        return f"moved from {left} to {viewer.name(decision.machine, 'another')}, {why}"
    whose = "" if decision.scheduler == BUILT_IN_SCHEDULER else f" by the scheduler {decision.scheduler}"
    if decision.policy == swaps.POLICY:
        return f"placed on {machine} in the room of its old version, as there was no other"
    if decision.policy == preemption.POLICY:
        how = f"by preempting {count(grounds.victims, 'task')}" if grounds.victims else "without preempting any more"
        return f"placed on {machine}{whose} {how}, as there was not enough free room"
    if decision.outcome is Outcome.PLACED and whose and not grounds.funnel:
        how = ", which took an offer of it" if decision.policy == OFFER_POLICY else ""
        how += f", by preempting {count(grounds.victims, 'task')}" * bool(grounds.victims)
        return f"placed on {machine}{whose}{how}"
    if decision.outcome is Outcome.PLACED:
        policy = (decision.policy or decision.scheduler or "").partition("@")[0]
        if decision.feasible_count == 1:
            return f"placed on {machine}{whose}, the only machine that fitted"
        among = count(decision.feasible_count or 0, "machine")
        how = " then ".join([*(each for each in grounds.ranked_by if each not in policy), policy])
        sampled = f", in a sample of {funnel.examined:,}" if funnel and funnel.examined < funnel.machines else ""
        return f"placed on {machine}{whose}, the best of {among} that fitted{sampled}, by {how}"
    if decision.outcome is Outcome.PENDING:
        if decision.cause == Awaiting.DEPENDENCY:
            return f"it waits for {grounds.note}"
        return funnel_text(funnel, viewer) if funnel else quota_wait_text(grounds)
    if grounds.stop:
        return f"left {left}: {STOP_TEXT[grounds.stop]}{_notice_text(grounds)}"
    return f"left {left}" + (f": attempt {grounds.exit.attempt} {exit_text(grounds.exit)}" if grounds.exit else "")
