"""Serves the routes that plan, start, show and cancel rebalancing."""

from litestar import Router, delete, get, post

from packhorse.cell.cell import Cell
from packhorse.control.decision_text import goal_text
from packhorse.master.core.leader import Leader
from packhorse.master.http import rights
from packhorse.master.http.idempotency import IdempotentWriter
from packhorse.master.whatif.runner import WhatIfRunner
from packhorse.model.access import Credential
from packhorse.model.attempt import StopCause
from packhorse.model.event import Rebalance
from packhorse.model.move import Goal, Move
from packhorse.model.viewer import SEES_ALL
from packhorse.scheduler.rebalance.planner import Proposal, propose
from packhorse.scheduler.rebalance.tentative_cell import FULL_EFFORT, Scope
from packhorse.wire import api


def _propose(cell: Cell, goals: list[api.GoalName] | None) -> Proposal:
    """Plan moves.

    A small cell gets the plan that was previewed. In a large cell, each plan starts at different jobs.
    """
    turn = cell.counters.revision if len(cell.jobs) + len(cell.machines) > FULL_EFFORT // 10 else 0
    return propose(cell, [Goal(each) for each in goals or Goal], Scope(turn=turn))


def _move(move: Move) -> api.TaskMove:
    return api.TaskMove(
        namespace=move.job.namespace,
        job=move.job.name,
        task=move.task,
        source=move.source,
        target=move.target,
        goal=move.goal.value if move.goal else None,
        reason=goal_text(move.goal, move.for_job, SEES_ALL),
    )


def _round(cell: Cell) -> api.RoundStatus:
    stopping = map(cell.occupants.at, cell.occupants.stopping().nonzero()[0].tolist())
    leaving = [(job, each) for job, each in stopping if each.stop is StopCause.MIGRATED]
    leaving += [(job, job.assignments[each]) for job in cell.jobs.values() if job.moving for each in job.moving]
    under_way = [
        api.TaskMove(
            namespace=job.key.namespace,
            job=job.key.name,
            task=old.task,
            source=old.machine,
            target=next((each.machine for each in job.of_task(old.task) if each.active and each.id > old.id), None),
        )
        for job, old in sorted(leaving, key=lambda each: (each[0].key, each[1].task))
    ]
    return api.RoundStatus(under_way=under_way, waiting=list(map(_move, cell.round.moves)))


def _plan(cell: Cell, proposal: Proposal, *, applied: bool) -> api.RebalancePlan:
    return api.RebalancePlan(
        moves=list(map(_move, proposal.moves)),
        emptied=sorted(proposal.emptied),
        unblocked=[api.JobName(*each) for each in proposal.unblocked],
        complete=proposal.complete,
        applied=applied,
        round=_round(cell),
    )


@get("/plan", opt=rights.OPERATOR)
async def preview(
    runner: WhatIfRunner, caller: Credential, goal: list[api.GoalName] | None = None
) -> api.RebalancePlan:
    """Preview the moves that rebalancing would make now. `goal` limits the plan to those goals."""
    return await runner.read(caller.digest, SEES_ALL, lambda cell: _plan(cell, _propose(cell, goal), applied=False))


@post("/", status_code=200, opt=rights.OPERATOR)
async def rebalance(
    data: api.RebalanceRequest, leader: Leader, runner: WhatIfRunner, writer: IdempotentWriter
) -> api.RebalancePlan:
    """Plan a round of rebalancing, and start its moves. They replace any moves that have not yet started."""
    # The cell may change meanwhile, but each move is verified when its turn comes.
    proposal = await runner.read(writer.caller.digest, SEES_ALL, lambda cell: _propose(cell, data.goals))

    def apply(cell: Cell) -> api.RebalancePlan:
        plan = _plan(cell, proposal, applied=True)
        leader.tell(Rebalance(proposal.moves))
        return plan

    return await writer.change(apply)


@get("/", opt=rights.OPERATOR)
async def round_status(leader: Leader) -> api.RoundStatus:
    """List the rebalancing moves that are under way or waiting for their turn."""
    return await leader.ask(_round)


@delete("/", status_code=200, opt=rights.OPERATOR)
async def cancel(leader: Leader, writer: IdempotentWriter) -> api.RoundStatus:
    """Cancel the rebalancing moves that have not yet started. The reply shows the round before the cancellation."""

    def apply(cell: Cell) -> api.RoundStatus:
        before = _round(cell)
        leader.tell(Rebalance([]))
        return before

    return await writer.change(apply)


router = Router("/v1/rebalance", route_handlers=[preview, rebalance, round_status, cancel])
