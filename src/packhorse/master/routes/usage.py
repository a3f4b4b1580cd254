"""Serves the routes that report resource use and seed a job's usage history."""

import asyncio

from litestar import Response, Router, get, post

from packhorse.cell.cell import Cell
from packhorse.control.usage.estimator import measured_s
from packhorse.control.usage.seeding import classify_samples
from packhorse.formats.schema.problems import invalid
from packhorse.master.core.leader import Leader
from packhorse.master.http import rights
from packhorse.master.http.idempotency import IdempotentWriter
from packhorse.master.http.paging import Page
from packhorse.master.views.cell_usage import totals
from packhorse.master.views.compliance import compliance
from packhorse.master.views.job_usage import effort, job_usage, job_usage_detail
from packhorse.master.views.savings import savings
from packhorse.model.access import Credential
from packhorse.model.event import Seed
from packhorse.model.job import JobKey
from packhorse.model.names import JOB_NAME
from packhorse.wire import api

_JOB = "/jobs/{namespace:str}/{name:str}/usage"


@get("/usage", opt=rights.CELL_VIEWER)
async def cell_usage(leader: Leader) -> api.CellUsage:
    """Get the cell's total CPU and memory use, its compliance, and how many machines could be saved."""
    saved = await savings(leader.cell)
    await asyncio.sleep(0)

    def usage(cell: Cell) -> api.CellUsage:
        found = compliance(cell)
        return api.CellUsage(
            machines=int(cell.columns.ready.sum()),
            totals=totals(cell),
            cpu_compliance=found.cpu,
            memory_compliance=found.memory,
            savings=saved,
        )

    return await leader.ask(usage)


@get("/compliance", opt=rights.CELL_VIEWER)
async def cell_compliance(leader: Leader) -> api.CellCompliance:
    """Get only the cell's compliance, which is much quicker than its whole usage."""
    return await leader.ask(compliance)


@get("/usage/jobs", opt=rights.VIEWER)
async def list_usage(
    leader: Leader, caller: Credential, page: Page, namespace: str | None = None
) -> Response[list[api.JobUsage]]:
    """List each job's request, charge, use and suggested request.

    The list covers one namespace, or every namespace that the token can see.
    """
    if namespace is not None:
        rights.check_sees(caller, namespace)

    def usages(cell: Cell) -> Response[list[api.JobUsage]]:
        names = set(filter(caller.sees, cell.tenants)) if namespace is None else {namespace}
        # A comma sorts before every character that a name can hold.
        keys = {",".join(key): key for name in names for key in cell.tenant(name).jobs}
        keys |= {",".join(key): key for key in cell.history.keys() - cell.jobs.keys() if key.namespace in names}
        cut = page.cut(keys, lambda name: effort(cell, keys[name]))
        return page.reply([job_usage(cell, keys[name]) for name in cut.names], cut)

    return await leader.ask(usages)


@get(_JOB, opt=rights.VIEWER)
async def usage_of_job(namespace: str, name: str, leader: Leader) -> api.JobUsageDetail:
    """Get one job's request, charge, use and suggested request, with its use on each day."""
    return await leader.ask(lambda cell: job_usage_detail(cell, JobKey(namespace, name)))


@post(_JOB, status_code=200, opt=rights.SUBMITTER)
async def seed(
    namespace: str, name: str, data: api.SeedRequest, leader: Leader, writer: IdempotentWriter
) -> api.Seeded:
    """Add samples to a job's usage history, even before the job is submitted.

    A sample is `[ended_at, seconds, cpu_milli, memory_bytes]`. A 5-minute interval that already has data is left
    unchanged, so send all the samples of one interval in the same request.
    """
    try:
        event = Seed(JobKey(namespace, JOB_NAME.check(name)), data.samples)
    except ValueError as error:
        raise invalid(str(error)) from None

    def apply(cell: Cell) -> api.Seeded:
        # An empty seed stores the latest measurements, so that their intervals count as known.
        leader.tell(Seed(event.job, []))
        found = classify_samples(cell, event)
        if found.added:
            leader.tell(event)
        return api.Seeded(
            name=name,
            namespace=namespace,
            added=found.added,
            known=found.known,
            out_of_range=found.out_of_range,
            history_s=measured_s(cell, event.job),
        )

    return await writer.change(apply)


router = Router("/v1", route_handlers=[cell_usage, cell_compliance, list_usage, usage_of_job, seed])
