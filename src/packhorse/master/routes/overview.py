"""The cell, a job's tasks and a machine's, in sum. Those of the whole cell may be some seconds old."""

from typing import Annotated, Literal

from litestar import Router, get
from litestar.params import Parameter
from msgspec import structs

from packhorse.master.core.leader import Leader
from packhorse.master.http import rights
from packhorse.master.overview.overview import Overview
from packhorse.master.overview.tasks import residents_of, task_groups
from packhorse.model.access import Credential
from packhorse.model.job import JobKey
from packhorse.wire import api


@get("/machines/map", opt=rights.VIEWER)
async def machine_map(overview: Overview, known: Annotated[str, Parameter(max_length=64)] = "") -> api.MachineMap:
    """Every machine's place, state and load. With the `known` tag of its layout, that is left out."""
    found = await overview.machine_map()
    return structs.replace(found, layout=None) if known == found.tag else found


@get("/timeline", opt=rights.CELL_VIEWER)
async def timeline(overview: Overview, span: Literal["1h", "1d", "7d"] = "1h") -> list[api.Moment]:
    """The cell's totals while this master has led it. The last is of now."""
    return await overview.moments(span)


@get("/savings", opt=rights.CELL_VIEWER)
async def saved(overview: Overview) -> api.SavedMachines:
    """How many machines the work needs, and how many could go."""
    return await overview.saved()


@get("/queue", opt=rights.VIEWER)
async def queue(overview: Overview, caller: Credential) -> api.Queue:
    """The waiting jobs that the token is for, and the reasons of the first."""
    return await overview.queue(caller)


@get("/jobs/{namespace:str}/{name:str}/spread", opt=rights.VIEWER)
async def spread(namespace: str, name: str, leader: Leader) -> list[api.TaskGroup]:
    """Its placed tasks, by zone and version."""

    key = JobKey(namespace, name)
    return await leader.ask_about(key, lambda cell: task_groups(cell, key))


@get("/machines/tasks", opt=rights.VIEWER)
async def residents(name: str, leader: Leader, caller: Credential) -> list[api.Resident]:
    """What holds room on one machine: up to 1,000 tasks, the oldest first."""

    return await leader.ask(lambda cell: residents_of(cell, name, caller.sees))


router = Router("/v1", route_handlers=[machine_map, timeline, saved, queue, spread, residents])
