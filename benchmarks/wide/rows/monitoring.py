"""Rows for what people and programs poll: usage, metrics, discovery and the dashboard."""

import time

from benchmarks.wide.calls import job_path
from benchmarks.wide.cell import Cell
from benchmarks.wide.interfaces import Call, get, post
from benchmarks.wide.layouts import BARE, BUSY, JOBS, MACHINES, STORE_TASKS, TASKS, WEB_TASKS
from benchmarks.wide.row import Action, Actions, row
from packhorse.client import Client, Sample


@row("usage of the cell and its jobs", JOBS, "jobs", BUSY)
def usage(cell: Cell, jobs: int) -> Actions:
    call = Call(
        ["usage"],
        lambda sdk: (sdk.usage(), sdk.cell_usage()),
        lambda api: (api.pages("/v1/usage/jobs"), api.pages("/v1/usage")),
    )
    yield Action(call, shows=[f"job-{at}" for at in range(jobs)])


@row("usage of a large job", WEB_TASKS, "tasks", BUSY)
def job_usage(cell: Cell, tasks: int) -> Actions:
    yield Action(
        Call(["usage", "web"], lambda sdk: sdk.job_usage("web"), get(job_path("web", "/usage"))), shows=["web"]
    )


@row("seed a job's usage", 2000, "samples", BARE)
def seed(cell: Cell, count: int) -> Actions:
    name, now_s, tasks = f"job-{cell.client.cell().revision}", int(time.time()) // 300 * 300, 10
    samples = [
        Sample(now_s - 300 * (1 + at // tasks), 300, cell.rng.randrange(50, 900), cell.rng.randrange(2**26, 2**30))
        for at in range(count)
    ]
    rows = [[each.at, each.seconds, each.cpu_milli, each.memory_bytes] for each in samples]
    lines = (f"{at % tasks},{each.at},{each.cpu_milli}m,{each.memory_bytes}\n" for at, each in enumerate(samples))
    call = Call(
        ["seed", name, "--step", "5m", "--csv", cell.write("task,time,cpu,memory\n" + "".join(lines), ".csv")],
        lambda sdk: sdk.seed(name, samples),
        post(job_path(name, "/usage"), {"samples": rows}),
    )
    yield Action(call, check=lambda: cell.client.seed(name, samples[:1]).known == 1)


@row("metrics", TASKS, "tasks", BUSY)
def metrics(cell: Cell, tasks: int) -> Actions:
    yield Action(Call(api=get("/metrics")), shows=["packhorse_tasks"])


@row("the cell's masters", MACHINES, "machines", BUSY)
def masters(cell: Cell, machines: int) -> Actions:
    yield Action(Call(["masters"], Client.cell, get("/v1/cell")), shows=["leader"])


@row("endpoints of a large job", WEB_TASKS, "tasks", BUSY)
def endpoints(cell: Cell, tasks: int) -> Actions:
    call = Call(["endpoints", "web"], lambda sdk: sdk.endpoints("web"), get(job_path("web", "/endpoints")))
    yield Action(call, shows={task.machine or "" for task in cell.client.status("web").tasks})


@row("list the routes", JOBS, "jobs", BUSY)
def routes(cell: Cell, jobs: int) -> Actions:
    yield Action(Call(["routes"], Client.routes, get("/v1/routes")), shows=_services(cell))


@row("discovery for Traefik", JOBS, "jobs", BUSY)
def traefik(cell: Cell, jobs: int) -> Actions:
    yield Action(Call(api=get("/v1/discovery/traefik")), shows=_services(cell))


@row("discovery for Prometheus", TASKS, "tasks", BUSY)
def prometheus(cell: Cell, tasks: int) -> Actions:
    yield Action(Call(api=get("/v1/discovery/prometheus")), shows=_services(cell))


def _services(cell: Cell) -> list[str]:
    return [job.name for job in cell.client.jobs(namespace="default") if job.kind == "service" and job.name != "store"]


@row("list the volumes", STORE_TASKS, "volumes", BUSY)
def volumes(cell: Cell, count: int) -> Actions:
    call = Call(["volume", "list"], Client.volumes, get("/v1/namespaces/default/volumes"))
    yield Action(call, shows=["store", str(count - 1)])


@row("the dashboard's overview", MACHINES, "machines", BUSY)
def overview(cell: Cell, machines: int) -> Actions:
    paths = ("/v1/machines/map", "/v1/timeline", "/v1/queue", "/v1/savings", "/v1/compliance")
    yield Action(*(Call(api=get(path)) for path in paths), shows=[*cell.machines, "waiting-0"])


@row("the dashboard's page of a large job", WEB_TASKS, "tasks", BUSY)
def job_page(cell: Cell, tasks: int) -> Actions:
    first_tasks = Call(api=lambda api: api.send("GET", job_path("web"), limit=50))
    yield Action(first_tasks, Call(api=get(job_path("web", "/spread"))), shows=["web", "z0", "z1", "z2"])


@row("the dashboard's page of a machine", MACHINES, "machines", BUSY)
def machine_page(cell: Cell, machines: int) -> Actions:
    paths = ("/v1/machines", "/v1/machines/tasks")
    yield Action(*(Call(api=get(path, name=cell.machines[0])) for path in paths), shows=["lodger"])
