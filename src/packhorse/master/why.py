"""What the API shows when asked why: the recorded decisions, and what stands in a waiting task's way now."""

from datetime import UTC, datetime

from packhorse.control.story import decision_text
from packhorse.master.status import JobView
from packhorse.model.decision import Decision, Funnel
from packhorse.scheduler.reasons import headline, refusal_text
from packhorse.wire import api

TASKS_SHOWN = 10
DECISIONS_SHOWN = 20


def explain_now(view: JobView, task: int | None) -> api.Explanation:
    """Each story's decisions are left for the caller to fill in from the store."""
    if task is not None:
        view.require(task)
    untroubled = [each for each, state in view.states.items() if state in ("running", "succeeded")]
    last = set(untroubled) - view.job.causes.keys()
    tasks = sorted(view.states, key=last.__contains__) if task is None else [task]
    summary = view.summary()
    tally = summary.tally
    if summary.note and not summary.note.startswith("task "):
        tally += f"; {summary.note}"
    return api.Explanation(
        name=summary.name,
        namespace=summary.namespace,
        summary=f"{summary.name} {_verb(summary.state)}: {tally}.",
        tasks=[_story(view, each) for each in sorted(tasks[:TASKS_SHOWN])],
        tasks_left_out=max(0, len(tasks) - TASKS_SHOWN),
    )


def _verb(state: str) -> str:
    return f"{'has' if state in ('succeeded', 'failed') else 'is'} {state}"


def _story(view: JobView, task: int) -> api.TaskStory:
    status, funnel = view.task(task), view.funnel(task)
    subject = f"{view.job.key.name}/{task} {_verb(status.state)}"
    if status.machine:
        subject += f" on {status.machine}"
    reason = status.reason
    if funnel:
        reason = headline(funnel) if status.state == "pending" else f"its replacement is pending, as {headline(funnel)}"
    return api.TaskStory(
        index=task,
        state=status.state,
        machine=status.machine,
        summary=f"{subject}: {reason}." if reason else f"{subject}.",
        filters=_steps(funnel),
        suggestions=[advice] if funnel and (advice := view.advice(task)) else [],
        decisions=[],
    )


def _steps(funnel: Funnel | None) -> list[api.FunnelStep]:
    refusals = funnel.refusals if funnel else ()
    return [api.FunnelStep(filter=each.filter, removed=each.removed, reason=refusal_text(each)) for each in refusals]


def decision_record(decision: Decision) -> api.DecisionRecord:
    grounds = decision.grounds
    return api.DecisionRecord(
        id=decision.id,
        at=datetime.fromtimestamp(decision.at, UTC),
        namespace=decision.job.namespace,
        job=decision.job.name,
        version=decision.version,
        task=decision.task,
        outcome=decision.outcome.value,
        reason=decision_text(decision),
        machine=decision.machine,
        feasible_count=decision.feasible_count,
        score=decision.score,
        scheduler=decision.scheduler,
        policy=decision.policy,
        filters=_steps(grounds.funnel),
        narrowed_by=dict(zip(grounds.ranked_by, grounds.narrowed_to, strict=False)),
        candidates=[
            api.Candidate(
                machine=each.machine,
                score=sum(each.parts),
                parts=dict(zip(grounds.part_names, each.parts, strict=True)),
            )
            for each in grounds.ranking
        ],
    )
