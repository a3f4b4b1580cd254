"""Implements `rebalance`, which plans, starts, cancels and follows moves of tasks."""

import sys
from collections import defaultdict
from contextlib import suppress

import click
from msgspec import structs

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_json, show_table
from packhorse.client import Client, NotFoundError, RebalancePlan, RoundStatus, TaskMove, poll
from packhorse.model.job import DEFAULT_NAMESPACE, JobKey
from packhorse.model.move import Goal
from packhorse.model.names import some
from packhorse.model.quantities import count

_POLL_S = 0.5


def _goals(text: str) -> list[str]:
    goals = [each.strip().lower() for each in text.split(",")]
    if unknown := [each for each in goals if each not in list(Goal)]:
        raise ValueError(f"there is no goal {unknown[0][:40]!r}; choose from {', '.join(Goal)}")
    return goals


@click.command()
@click.option(
    "--apply", is_flag=True, help="Make the planned moves. They replace any earlier moves that have not begun."
)
@click.option(
    "--only",
    multiple=True,
    type=options.Parsed("goal,...", _goals),
    help=f"Plan only for these goals, separated by commas: {', '.join(Goal)}. The default is every goal.",
)
@click.option("--cancel", is_flag=True, help="Cancel the moves that have not begun.")
@click.option(
    "--wait",
    is_flag=True,
    help="Wait until the current round of moves has ended, and exit with status 1 if a move was not made.",
)
@options.timeout
@options.as_json
def rebalance(
    apply: bool, only: tuple[list[str], ...], cancel: bool, wait: bool, timeout: float | None, as_json: bool
) -> None:
    """Plan moves of running tasks to better machines.

    The moves make room for blocked jobs, relieve overloaded machines, restore the spread of replicas and empty
    machines. Without --apply, this command only shows the plan.
    """
    goals = [goal for group in only for goal in group]
    wait = wait or timeout is not None
    if cancel and (apply or goals):
        raise click.UsageError("--cancel takes neither --apply nor --only")
    if wait and goals and not apply:
        raise click.UsageError("--only is for making a plan; add --apply, or leave out --wait")
    result: RebalancePlan | RoundStatus
    with Client.from_environment() as cell:
        if cancel or (wait and not apply):
            result = cell.cancel_rebalance() if cancel else cell.rebalance_status()
            expected = result.under_way if cancel else result.moves
        else:
            result = cell.rebalance(*goals, apply=apply)
            expected = result.round.under_way + result.moves
        if not as_json:
            _show_plan(result) if isinstance(result, RebalancePlan) else _show_round(result, cancelled=cancel)
        not_made = _follow(cell, expected, timeout) if wait else []
    if as_json:
        show_json(structs.asdict(result) | ({"not_made": not_made} if wait else {}))
    if not_made:
        sys.exit(1)


def _follow(cell: Client, expected: list[TaskMove], timeout_s: float | None) -> list[TaskMove]:
    """Report moves as they begin. Return the moves that were not made, or were unfinished at the timeout."""
    if not expected:
        return []
    left = expected
    announced = set[TaskMove]()
    for current in poll(cell.rebalance_status, every_s=_POLL_S, timeout_s=timeout_s):
        for move in (move for move in current.under_way if move not in announced):
            say(f"{_task(move)} is moving from {move.source} to {move.target or 'another machine'}")
        announced = set(current.under_way)
        if not (left := current.moves):
            break
    if left:
        say(f"Gave up waiting, with {count(len(left), 'move')} to go. The round goes on.")
        return left
    not_made = _still_there(cell, expected)
    for move in not_made:
        say(f"{_task(move)} is still on {move.source}: the move was dropped or taken back; see `packhorse why`")
    say("The round is over.")
    return not_made


def _still_there(cell: Client, moves: list[TaskMove]) -> list[TaskMove]:
    """Return the moves whose tasks still run on the machine that they were meant to leave."""
    by_job = defaultdict[JobKey, list[TaskMove]](list)
    found = []
    for move in moves:
        by_job[JobKey(move.namespace, move.job)].append(move)
    for key, job_moves in by_job.items():
        with suppress(NotFoundError):
            tasks = cell.status(key.name, namespace=key.namespace).tasks
            machine_of = {task.index: task.machine for task in tasks if task.state in ("starting", "running")}
            found += [move for move in job_moves if machine_of.get(move.task) == move.source]
    return found


def _task(move: TaskMove) -> str:
    return f"{move.job}/{move.task}" + f" in {move.namespace}" * (move.namespace != DEFAULT_NAMESPACE)


def _show_moves(title: str, moves: list[TaskMove]) -> None:
    if moves:
        show(title.format(count(len(moves), "move")))
        show_table(
            ("task", "from", "to", "why"), ((_task(each), each.source, each.target, each.reason) for each in moves)
        )
        show()


def _show_round(current: RoundStatus, *, cancelled: bool) -> None:
    _show_moves("{} under way, which will go on:" if cancelled else "{} under way:", current.under_way)
    _show_moves("Dropped {}:" if cancelled else "{} yet to begin:", current.waiting)
    if not current.moves:
        show("No round is under way.")


def _show_plan(plan: RebalancePlan) -> None:
    _show_moves("{} under way:", plan.round.under_way)
    if not plan.applied:
        _show_moves("{} yet to begin, which --apply would replace:", plan.round.waiting)
    elif plan.round.waiting:
        show(f"This plan replaces {count(len(plan.round.waiting), 'move')} that had yet to begin.")
    _show_moves("Making {}:" if plan.applied else "Rebalancing would make {}:", plan.moves)
    will = "will" if plan.applied else "would"
    if plan.emptied:
        show(f"That {will} empty {count(len(plan.emptied), 'machine')}: {some(plan.emptied, 10)}.")
    if plan.unblocked:
        show(f"That {will} make room for {some([str(JobKey(*structs.astuple(each))) for each in plan.unblocked], 10)}.")
    if not plan.complete:
        show("The plan was cut short, so another may find more. With --only, all the effort goes to those goals.")
    elif not plan.moves:
        show("There is nothing more to move." if plan.round.under_way else "There is nothing to move.")
    if plan.moves and not plan.applied:
        say("This is a preview. Make the moves with --apply.")
