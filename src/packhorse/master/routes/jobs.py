"""Serves the routes that submit, change and show jobs."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal

from litestar import Request, Response, Router, delete, get, post
from litestar.params import Parameter
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.admission.infeasible import why_infeasible
from packhorse.control.admission.versions import has_a_run_under_way
from packhorse.formats.jobfile.reading import read_each_job
from packhorse.master.agents.links import Links, NoAnswerError
from packhorse.master.core.leader import Leader
from packhorse.master.http import given_secrets, rights
from packhorse.master.http.idempotency import IdempotentWriter
from packhorse.master.http.paging import After, Limit, Page, PageNames
from packhorse.master.http.parameters import IfVersion
from packhorse.master.slicing import in_slices
from packhorse.master.views import why
from packhorse.master.views.job_notes import next_run_text, overdue_text, unapproved_text
from packhorse.master.views.job_status import JobView, require_part
from packhorse.master.views.task_states import TaskStates
from packhorse.model import event as events
from packhorse.model.access import Credential, Role
from packhorse.model.attempt import Assignment, Phase
from packhorse.model.job import MAX_REPLICAS, Job, JobKey, JobSpec
from packhorse.model.names import JOB_NAME
from packhorse.model.parts import MAIN
from packhorse.model.quantities import count
from packhorse.model.viewer import Viewer
from packhorse.scheduler.reasons import funnel_text
from packhorse.wire import api
from packhorse.wire.link import MAX_LOG_CHUNK_BYTES, LogChunk, ReadLog

_MOST_PREVIOUS = 100
_TASKS_IN_A_TURN, _MOST_TURNS = 1000, 500
_ChangeKind = Literal["promoted", "stopped", "removed"] | None
# The routes that are called most have only one dependency, because Litestar starts a task for each of several.
_Polled = Request[Viewer, Credential, Any]
_JOB = "/{namespace:str}/{name:str}"


def _version(cell: Cell, key: JobKey) -> int:
    return cell.jobs[key].job.version if key in cell.jobs else 0


def _apply(
    writer: IdempotentWriter, event: events.Event[object], keys: list[JobKey], kind: _ChangeKind = None
) -> list[api.JobChange]:
    """Apply an event, and report what it did to each job. `kind` overrides the reported kind of change."""
    cell = writer.leader.cell
    earlier = [(_version(cell, key), key in cell.jobs and has_a_run_under_way(cell.jobs[key])) for key in keys]
    writer.leader.tell(event)
    changes = []
    for key, (before, was_under_way) in zip(keys, earlier, strict=True):
        version = _version(cell, key) or before
        change = kind or ("unchanged" if version == before else "updated" if before else "created")
        answer = api.JobChange(name=key.name, namespace=key.namespace, version=version, change=change)
        if not kind:
            job = cell.jobs[key]
            is_new_run = change == "updated" and len(job.current) == 1 and not getattr(event, "again", False)
            warning = _warning(cell, job, writer.viewer, starts_over=was_under_way and is_new_run)
            answer = structs.replace(answer, warning=warning, note=_note(job, event, changed=version != before))
        changes.append(answer)
    return changes


def _warning(cell: Cell, job: JobState, viewer: Viewer, *, starts_over: bool) -> str:
    parts = []
    if starts_over:
        parts.append("this change needs a restart, so the run that was under way is stopped and starts over")
    if overdue := overdue_text(cell, job):
        parts.append(overdue)
    if funnel := why_infeasible(cell, job):
        parts.append(f"it will wait until the cell has a machine for it, as {funnel_text(funnel, viewer)}")
    return "; ".join(parts)


def _note(job: JobState, event: events.Event[object], *, changed: bool) -> str:
    if job.complete and job.results and not job.spec.schedule and (changed or isinstance(event, events.Scale)):
        return "it has ended, and keeps its result; `packhorse run --again` runs it afresh"
    return (next_run_text(job) or unapproved_text(job)) if changed else ""


async def _catch_up(leader: Leader, keys: Iterable[JobKey]) -> None:
    """Work out the states of large jobs' tasks in slices, so that a view of them holds up no other caller."""

    def turns(key: JobKey) -> Iterator[None]:
        for _ in range(_MOST_TURNS):  # A job may change faster than this goes.
            is_done = (job := leader.cell.jobs.get(key)) is None or TaskStates(leader.cell, job).catch_up(
                _TASKS_IN_A_TURN
            )
            yield
            if is_done:
                return

    await in_slices(chain.from_iterable(map(turns, keys)))


async def read_jobs(data: api.SubmitRequest, leader: Leader, caller: Credential) -> list[JobSpec]:
    """Parse the jobs of a request, and check that the caller may deploy them."""
    specs = list(filter(None, await in_slices(read_each_job(data.jobs, leader.policies))))
    for namespace in dict.fromkeys(spec.namespace for spec in specs):
        rights.check_role(caller, Role.DEPLOYER, namespace)
    return specs


async def change_job(
    writer: IdempotentWriter,
    event: events.Event[object],
    key: JobKey,
    kind: _ChangeKind = None,
    *,
    if_version: int | None = None,
) -> api.JobChange:
    """Apply an event to one job. Refuse it if `if_version` is given and the job has another version."""

    def apply(cell: Cell) -> api.JobChange:
        if if_version not in (None, version := cell.job(key).job.version):
            raise events.RefusedError(f"{key} has changed to version {version} meanwhile; look again")
        return _apply(writer, event, [key], kind)[0]

    return await writer.change(apply)


@post("/", status_code=200, opt=rights.DEPLOYER | rights.CHECKS_BODY)
async def submit(data: api.SubmitRequest, writer: IdempotentWriter) -> list[api.JobChange]:
    """Create or update jobs, and set secrets.

    Either every change is made or none is. A job or secret that already matches the request is left alone.
    """
    leader, vault, caller = writer.leader, writer.vault, writer.caller
    specs = await read_jobs(data, leader, caller)
    given = given_secrets.checked(data.secrets, caller)

    def apply(cell: Cell) -> list[api.JobChange]:
        new = (each for each in given if not given_secrets.is_stored(each, vault, cell))
        secrets = tuple(given_secrets.sealed(each, vault, leader.wall_s) for each in new)
        return _apply(writer, events.Submit(specs, data.again, secrets=secrets), [spec.key for spec in specs])

    return await writer.change(apply)


@get("/", opt=rights.VIEWER)
async def list_jobs(
    request: _Polled, leader: Leader, page: Page, namespace: str | None = None, containing: str = ""
) -> Response[list[api.JobSummary]]:
    """List the jobs of one namespace, or of every namespace that the token can see.

    `containing` keeps only the jobs that have that text in their names.
    """
    viewer = request.user
    if namespace is not None:
        rights.check_sees(request.auth, namespace)

    def choose(cell: Cell) -> tuple[PageNames, list[JobKey]]:
        names = filter(viewer.sees, cell.tenants) if namespace is None else [namespace]
        found = (job for name in names for key, job in cell.tenant(name).jobs.items() if containing in key.name)
        jobs = {",".join(job.key): job for job in found}  # A comma sorts before every character that a name can hold.
        cut = page.cut(jobs, lambda name: 10 + max(jobs[name].spec.replicas, len(jobs[name].assignments)) // 4)
        return cut, [jobs[name].key for name in cut.names]

    cut, keys = choose(leader.cell)
    await _catch_up(leader, keys)
    return page.reply(
        await leader.ask(
            lambda cell: [JobView(cell, cell.jobs[key], viewer).summary() for key in keys if key in cell.jobs]
        ),
        cut,
    )


@get(_JOB, opt=rights.VIEWER)
async def job_status(
    namespace: str,
    name: str,
    request: _Polled,
    leader: Leader,
    after: After = "",
    limit: Limit = api.MOST_ON_A_PAGE,
    wanted: Annotated[api.TaskState | None, Parameter(query="state")] = None,
) -> Response[api.JobStatus]:
    """Get a job and its tasks. `state` keeps only the tasks in that state."""
    page = Page(request, after, limit)

    def status(cell: Cell) -> Response[api.JobStatus]:
        view = JobView(cell, cell.job(JobKey(namespace, name)), request.user)
        cut = page.cut_numbers(partial(view.states.tasks, lambda each: each.state and wanted in (None, each.state)))
        return page.reply(view.status(map(int, cut.names)), cut)

    await _catch_up(leader, [key := JobKey(namespace, name)])
    return await leader.ask_about(key, status)


@get(_JOB + "/summary", opt=rights.VIEWER)
async def job_summary(namespace: str, name: str, request: _Polled, leader: Leader) -> api.JobSummary:
    """Get a job, with counts of its tasks instead of a list."""
    await _catch_up(leader, [key := JobKey(namespace, name)])
    return await leader.ask_about(key, lambda cell: JobView(cell, cell.job(key), request.user).summary())


@post(_JOB + "/scale", status_code=200, opt=rights.DEPLOYER)
async def scale(
    namespace: str, name: str, data: api.ScaleRequest, writer: IdempotentWriter, if_version: IfVersion = None
) -> api.JobChange:
    """Change a job's number of tasks, without restarting the tasks that stay."""
    key = JobKey(namespace, name)
    return await change_job(writer, events.Scale(key, data.replicas), key, if_version=if_version)


@post(_JOB + "/stop", status_code=200, opt=rights.DEPLOYER)
async def stop(namespace: str, name: str, writer: IdempotentWriter, if_version: IfVersion = None) -> api.JobChange:
    """Stop every task of a job. The job stays listed, and submitting it again starts it from the beginning."""
    key = JobKey(namespace, name)
    return await change_job(writer, events.Stop(key), key, "stopped", if_version=if_version)


@post(_JOB + "/restart", status_code=200, opt=rights.DEPLOYER)
async def restart(namespace: str, name: str, writer: IdempotentWriter, if_version: IfVersion = None) -> api.JobChange:
    """Replace every task of a service or a system job.

    The new tasks use the same images, and the restart goes through a trial like any update.
    """
    key = JobKey(namespace, name)
    return await change_job(writer, events.Restart(key), key, if_version=if_version)


@delete(_JOB, status_code=200, opt=rights.DEPLOYER)
async def remove(namespace: str, name: str, writer: IdempotentWriter) -> api.JobChange:
    """Remove a job that has ended. Its decisions stay in the history."""
    key = JobKey(namespace, name)
    return await change_job(writer, events.Remove(key), key, "removed")


@get(_JOB + "/why", opt=rights.VIEWER)
async def explain(
    namespace: str, name: str, leader: Leader, viewer: Viewer, task: int | None = None
) -> api.Explanation:
    """Explain why a job's tasks are where they are, or why they wait.

    Without `task`, the reply covers up to ten tasks, and tasks with problems come first.
    """
    key = JobKey(namespace, name)
    since, known = await leader.ask(lambda cell: (cell.tenant(namespace).record.created_revision, key in cell.jobs))
    if not known and (refusal := await asyncio.to_thread(leader.store.refusal, key, since)):
        return why.explain_refusal(refusal, viewer)
    await _catch_up(leader, [key])
    job, answer = await leader.ask(
        lambda cell: (cell.job(key).job, why.explain_now(JobView(cell, cell.job(key), viewer), task))
    )
    tasks = [explained.index for explained in answer.tasks]
    decisions = await asyncio.to_thread(leader.store.decisions, job, tasks, why.DECISIONS_SHOWN)
    for explained in answer.tasks:
        explained.decisions.extend(why.decision_record(each, viewer) for each in decisions[explained.index])
    return answer


async def _nth_with_output(
    links: Links, placements: list[tuple[int, str]], nth: int, part: str
) -> tuple[int, str] | None:
    """Return the `nth` of these assignments that has output, counting from 1, with its machine.

    Some assignments have none: a failing task is moved, and its version may be rolled back before it starts there.
    """

    async def is_silent(assignment_id: int, machine: str) -> bool:
        with contextlib.suppress(NoAnswerError):
            chunk = await links.ask(
                machine, lambda request_id: ReadLog(request_id, assignment_id, -1, 1, part), LogChunk
            )
            return not (chunk.data or chunk.error)
        return False

    for placement in placements:
        if not await is_silent(*placement) and not (nth := nth - 1):
            return placement
    return None


@get(_JOB + "/tasks/{task:int}/logs", opt=rights.VIEWER)
async def logs(
    namespace: str,
    name: str,
    task: Annotated[int, Parameter(ge=0, le=10 * MAX_REPLICAS)],
    leader: Leader,
    links: Links,
    request: _Polled,
    assignment: int | None = None,
    offset: Annotated[int, Parameter(ge=-(2**62), le=2**62)] = 0,
    limit: Annotated[int, Parameter(ge=1, le=MAX_LOG_CHUNK_BYTES)] = MAX_LOG_CHUNK_BYTES,
    previous: Annotated[int, Parameter(ge=0, le=_MOST_PREVIOUS)] = 0,
    part: Annotated[str, Parameter(pattern=f"^{JOB_NAME.pattern}$")] = MAIN,
) -> api.LogPage:
    """Read a page of a task's output.

    A negative `offset` counts from the end. `previous=N` reads the Nth earlier assignment of the task.

    To follow the output, send back the reply's `assignment` and the next offset. If that assignment is gone, the reply
    is the start of the task's newer assignment.
    """

    def find(cell: Cell) -> tuple[Job, Assignment]:
        job = cell.job(JobKey(namespace, name))
        view = JobView(cell, job, request.user)
        if (shown := view.assignment(task)) is None:
            view.require(task)
            raise events.RefusedError(f"{name}/{task} has not started, so it has no log; see `packhorse why`")
        if previous:
            return job.job, shown
        require_part(job.specs[shown.version], part)
        return job.job, next((each for each in job.of_task(task) if each.id == assignment), shown)

    job, latest = await leader.ask(find)
    assignment_id, machine = latest.id, latest.machine
    try:
        if previous:
            placements = await asyncio.to_thread(leader.store.assignments_of, job, task, 2 * _MOST_PREVIOUS)
            others = [each for each in placements if each[0] != latest.id]
            if len(others) < previous:
                raise NoAnswerError(f"it has been placed only {count(len(placements), 'time')}")
            followed = next((each for each in placements if each[0] == assignment), None)
            assignment_id, machine = (
                followed or await _nth_with_output(links, others, previous, part) or others[previous - 1]
            )
        start = offset if assignment in (None, assignment_id) else 0
        chunk = await links.ask(
            machine, lambda request_id: ReadLog(request_id, assignment_id, start, limit, part), LogChunk
        )
        if chunk.error and (previous or latest.progress.phase is not Phase.STARTING):
            raise NoAnswerError(chunk.error)
    except NoAnswerError as error:
        raise error.after(f"cannot read the log of {name}/{task}") from None
    ended = bool(previous) or not latest.live
    return api.LogPage(
        assignment=assignment_id, machine=request.user.field(machine), offset=chunk.offset, data=chunk.data, ended=ended
    )


router = Router(
    "/v1/jobs",
    route_handlers=[submit, list_jobs, job_status, job_summary, scale, stop, restart, remove, explain, logs],
)
