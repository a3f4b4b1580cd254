"""Implements `why`, which explains the scheduling of a job's tasks."""

from itertools import groupby

import click

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import show, show_json
from packhorse.client import Client, DecisionRecord, FunnelStep, TaskStory

_NO_ESTIMATE = "nothing says when it will have room"


@click.command()
@click.argument("target", metavar="JOB[/TASK]", type=options.JOB_AND_TASK, shell_complete=options.complete_job)
@options.namespace
@options.as_json
def why(target: tuple[str, int | None], namespace: str | None, as_json: bool) -> None:
    """Explain why a task is pending, why it was placed on its machine, and why it left earlier machines.

    Give JOB for a summary of the job's tasks, or JOB/TASK, such as web/0, for the decisions about one task.
    """
    name, task = target
    with Client.from_environment() as cell:
        answer = cell.why(name, task, namespace=namespace)
    if as_json:
        show_json(answer)
        return
    if task is None:
        show(answer.summary)
    stories = [story for story in answer.tasks if task is not None or story.summary != answer.summary]
    for _, group in groupby(stories, key=_grouping_key):
        first, *alike = group
        if task is None:
            show()
        _show_task(first, in_full=task is not None)
        if alike:
            show(f"The same holds for {', '.join(f'{name}/{story.index}' for story in alike)}.")
    if note := answer.charge_note:
        show(f"\n{note[0].upper()}{note[1:]}.")
    if answer.queue_position:
        start = (
            answer.estimated_start
            and f"is expected to start by {answer.estimated_start.astimezone():%Y-%m-%d %H:%M:%S}"
        )
        show(f"\n{name} is number {answer.queue_position:,} in the queue, and {start or _NO_ESTIMATE}.")
    if answer.tasks_left_out:
        show(f"\n{answer.tasks_left_out:,} more tasks are not shown. Ask about one with `packhorse why {name}/TASK`.")


def _grouping_key(story: TaskStory) -> object:
    """Return a key that is equal for pending tasks with the same reason, so that the reason is shown once."""
    return (story.filters, story.summary.partition(" ")[2]) if story.state == "pending" else story.index


def _show_task(story: TaskStory, *, in_full: bool) -> None:
    """Show one task's state and its main decisions. With `in_full`, show every decision and the startup times."""
    show(story.summary)
    _show_filters(story.filters, "  ")
    for suggestion in story.suggestions:
        show(suggestion)
    if in_full and (times := story.startup):
        phases = {"in the queue": times.queue_s, "pulling": times.pull_s, "starting": times.start_s}
        phases |= {} if times.healthy_s is None else {"becoming healthy": times.healthy_s}
        show("It spent " + ", ".join(f"{seconds:.2f}s {phase}" for phase, seconds in phases.items()) + ".")
    if in_full:
        show("\nDecisions:" if story.decisions else "\nNo decision has been made yet.")
    latest_placement = next(
        (each for each in reversed(story.decisions) if each.outcome in ("placed", "migrated")), None
    )
    shown = [] if story.state == "pending" else [latest_placement, *story.decisions[-1:]]
    shown += [each for each in story.decisions[-4:] if each.outcome == "preempted" or each.end == "evicted"][-1:]
    latest = [each for each in story.decisions if each in shown]
    for decision in story.decisions if in_full else latest:
        reason = f"pending: {decision.reason}" if decision.outcome == "pending" else decision.reason
        show(f"  {decision.at.astimezone():%Y-%m-%d %H:%M:%S}  {reason}")
        if decision is latest_placement:
            _show_choice(decision)


def _show_filters(filters: list[FunnelStep], indent: str) -> None:
    width = max((len(f"{step.removed:,}") for step in filters), default=0)
    for step in filters:
        show(f"{indent}{step.removed:>{width},}  {step.reason}")


def _show_choice(decision: DecisionRecord) -> None:
    """Show how a placement was chosen: the filters, the preferences and the best candidates."""
    _show_filters(decision.filters, "      ruled out ")
    for preference, left in decision.narrowed_by.items():
        show(f"      {left:,} best for {preference}")
    width = max((len(each.machine) for each in decision.candidates), default=0)
    for rank, candidate in enumerate(decision.candidates):
        parts = ", ".join(
            f"{name} {value:.4g}"
            for name, value in candidate.parts.items()
            if abs(value) > 1e-9 or len(candidate.parts) == 1
        )
        show(
            f"      {'runner-up' if rank else 'chosen':9} {candidate.machine:{width}}  cost {candidate.score:.4g}"
            + (f" ({parts})" if parts else "")
        )
