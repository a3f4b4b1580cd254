"""Puts decisions and exits into words."""

import signal

from packhorse.model.attempt import End, Exit, StopCause
from packhorse.model.decision import Decision, Outcome
from packhorse.scheduler.reasons import count, funnel_text

STOP_TEXT = {
    StopCause.JOB_STOPPED: "the job was stopped",
    StopCause.SCALED_DOWN: "the job was scaled down",
    StopCause.UPDATED: "a newer version replaces it",
    StopCause.MACHINE_LOST: "its machine was lost",
    StopCause.MACHINE_UNFIT: "its machine no longer suits it",
    StopCause.DRAINED: "its machine is draining",
    StopCause.TAINTED: "its machine has a taint that evicts it",
    StopCause.KEEPS_FAILING: "it kept failing on that machine",
}
_SIGNALS = {128 + number.value: number.name for number in signal.Signals}


def exit_text(last: Exit) -> str:
    if last.end is End.OOM:
        return f"was killed for running out of memory (OOM); {last.detail}"
    if last.end is End.STOPPED:
        return "was stopped"
    if last.end is End.LOST:
        return f"was given up: {last.detail}" if last.detail else "was lost with its machine"
    if last.detail:
        return f"failed: {last.detail}"
    return f"exited with code {last.code}" + (f" ({_SIGNALS[last.code]})" if last.code in _SIGNALS else "")


def decision_text(decision: Decision) -> str:
    grounds, funnel = decision.grounds, decision.grounds.funnel
    if decision.outcome is Outcome.PLACED:
        policy = (decision.policy or decision.scheduler or "").partition("@")[0]
        if decision.feasible_count == 1:
            return f"placed on {decision.machine}, the only machine that fitted"
        among = count(decision.feasible_count or 0, "machine")
        by = " then ".join([*(each for each in grounds.ranked_by if each not in policy), policy])
        sampled = f", in a sample of {funnel.examined:,}" if funnel and funnel.examined < funnel.machines else ""
        return f"placed on {decision.machine}, the best of {among} that fitted{sampled}, by {by}"
    if decision.outcome is Outcome.PENDING:
        return funnel_text(funnel) if funnel else decision.cause
    if grounds.stop:
        return f"left {grounds.left}: {STOP_TEXT[grounds.stop]}"
    return f"left {grounds.left}" + (
        f": attempt {grounds.exit.attempt} {exit_text(grounds.exit)}" if grounds.exit else ""
    )
