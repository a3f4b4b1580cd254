"""Summarises a finished run, as data or as a timeline in text."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from packhorse.control.decision_text import decision_text
from packhorse.master.views.job_status import JobView
from packhorse.master.views.why import decision_record
from packhorse.model.attempt import StopCause
from packhorse.model.decision import Decision, Outcome
from packhorse.model.job import JobKey
from packhorse.model.names import some
from packhorse.model.quantities import count, format_duration
from packhorse.model.viewer import SEES_ALL
from packhorse.sim.machines.machine import FakeAttempt
from packhorse.sim.world import World

_ENDS = {
    StopCause.DRAINED: "evicted",
    StopCause.DRAIN_DEADLINE: "evicted",
    StopCause.TAINTED: "evicted",
    StopCause.MIGRATED: "evicted",
    StopCause.PREEMPTED: "preempted",
}
_NAMED = 6


def _attempts(world: World) -> list[FakeAttempt]:
    """Return every attempt in order of starting. One that was stopped shows whether it was evicted or preempted."""
    ends = {each.assignment: _ENDS[each.grounds.stop] for each in world.decisions if each.grounds.stop in _ENDS}
    ends |= {each.assignment: "preempted" for each in world.decisions if each.outcome is Outcome.PREEMPTED}
    runs = sorted(
        (run for each in world.machines.values() for run in each.runs()), key=lambda run: (run.started, run.assignment)
    )
    return [
        msgspec.structs.replace(run, end=ends.get(run.assignment, run.end)) if run.end == "stopped" else run
        for run in runs
    ]


def _pending(world: World) -> list[dict[str, Any]]:
    cell, found = world.cell, []
    for key, job in cell.jobs.items():
        view = JobView(cell, job, SEES_ALL)
        for task in view.states.tasks():
            state = view.states.state(task)
            if state == "pending" or task in job.scheduling.waiting:
                advice = view.advice(task) if view.funnel(task) else ""
                reason = f"{view.task(task).reason}. {advice}".rstrip()
                found.append({"namespace": key.namespace, "job": key.name, "task": task, "reason": reason})
    return found


def as_data(world: World) -> dict[str, Any]:
    def decision(each: Decision) -> dict[str, Any]:
        record: dict[str, Any] = msgspec.structs.asdict(decision_record(each, SEES_ALL))
        return record | {"at": each.at}

    return {
        "attempts": _attempts(world),
        "pending": _pending(world),
        "rejected": world.rejected,
        "decisions": [decision(each) for each in world.decisions],
    }


def _entries(world: World) -> Iterator[tuple[float, int, str, str]]:
    """Yield the timeline's entries: the time, the order among simultaneous entries, what happened, and to what."""
    for event in world.scenario.events:
        if event.at_s <= world.scenario.until_s:
            about = event.lease.function.key if event.lease else event.job or event.scheduler_name
            subject = str(about) or some([*event.machines, *(each.name for each in event.added)], _NAMED)
            yield event.at_s, 0, f"> {'behave' if event.verb == 'job' else event.verb} {subject}".rstrip(), ""
    for at_s, machine in world.machine_changes:
        yield (
            at_s,
            1,
            f"machines {machine.state}"
            + ", draining" * machine.draining
            + ", cordoned" * machine.cordoned
            + ", faulty" * machine.is_faulty,
            machine.name,
        )
    for at_s, name in world.takeovers[1:]:
        yield at_s, 1, f"{name} takes over", ""
    for at_s, record in world.reversions:
        if record.reversion:
            yield at_s, 1, f"{record.key} v{record.reversion.version} taken back, as {record.reversion.reason}", ""
    for each in world.rejected:
        yield each.at, 1, f"refused: {each.reason}", ""
    for decision in world.decisions:
        if decision.outcome is Outcome.PENDING:
            yield (
                decision.at,
                4,
                f"{decision.job} pending, as {decision_text(decision, SEES_ALL)}",
                f"task {decision.task}",
            )
        elif decision.outcome is Outcome.MIGRATED:
            yield decision.at, 1, f"{decision.job} {decision_text(decision, SEES_ALL)}", f"task {decision.task}"
        elif decision.outcome is Outcome.PREEMPTED:
            yield decision.at, 1, f"{decision.job} gives way to {decision.grounds.by}", f"task {decision.task}"
    for run in _attempts(world):
        job, who = f"{JobKey(run.namespace, run.job)} v{run.version}", f"{run.task} on {run.machine}"
        yield run.started, 3, f"{job} started", who
        if run.healthy is not None and run.healthy > run.started:
            yield run.healthy, 2, f"{job} healthy", who
        if run.ended is not None:
            yield run.ended, 2, f"{job} {run.end}" + (f" with code {run.exit_code}" if run.end == "failed" else ""), who


def as_text(world: World) -> Iterator[str]:
    for (at_s, _), moment in groupby(sorted(_entries(world), key=lambda each: each[:2]), key=lambda each: each[:2]):
        subjects: dict[str, list[str]] = {}
        for *_, what, who in moment:
            subjects.setdefault(what, []).extend([who] if who else [])
        for what, who_all in subjects.items():
            yield f"{format_duration(at_s):>11}  {what}" + (f": {some(who_all, _NAMED)}" if who_all else "")
    cell = world.cell
    yield f"\nAfter {format_duration(world.scenario.until_s)}, with every invariant intact:"
    for key, job in cell.jobs.items():
        summary = JobView(cell, job, SEES_ALL).summary()
        hosts = Counter(each.machine for each in job.live())
        homes = [name if tasks == 1 else f"{name} (x{tasks})" for name, tasks in sorted(hosts.items())]
        where = f" on {some(homes, _NAMED)}"
        versions = Counter(each.version for each in job.live())
        mixed = ", ".join(f"{tasks:,} of v{version}" for version, tasks in sorted(versions.items()))
        yield f"  {key} v{summary.version}: {summary.tally}{where if hosts else ''}" + f" ({mixed})" * bool(job.behind)
    for (job_name, reason), tasks in Counter((each["job"], each["reason"]) for each in _pending(world)).items():
        yield f"  {job_name}, {count(tasks, 'task')} pending: {reason}"
    runs = _attempts(world)
    if throttled := sum(each.cpu_throttled for each in runs):
        yield f"  {throttled / (throttled + sum(each.cpu_used for each in runs)):.1%} of the CPU wanted was throttled"
    yield f"  {sum(map(bool, cell.residents.values())):,} of {count(len(cell.machines), 'machine')} in use"
