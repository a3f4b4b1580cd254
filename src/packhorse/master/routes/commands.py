"""Running a command beside a task. The agent keeps its state; the master only checks who asks, and passes it on."""

import logging
from collections.abc import Callable

from litestar import Router, delete, post

from packhorse.cell.cell import Cell
from packhorse.formats.schema.problems import invalid
from packhorse.logbook import event
from packhorse.master.agents.links import Links, NoAnswerError
from packhorse.master.core.leader import Leader
from packhorse.master.http import rights
from packhorse.master.http.authentication import check_still_valid
from packhorse.master.views.job_status import JobView, require_part
from packhorse.model.access import Credential
from packhorse.model.attempt import Assignment
from packhorse.model.event import RefusedError
from packhorse.model.job import JobKey
from packhorse.wire import api
from packhorse.wire import link as wire

_SESSION = "/exec/{session:str}"

log = logging.getLogger(__name__)


async def _proxy(links: Links, machine: str, build: Callable[[int], wire.ExecRequest]) -> wire.ExecReply:
    try:
        reply = await links.ask(machine, build, wire.ExecReply)
    except NoAnswerError as error:
        raise RefusedError(f"the command cannot be reached: {error}") from None
    if reply.error:
        raise RefusedError(f"cannot run the command: {reply.error}")
    return reply


def _find(leader: Leader, key: JobKey, session: str) -> tuple[str, int, str]:
    """The machine, the assignment and the agent's name for it."""
    job, (number, _, name) = leader.cell.job(key), session.partition("-")
    if (assignment := job.assignments.get(int(number) if number.isdecimal() and len(number) < 20 else 0)) is None:
        raise RefusedError("the command is over, since its task is")
    return assignment.machine, assignment.id, name


@post("/tasks/{task:int}/exec", status_code=200, opt=rights.SUBMITTER)
async def begin(
    namespace: str, name: str, task: int, data: api.ExecRequest, leader: Leader, links: Links, caller: Credential
) -> api.ExecSession:
    """Start a command as the task's user, with its variables and limits. It is killed a minute after the last read."""
    if not data.command[0] or any("\0" in each for each in data.command):
        raise invalid("command must name a program, and have no NUL in it")

    def find(cell: Cell) -> Assignment:
        view = JobView(cell, cell.job(JobKey(namespace, name)))
        view.require(task)
        if (shown := view.assignment(task)) is None or not shown.live:
            raise RefusedError(f"{name}/{task} is not running; see `packhorse why`")
        require_part(view.job.specs[shown.version], data.part)
        return shown

    found, size = await leader.ask(find), (data.size.rows, data.size.columns) if data.size else None
    log.info(
        "%s runs %r in task %s of %s",
        caller.subject,
        data.command[0][:100],
        task,
        found.job,
        extra=event("exec.started", caller=caller.subject, job=found.job, task=task, machine=found.machine),
    )
    reply = await _proxy(
        links,
        found.machine,
        lambda at: wire.ExecOpen(at, found.id, data.part, tuple(data.command), data.terminal, size),
    )
    return api.ExecSession(id=f"{found.id}-{reply.session}", machine=found.machine)


@post(_SESSION + "/read", status_code=200, opt=rights.SUBMITTER)
async def read(
    namespace: str, name: str, session: str, leader: Leader, links: Links, caller: Credential
) -> api.ExecOutput:
    """What it has written since the last read. This waits up to 5 s for something."""
    machine, assignment, own = _find(leader, JobKey(namespace, name), session)
    reply = await _proxy(links, machine, lambda at: wire.ExecRead(at, assignment, own))
    check_still_valid(leader, caller)
    return api.ExecOutput(output=reply.output, errors=reply.errors, exit_code=reply.code)


@post(_SESSION + "/write", status_code=200, opt=rights.SUBMITTER)
async def write(namespace: str, name: str, session: str, data: api.ExecInput, leader: Leader, links: Links) -> bool:
    """False means that it has yet to take the last input, and this is to be sent again."""
    machine, assignment, own = _find(leader, JobKey(namespace, name), session)
    size = (data.size.rows, data.size.columns) if data.size else None
    return not (
        await _proxy(links, machine, lambda at: wire.ExecWrite(at, assignment, own, data.data, data.end, size))
    ).busy


@delete(_SESSION, opt=rights.SUBMITTER)
async def end(namespace: str, name: str, session: str, leader: Leader, links: Links) -> None:
    """Kill it."""
    machine, assignment, own = _find(leader, JobKey(namespace, name), session)
    await _proxy(links, machine, lambda at: wire.ExecClose(at, assignment, own))


router = Router("/v1/jobs/{namespace:str}/{name:str}", route_handlers=[begin, read, write, end])
