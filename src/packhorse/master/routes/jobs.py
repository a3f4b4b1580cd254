"""Submitting, changing and looking at jobs."""

import asyncio
import contextlib
from typing import Annotated, Literal

from litestar import Response, Router, delete, get, post
from litestar.params import Parameter
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.admission.infeasible import why_infeasible
from packhorse.control.admission.versions import has_a_run_under_way
from packhorse.formats.jobfile.reading import read_job_documents
from packhorse.master.agents.links import Links, NoAnswerError
from packhorse.master.core.leader import Leader
from packhorse.master.crypto.vault import Vault
from packhorse.master.http import given_secrets, rights
from packhorse.master.http.idempotency import IdempotentWriter
from packhorse.master.http.paging import Page
from packhorse.master.http.parameters import IfVersion
from packhorse.master.views import why
from packhorse.master.views.job_notes import next_run_text, overdue_text, unapproved_text
from packhorse.master.views.job_status import JobView, require_part
from packhorse.model import event as events
from packhorse.model.access import Credential
from packhorse.model.attempt import Assignment, Phase
from packhorse.model.job import MAX_REPLICAS, Job, JobKey
from packhorse.model.names import JOB_NAME
from packhorse.model.parts import MAIN
from packhorse.model.quantities import count
from packhorse.scheduler.reasons import funnel_text
from packhorse.wire import api
from packhorse.wire.link import MAX_LOG_CHUNK_BYTES, LogChunk, ReadLog

_MOST_PREVIOUS = 100
_Called = Literal["promoted", "stopped", "removed"] | None
_JOB = "/{namespace:str}/{name:str}"


def _version(cell: Cell, key: JobKey) -> int:
    return cell.jobs[key].job.version if key in cell.jobs else 0


def _apply(leader: Leader, event: events.Event, keys: list[JobKey], called: _Called = None) -> list[api.JobChange]:
    cell = leader.cell
    earlier = [(_version(cell, key), key in cell.jobs and has_a_run_under_way(cell.jobs[key])) for key in keys]
    leader.tell(event)
    changes = []
    for key, (before, was_under_way) in zip(keys, earlier, strict=True):
        version = _version(cell, key) or before
        change = called or ("unchanged" if version == before else "updated" if before else "created")
        answer = api.JobChange(name=key.name, namespace=key.namespace, version=version, change=change)
        if not called:
            job = cell.jobs[key]
            is_new_run = change == "updated" and len(job.current) == 1 and not getattr(event, "again", False)
            warning = _warning(cell, job, starts_over=was_under_way and is_new_run)
            answer = structs.replace(answer, warning=warning, note=_note(job, event, changed=version != before))
        changes.append(answer)
    return changes


def _warning(cell: Cell, job: JobState, *, starts_over: bool) -> str:
    parts = []
    if starts_over:
        parts.append("this change needs a restart, so the run that was under way is stopped and starts over")
    if overdue := overdue_text(cell, job):
        parts.append(overdue)
    if funnel := why_infeasible(cell, job):
        parts.append(f"it will wait until the cell has a machine for it, as {funnel_text(funnel)}")
    return "; ".join(parts)


def _note(job: JobState, event: events.Event, *, changed: bool) -> str:
    if job.complete and job.results and not job.spec.schedule and (changed or isinstance(event, events.Scale)):
        return "it has ended, and keeps its result; `packhorse run --again` runs it afresh"
    return (next_run_text(job) or unapproved_text(job)) if changed else ""


async def change_job(
    writer: IdempotentWriter, event: events.Event, key: JobKey, called: _Called = None, *, if_version: int | None = None
) -> api.JobChange:
    def apply(cell: Cell) -> api.JobChange:
        if if_version not in (None, version := cell.job(key).job.version):
            raise events.RefusedError(f"{key} has changed to version {version} meanwhile; look again")
        return _apply(writer.leader, event, [key], called)[0]

    return await writer.change(apply)


@post("/", status_code=200, opt=rights.SUBMITTER)
async def submit(
    data: api.SubmitRequest, leader: Leader, writer: IdempotentWriter, vault: Vault, caller: Credential
) -> list[api.JobChange]:
    """Create or update jobs, and set secrets: all of them, or none. What is already so is left alone."""
    specs = read_job_documents(data.jobs, leader.policies)
    for spec in specs:
        rights.check_sees(caller, spec.namespace)
    given = given_secrets.checked(data.secrets, caller)

    def apply(cell: Cell) -> list[api.JobChange]:
        new = (each for each in given if not given_secrets.is_stored(each, vault, cell))
        secrets = tuple(given_secrets.sealed(each, vault, leader.wall_s) for each in new)
        return _apply(leader, events.Submit(specs, data.again, secrets=secrets), [spec.key for spec in specs])

    return await writer.change(apply)


@get("/", opt=rights.VIEWER)
async def list_jobs(
    leader: Leader, caller: Credential, page: Page, namespace: str | None = None, containing: str = ""
) -> Response[list[api.JobSummary]]:
    """The jobs of one namespace, or of all that the token is for. `containing` is a part of their names."""
    if namespace is not None:
        rights.check_sees(caller, namespace)

    def summaries(cell: Cell) -> Response[list[api.JobSummary]]:
        names = filter(caller.sees, cell.tenants) if namespace is None else [namespace]
        found = (job for name in names for key, job in cell.tenant(name).jobs.items() if containing in key.name)
        jobs = {",".join(job.key): job for job in found}  # a comma sorts before all that a name can hold
        cut = page.cut(jobs, lambda name: 10 + max(jobs[name].spec.replicas, len(jobs[name].assignments)))
        return page.reply([JobView(cell, jobs[name]).summary() for name in cut.names], cut)

    return await leader.ask(summaries)


@get(_JOB, opt=rights.VIEWER)
async def job_status(
    namespace: str,
    name: str,
    leader: Leader,
    page: Page,
    wanted: Annotated[api.TaskState | None, Parameter(query="state")] = None,
) -> Response[api.JobStatus]:
    """A job, with its tasks, or with those in one `state`."""

    def status(cell: Cell) -> Response[api.JobStatus]:
        view = JobView(cell, cell.job(JobKey(namespace, name)))
        cut = page.cut_numbers([task for task, each in view.states.items() if wanted in (None, each)])
        return page.reply(view.status(map(int, cut.names)), cut)

    return await leader.ask_about(JobKey(namespace, name), status)


@get(_JOB + "/summary", opt=rights.VIEWER)
async def job_summary(namespace: str, name: str, leader: Leader) -> api.JobSummary:
    """A job, with its tasks counted."""
    key = JobKey(namespace, name)
    return await leader.ask_about(key, lambda cell: JobView(cell, cell.job(key)).summary())


@post(_JOB + "/scale", status_code=200, opt=rights.SUBMITTER)
async def scale(
    namespace: str, name: str, data: api.ScaleRequest, writer: IdempotentWriter, if_version: IfVersion = None
) -> api.JobChange:
    """Change the number of tasks, without restarting those that stay."""
    key = JobKey(namespace, name)
    return await change_job(writer, events.Scale(key, data.replicas), key, if_version=if_version)


@post(_JOB + "/stop", status_code=200, opt=rights.SUBMITTER)
async def stop(namespace: str, name: str, writer: IdempotentWriter, if_version: IfVersion = None) -> api.JobChange:
    """Stop every task. The job stays on record, and submitting it starts it afresh."""
    key = JobKey(namespace, name)
    return await change_job(writer, events.Stop(key), key, "stopped", if_version=if_version)


@post(_JOB + "/restart", status_code=200, opt=rights.SUBMITTER)
async def restart(namespace: str, name: str, writer: IdempotentWriter, if_version: IfVersion = None) -> api.JobChange:
    """Replace every task of a service or a system job, with the same images, in an update that is put on trial."""
    key = JobKey(namespace, name)
    return await change_job(writer, events.Restart(key), key, if_version=if_version)


@delete(_JOB, status_code=200, opt=rights.SUBMITTER)
async def remove(namespace: str, name: str, writer: IdempotentWriter) -> api.JobChange:
    """Forget a job that has ended. Its decisions are kept."""
    key = JobKey(namespace, name)
    return await change_job(writer, events.Remove(key), key, "removed")


@get(_JOB + "/why", opt=rights.VIEWER)
async def explain(
    namespace: str, name: str, leader: Leader, caller: Credential, task: int | None = None
) -> api.Explanation:
    """Why tasks are where they are. Without `task`, up to ten, the troubled first."""
    key = JobKey(namespace, name)
    since, known = await leader.ask(lambda cell: (cell.tenant(namespace).record.created_revision, key in cell.jobs))
    if not known and (refusal := await asyncio.to_thread(leader.store.refusal, key, since)):
        return why.explain_refusal(refusal)
    job, answer = await leader.ask(
        lambda cell: (cell.job(key).job, why.explain_now(JobView(cell, cell.job(key)), task))
    )
    tasks = [story.index for story in answer.tasks]
    decisions = await asyncio.to_thread(leader.store.decisions, job, tasks, why.DECISIONS_SHOWN)
    for story in answer.tasks:
        story.decisions.extend(why.decision_record(each, caller.sees) for each in decisions[story.index])
    return answer


async def _nth_with_output(links: Links, stays: list[tuple[int, str]], nth: int, part: str) -> tuple[int, str] | None:
    """A task that keeps failing is moved, and its version may be taken back before it has started there."""

    async def is_silent(stay: int, machine: str) -> bool:
        with contextlib.suppress(NoAnswerError):
            chunk = await links.ask(machine, lambda at: ReadLog(at, stay, -1, 1, part), LogChunk)
            return not (chunk.data or chunk.error)
        return False

    for each in stays:
        if not await is_silent(*each) and not (nth := nth - 1):
            return each
    return None


@get(_JOB + "/tasks/{task:int}/logs", opt=rights.VIEWER)
async def logs(
    namespace: str,
    name: str,
    task: Annotated[int, Parameter(ge=0, le=10 * MAX_REPLICAS)],
    leader: Leader,
    links: Links,
    assignment: int | None = None,
    offset: Annotated[int, Parameter(ge=-(2**62), le=2**62)] = 0,
    limit: Annotated[int, Parameter(ge=1, le=MAX_LOG_CHUNK_BYTES)] = MAX_LOG_CHUNK_BYTES,
    previous: Annotated[int, Parameter(ge=0, le=_MOST_PREVIOUS)] = 0,
    part: Annotated[str, Parameter(pattern=f"^{JOB_NAME.pattern}$")] = MAIN,
) -> api.LogPage:
    """A page of a task's output. A negative `offset` counts from the end, and `previous` counts its other stays.

    To follow, send back the `assignment` and the next offset. If the task has moved on, the reply is the
    start of its newer assignment.
    """

    def find(cell: Cell) -> tuple[Job, Assignment]:
        job = cell.job(JobKey(namespace, name))
        view = JobView(cell, job)
        if (shown := view.assignment(task)) is None:
            view.require(task)
            raise events.RefusedError(f"{name}/{task} has not started, so it has no log; see `packhorse why`")
        if previous:
            return job.job, shown
        require_part(job.specs[shown.version], part)
        return job.job, next((each for each in job.of_task(task) if each.id == assignment), shown)

    job, latest = await leader.ask(find)
    stay, machine = latest.id, latest.machine
    try:
        if previous:
            stays = await asyncio.to_thread(leader.store.stays, job, task, 2 * _MOST_PREVIOUS)
            others = [each for each in stays if each[0] != latest.id]
            if len(others) < previous:
                raise NoAnswerError(f"it has been placed only {count(len(stays), 'time')}")
            followed = next((each for each in stays if each[0] == assignment), None)
            stay, machine = followed or await _nth_with_output(links, others, previous, part) or others[previous - 1]
        start = offset if assignment in (None, stay) else 0
        chunk = await links.ask(machine, lambda at: ReadLog(at, stay, start, limit, part), LogChunk)
        if chunk.error and (previous or latest.progress.phase is not Phase.STARTING):
            raise NoAnswerError(chunk.error)
    except NoAnswerError as error:
        raise events.RefusedError(f"cannot read the log of {name}/{task}: {error}") from None
    ended = bool(previous) or not latest.live
    return api.LogPage(assignment=stay, machine=machine, offset=chunk.offset, data=chunk.data, ended=ended)


router = Router(
    "/v1/jobs",
    route_handlers=[submit, list_jobs, job_status, job_summary, scale, stop, restart, remove, explain, logs],
)
