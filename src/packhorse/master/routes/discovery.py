"""Serves service discovery to programs and to Prometheus."""

import asyncio
import contextlib
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, cast

from litestar import Router, get
from litestar.params import Parameter
from msgspec import Raw

from packhorse.cell.cell import Cell
from packhorse.master.core.leader import Leader
from packhorse.master.encoding import to_json
from packhorse.master.http import rights
from packhorse.master.http.authentication import check_still_valid
from packhorse.master.slicing import in_slices
from packhorse.master.views.endpoints import endpoints_of, for_prometheus, serving_stamp
from packhorse.model.access import Credential
from packhorse.model.job import JobKey
from packhorse.wire import api


def _targets(leader: Leader, caller: Credential, port: str | None) -> Iterator[list[Raw]]:
    """Yield the encoded targets of each job that the caller can see. The cell may change between jobs."""
    tenants = (tenant for name, tenant in sorted(leader.cell.tenants.items()) if caller.sees(name))
    for key in [key for tenant in tenants for key in tenant.jobs]:
        if (job := (cell := leader.cell).jobs.get(key)) and job.live_count and job.has_ports:
            found = endpoints_of(cell, job, cell.viewer(caller.namespaces), with_unresponsive=True)
            yield [Raw(to_json(each)) for each in for_prometheus(found, port)]


@get("/jobs/{namespace:str}/{name:str}/endpoints", opt=rights.VIEWER)
async def endpoints(
    namespace: str,
    name: str,
    leader: Leader,
    caller: Credential,
    unless: str | None = None,
    wait: Annotated[float, Parameter(ge=0, le=api.LONGEST_WATCH_S)] = api.LONGEST_WATCH_S,
) -> api.Endpoints:
    """List the addresses of a job's healthy tasks.

    To watch them, send the last reply's `tag` as `unless`. The reply then waits up to `wait` seconds for a change.
    """
    key = JobKey(namespace, name)
    seen = None

    def if_changed(cell: Cell) -> api.Endpoints | None:
        nonlocal seen
        check_still_valid(leader, caller)
        job = cell.job(key)
        before = seen
        seen = serving_stamp(job)
        return endpoints_of(cell, job, cell.viewer(caller.namespaces)) if seen != before else None

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(min(wait, (caller.expires_at or float("inf")) - leader.wall_s)):
            while True:
                next_commit = leader.next_commit()
                if (found := await leader.ask(if_changed)) and found.tag != unless:
                    return found
                await next_commit.wait()
    check_still_valid(leader, caller)
    return await leader.ask(lambda cell: endpoints_of(cell, cell.job(key), cell.viewer(caller.namespaces)))


@get("/discovery/prometheus", opt=rights.VIEWER)
async def prometheus(leader: Leader, caller: Credential, port: str | None = None) -> list[dict[str, Any]]:
    """List healthy tasks as targets for Prometheus's `http_sd_configs`.

    The list has every port of every task that the token can see, or only the ports named `port`. A silent machine's
    tasks stay in the list until the machine is lost, so that monitoring can see whether they answer.
    """
    encoded = list(chain.from_iterable(await in_slices(_targets(leader, caller, port))))
    return await leader.ask(lambda _: cast(list[dict[str, Any]], encoded))


router = Router("/v1", route_handlers=[endpoints, prometheus])
