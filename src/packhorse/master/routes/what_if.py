"""Serves the routes that predict what a change would do. None of them changes the cell."""

from functools import partial

from litestar import Router, get, post

from packhorse.control.whatif.secret_hiding import hidden
from packhorse.formats.jobfile.reading import read_job_text
from packhorse.formats.schema.problems import InvalidInputError, invalid
from packhorse.formats.snapshot import write_snapshot
from packhorse.master.core.leader import Leader
from packhorse.master.crypto.vault import Vault
from packhorse.master.http import given_secrets, rights
from packhorse.master.routes.jobs import read_jobs
from packhorse.master.routes.versions import going_back, versions_of
from packhorse.master.views import forecasts
from packhorse.master.whatif import questions
from packhorse.master.whatif.runner import WhatIfRunner
from packhorse.model.access import Credential
from packhorse.model.event import Event, Promote, Restart, Scale, Stop, Submit
from packhorse.model.job import JobKey
from packhorse.model.viewer import SEES_ALL, SEES_NOTHING, Viewer
from packhorse.wire import api


@post("/plan", status_code=200, opt=rights.DEPLOYER | rights.CHECKS_BODY)
async def plan(
    data: api.SubmitRequest, leader: Leader, runner: WhatIfRunner, vault: Vault, caller: Credential, viewer: Viewer
) -> api.Forecast:
    """Predict what submitting these jobs would change, place and evict.

    If the submission would be refused, this request is refused in the same way.
    """
    specs = await read_jobs(data, leader, caller)
    given = given_secrets.checked(data.secrets, caller)
    submit = Submit(
        specs, data.again, secrets=tuple(given_secrets.sealed(each, vault, leader.wall_s) for each in given)
    )
    return await runner.ask(caller.digest, viewer, partial(questions.plan, submit=submit, viewer=viewer))


@post("/jobs/{namespace:str}/{name:str}/plan", status_code=200, opt=rights.DEPLOYER)
async def plan_action(
    namespace: str,
    name: str,
    data: api.JobAction,
    leader: Leader,
    runner: WhatIfRunner,
    caller: Credential,
    viewer: Viewer,
) -> api.Forecast:
    """Predict what scaling, stopping, restarting, promoting or rolling back a job would do."""
    event = await _event_for(data, key := JobKey(namespace, name), leader)
    return await runner.ask(caller.digest, viewer, partial(forecasts.effect, event=event, key=key, viewer=viewer))


async def _event_for(asked: api.JobAction, key: JobKey, leader: Leader) -> Event[object]:
    if asked.action == "rollback":
        return going_back(*await versions_of(leader, key), asked.version)
    if asked.action != "scale":
        return Stop(key) if asked.action == "stop" else Restart(key) if asked.action == "restart" else Promote(key)
    if asked.replicas is None:
        raise invalid("replicas: this is required")
    return Scale(key, asked.replicas)


@post("/check", status_code=200, opt=rights.DEPLOYER | rights.CHECKS_BODY)
async def check(data: api.JobText, leader: Leader, runner: WhatIfRunner, caller: Credential) -> api.CheckedJobs:
    """Parse the text of a job file, and return its jobs or its problems with their line numbers."""
    try:
        jobs = await runner.read(caller.digest, SEES_NOTHING, lambda _: read_job_text(data.text, list(leader.policies)))
        return api.CheckedJobs(jobs=jobs, problems=[])
    except InvalidInputError as error:
        found = [(f"line {each.line}: " * bool(each.line), each) for each in error.problems[:100]]
        return api.CheckedJobs(jobs=[], problems=[api.FieldProblem(e.field, f"{at}{e.message}") for at, e in found])


@post("/what-if", status_code=200, opt=rights.OPERATOR)
async def what_if(data: api.WhatIf, runner: WhatIfRunner, caller: Credential) -> api.Forecast:
    """Predict the effect of other machines, jobs or policies, how many more tasks fit, or what to buy."""
    return await runner.ask(caller.digest, SEES_ALL, partial(questions.what_if, question=data))


@get("/snapshot", opt=rights.OPERATOR, media_type="application/octet-stream")
async def snapshot(runner: WhatIfRunner, caller: Credential) -> bytes:
    """Download the cell without its secrets, as a file for `packhorse what-if --snapshot`."""
    return await runner.ask(caller.digest, SEES_ALL, lambda capture, _: write_snapshot(hidden(capture)))


router = Router("/v1", route_handlers=[plan, plan_action, check, what_if, snapshot])
