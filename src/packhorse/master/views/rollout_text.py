"""Explains in words how far a rollout or a drain has got, and what delays it."""

from collections import Counter

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.memo import Memo
from packhorse.control.jobs.rollouts import canaries_are_healthy, outdated
from packhorse.control.reconcilers.prefetch import assets_text, awaiting_assets
from packhorse.model.attempt import Assignment
from packhorse.model.machine import Machine, MachineState
from packhorse.model.quantities import count, format_duration
from packhorse.model.rollout import Promotion
from packhorse.model.viewer import Viewer
from packhorse.scheduler.engine import explain
from packhorse.scheduler.reasons import funnel_text

_BLOCKERS_SHOWN = 20


def rollout_text(cell: Cell, job: JobState, viewer: Viewer) -> str:
    record, update = job.job, job.spec.update
    if record.stopped:
        return ""
    if record.reversion:
        why = f"version {record.reversion.version} was taken back, as {record.reversion.reason}"
        if not (left := outdated(cell, job)):
            return why
        return f"{why}; {count(left, 'task')} yet to go back, and {replacement_text(cell, job, viewer)}"
    if record.rollout and record.rollout.halted:
        return f"the update has halted, as {record.rollout.halted}; see `packhorse rollback` and `packhorse promote`"
    if canaries_are_healthy(cell, job):
        how = "`packhorse promote`" if update.promote is Promotion.MANUAL else "the end of the soak"
        return f"the canaries are healthy, and the rest wait for {how}"
    if record.rollout and record.rollout.rolled_s is not None:
        trial = f"version {record.version} is on trial until it has been steady for {format_duration(update.steady_s)}"
        return trial + f", and until then {count(job.behind, 'task')} will keep the last approved version" * bool(
            job.behind
        )
    if record.rollout and record.rollout.paused:
        return "the update waits, as the new version has just crashed"
    if to_go := outdated(cell, job):
        if not job.spec.kind.one_per_machine:  # an old task may still be running beside its healthy replacement
            to_go = min(to_go, max(job.spec.replicas - job.healthy, 1))
        return f"{job.healthy:,} updated and healthy, {to_go:,} to go; {replacement_text(cell, job, viewer)}"
    return ""


def replacement_text(cell: Cell, job: JobState, viewer: Viewer) -> str:
    """Say what the job's next task to be replaced is waiting for."""
    if (task := next(iter(job.scheduling.waiting), None)) is not None:
        if task not in job.scheduling.causes and not job.job.awaiting:
            return "a replacement is waiting for its scheduler"
        no_room = f"a replacement has no room: {_obstacle(cell, job, task, viewer)}"
        must_stay = job.spec.update.unavailable(job.spec.replicas) == 0
        return no_room + "; `max_unavailable` comes to 0, so no old task may stop first" * must_stay
    for assignment in job.live():
        if assignment.stop:
            return f"task {assignment.task} is stopping" + viewer.aside(f" on {assignment.machine}")
        if not assignment.progress.healthy:
            preparation = assignment.progress.preparation
            text = assignment.progress.health_fault or (preparation and preparation.doing)
            why = f" ({text})" if text else ""
            return f"task {assignment.task}{viewer.aside(f' on {assignment.machine}')} is not healthy yet{why}"
    if waiting := awaiting_assets(cell, job):
        machine = viewer.name(waiting[0].machine, "its machine")
        return f"task {waiting[0].task} keeps running until {machine} has fetched {assets_text(job)}"
    old = (each.task for each in job.live() if each.version not in job.current and job.volume(each.task))
    return f"there is no room for a replacement: {_obstacle(cell, job, next(old, None), viewer)}"


def _obstacle(cell: Cell, job: JobState, task: int | None, viewer: Viewer) -> str:
    text = funnel_text(explain(cell, job, task), viewer)
    if volume := job.volume(task):
        return f"its volume holds task {task} to {viewer.name(volume.machine, 'one machine')}, and {text}"
    return text


def drain_blockers(cell: Cell, machine: Machine, viewer: Viewer, memo: Memo) -> list[str]:
    """Return one line for each job that still has a task on a draining machine. One reply's machines share a memo."""
    if not machine.draining or machine.state is MachineState.LOST:
        return []
    residents = [
        each for each in cell.residents[machine.name].values() if not cell.jobs[each.job].spec.kind.one_per_machine
    ]
    tasks = Counter(each.job for each in residents)
    examples = {each.job: each for each in residents}
    shown = [key for key in tasks if viewer.sees(key.namespace)][:_BLOCKERS_SHOWN]
    lines = [
        f"{key}, {count(tasks[key], 'task')}: {_stays_because(cell, examples[key], viewer, memo)}" for key in shown
    ]
    rest = tasks.total() - sum(tasks[key] for key in shown)
    return lines + [f"{count(rest, 'task')} of other jobs"] * bool(rest)


def _stays_because(cell: Cell, assignment: Assignment, viewer: Viewer, memo: Memo) -> str:
    job = cell.jobs[assignment.job]
    if assignment.stop:
        return "it is stopping"
    if job.volume(assignment.task) and not job.spec.kind.runs_to_completion:
        return "its volume is there; a drain with a deadline stops it, and it waits for this machine"
    if job.spec.kind.runs_to_completion:
        return "batch work is left to finish, unless the drain has a deadline"
    return (
        "its gang has no room elsewhere"
        if job.spec.gang
        else memo(job.key, lambda: replacement_text(cell, job, viewer))
    )
