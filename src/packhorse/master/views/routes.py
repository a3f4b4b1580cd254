"""Shows a job's routes, with the number of tasks that serve each."""

from collections import Counter

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.master.views.endpoints import serving_by_version
from packhorse.master.views.route_ports import route_port
from packhorse.wire import api


def routes_of(cell: Cell, job: JobState) -> list[api.RouteStatus]:
    held = cell.routes.held(job.key)
    tasks = serving_by_version(cell, job) if held else Counter[int]()
    return [
        api.RouteStatus(
            host=route.host,
            path=route.path,
            tls=route.tls,
            namespace=job.key.namespace,
            job=job.key.name,
            port=route.port,
            published=(published := cell.routes.publishers.get(route.address) == job.key),
            endpoints=sum(count for version, count in tasks.items() if published and route_port(job, route, version)),
        )
        for route in held
    ]
