"""Explains tasks for the API, with the recorded decisions and with what blocks a waiting task now."""

from itertools import chain, islice

from packhorse.control.decision_text import decision_text, why_refused
from packhorse.master.views.charge_text import charge_text
from packhorse.master.views.job_status import JobView
from packhorse.master.views.task_states import Standing, Trouble
from packhorse.master.views.waiting import schedule_text, volume_text
from packhorse.model.decision import Decision, Funnel
from packhorse.model.instants import as_datetime, format_instant
from packhorse.model.viewer import Viewer
from packhorse.scheduler.queue_estimate import estimate_start
from packhorse.scheduler.reasons import curable, headline, refusal_text, shown_cause
from packhorse.wire import api

TASKS_SHOWN = 10
DECISIONS_SHOWN = 20


def explain_now(view: JobView, task: int | None) -> api.Explanation:
    """Explain a job's tasks from the cell. The caller fills in each task's decisions from the store."""
    # A slot or a VM that is gone still has decisions in the history.
    if task is not None and not view.job.spec.placed_only:
        view.require(task)
    tasks, total = [task or 0], 1
    if task is None:
        tasks = list(islice(chain(view.states.tasks(_is_troubled), view.states.tasks(_is_untroubled)), TASKS_SHOWN))
        total = view.states.counts().total()
    summary = view.summary()
    tally = summary.tally
    if note := schedule_text(view.job) if summary.note.startswith("task ") else summary.note:
        tally += f"; {note}"
    position, start_s = estimate_start(view.cell, view.job) or (None, None)
    return api.Explanation(
        name=summary.name,
        namespace=summary.namespace,
        summary=f"{summary.name} {_verb(summary.state)}: {tally}.",
        tasks=[_explain_task(view, each) for each in sorted(tasks)],
        tasks_left_out=total - len(tasks),
        queue_position=position,
        estimated_start=None if start_s is None else as_datetime(view.cell.wall_time(start_s)),
        charge_note=charge_text(view.cell, view.job),
    )


def _is_untroubled(task: Standing) -> bool:
    return task.state in ("running", "succeeded") and task.trouble not in (Trouble.WAITING, Trouble.MOVING)


def _is_troubled(task: Standing) -> bool:
    return task.state is not None and not _is_untroubled(task)


def explain_refusal(refusal: Decision, viewer: Viewer) -> api.Explanation:
    """Explain a job that was refused at admission."""
    reason = why_refused(refusal.grounds, viewer)
    summary = f"{refusal.job.name} was refused at {format_instant(refusal.at)}, as {reason}."
    story = api.TaskStory(
        index=0,
        state="stopped",
        machine=None,
        summary=summary,
        filters=[],
        suggestions=[],
        decisions=[decision_record(refusal, viewer)],
    )
    return api.Explanation(
        name=refusal.job.name, namespace=refusal.job.namespace, summary=summary, tasks=[story], tasks_left_out=0
    )


def _verb(state: str) -> str:
    return f"{'has' if state in ('succeeded', 'failed') else 'is'} {state}"


def _explain_task(view: JobView, task: int) -> api.TaskStory:
    status = view.task(task)
    funnel = view.funnel(task)
    subject = f"{view.job.key.name}/{task} {_verb(status.state)}"
    if status.machine:
        subject += view.viewer.aside(f" on {status.machine}")
    reason = status.reason
    if funnel:
        reason = headline(funnel, view.viewer)
        if status.state != "pending":
            reason = f"its replacement is pending, as {reason}"
        if volume := view.job.volume(task):
            reason = f"{volume_text(volume, view.viewer)}, and {reason}"
    return api.TaskStory(
        index=task,
        state=status.state,
        machine=status.machine,
        summary=f"{subject}: {reason}." if reason else f"{subject}.",
        filters=_steps(funnel, view.viewer),
        suggestions=[advice] if funnel and (advice := view.advice(task)) else [],
        decisions=[],
        startup=status.startup,
    )


def _steps(funnel: Funnel | None, viewer: Viewer) -> list[api.FunnelStep]:
    refusals = funnel.refusals if funnel else ()
    return [
        api.FunnelStep(
            filter=each.filter, removed=each.removed, reason=refusal_text(each, viewer), curable=curable(each)
        )
        for each in refusals
    ]


def decision_record(decision: Decision, viewer: Viewer) -> api.DecisionRecord:
    grounds, site, demand = decision.grounds, decision.site, decision.demand
    return api.DecisionRecord(
        id=decision.id,
        at=as_datetime(decision.at),
        namespace=decision.job.namespace,
        job=decision.job.name,
        version=decision.version,
        task=decision.task,
        outcome=decision.outcome.value,
        reason=decision_text(decision, viewer),
        machine=viewer.field(decision.machine),
        feasible_count=decision.feasible_count,
        score=decision.score,
        scheduler=decision.scheduler,
        policy=decision.policy,
        filters=_steps(grounds.funnel, viewer),
        narrowed_by=dict(zip(grounds.ranked_by, grounds.narrowed_to, strict=False)),
        candidates=[
            api.Candidate(
                machine=viewer.field(each.machine),
                score=sum(each.parts),
                parts=dict(zip(grounds.part_names, each.parts, strict=True)),
            )
            for each in grounds.ranking
        ],
        priority=decision.priority,
        purchase=decision.purchase,
        preempted_by=decision.preempted_by,
        notice_promised_s=grounds.notice_s,
        notice_given_s=grounds.exit.notice_s if grounds.exit else None,
        end=grounds.exit.end.value if grounds.exit else None,
        seq=decision.seq,
        cause=shown_cause(str(decision.cause), viewer),
        assignment=decision.assignment,
        left=viewer.field(grounds.left),
        region=site.region,
        zone=site.zone,
        physical_host=viewer.field(site.physical_host),
        cpu_milli=demand.cpu_milli,
        memory_bytes=demand.memory_bytes,
        disk_bytes=demand.disk_bytes,
        gpu_milli=demand.gpu_milli,
        charged_cpu_milli=demand.charged_cpu_milli,
        charged_memory_bytes=demand.charged_memory_bytes,
        charged_gpu_milli=demand.charged_gpu_milli,
        constraints=demand.constraints,
    )
