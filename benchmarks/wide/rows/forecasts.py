"""Rows for plans, what-ifs and snapshots."""

import json
from typing import Any

from benchmarks import made_up_cluster
from benchmarks.wide import inputs
from benchmarks.wide.calls import job_path
from benchmarks.wide.cell import Cell
from benchmarks.wide.interfaces import Call, post
from benchmarks.wide.layouts import BARE, BUSY, MACHINES, STORE_TASKS, TASKS, WAITING_JOBS
from benchmarks.wide.row import Action, Actions, row
from benchmarks.workloads import Document
from packhorse.client import WhatIf


def _plan(cell: Cell, jobs: list[Document]) -> Call:
    return Call(["plan", *cell.job_files(jobs)], lambda sdk: sdk.plan(*jobs), post("/v1/plan", {"jobs": jobs}))


def _what_if(options: list[str], **question: Any) -> Call:
    return Call(["what-if", *options], lambda sdk: sdk.what_if(WhatIf(**question)), post("/v1/what-if", question))


@row("plan one large job", 500, "tasks", BUSY)
def plan_large(cell: Cell, tasks: int) -> Actions:
    yield Action(_plan(cell, [inputs.service(cell.rng, "new", tasks)]), shows=["new", "created"])


@row("plan many small jobs", 50, "jobs", BUSY)
def plan_many(cell: Cell, count: int) -> Actions:
    jobs = inputs.mixed(cell.rng, count, "new")
    yield Action(_plan(cell, jobs), shows=inputs.names_of(jobs))


@row("plan a restart", STORE_TASKS, "tasks", BUSY)
def plan_restart(cell: Cell, tasks: int) -> Actions:
    yield Action(Call(api=post(job_path("store", "/plan"), {"action": "restart"})), shows=["store", str(tasks - 1)])


@row("what if a zone is lost", MACHINES, "machines", BUSY)
def lose(cell: Cell, machines: int) -> Actions:
    yield Action(_what_if(["--lose", "zone == z0"], lose=["zone == z0"]), shows=["web", "lost"])


@row("what if a rack is drained", MACHINES, "machines", BUSY)
def drain(cell: Cell, machines: int) -> Actions:
    yield Action(_what_if(["--drain", "rack == fake-r0"], drain=["rack == fake-r0"]), shows=["web"])


@row("what if machines are added", WAITING_JOBS, "machines", BUSY)
def add(cell: Cell, count: int) -> Actions:
    large = {"name": "large", "count": count, "cpu": 64, "memory": "256Gi"}
    yield Action(_what_if(["--add", json.dumps(large)], add=[large]), shows=[f"waiting-{count - 1}"])


@row("how many more tasks fit", MACHINES, "machines", BUSY)
def fit(cell: Cell, machines: int) -> Actions:
    job = inputs.quarters(cell.rng, "new", 1)
    yield Action(_what_if(["--fit", str(*cell.job_files([job]))], fit=[job]), shows=["new"])


@row("what to buy", WAITING_JOBS, "waiting jobs", BUSY)
def buy(cell: Cell, count: int) -> Actions:
    large = {"name": "large", "cpu": 64, "memory": "256Gi"}
    yield Action(_what_if(["--shape", json.dumps(large)], buy=[large]), shows=["large", str(count)])


@row("compare two policies", TASKS, "tasks", BUSY)
def compare_policies(cell: Cell, tasks: int) -> Actions:
    yield Action(_what_if(["--policy", "best-fit"], policy="best-fit"), shows=["best-fit"])


@row("save a snapshot", TASKS, "tasks", BUSY)
def snapshot(cell: Cell, tasks: int) -> Actions:
    path = cell.new_path()
    call = Call(
        ["snapshot", path],
        lambda sdk: path.write_bytes(sdk.snapshot()),
        lambda api: path.write_bytes(api.http.get("/v1/snapshot").raise_for_status().content),
    )
    yield Action(call, check=lambda: path.stat().st_size > tasks)


@row("what-if on a snapshot", TASKS, "tasks", BUSY, through=("cli",))
def what_if_offline(cell: Cell, tasks: int) -> Actions:
    (path := cell.new_path()).write_bytes(cell.client.snapshot())
    yield Action(Call(["what-if", "--snapshot", path, "--lose", "rack == fake-r0"]), shows=["web", "lost"])


@row("what-if on a Kubernetes cluster", 30, "nodes", BARE, through=("cli",))
def what_if_kubernetes(cell: Cell, nodes: int) -> Actions:
    made_up_cluster.write_cluster(path := cell.new_path(".json"), nodes, 15 * nodes, cell.rng.getrandbits(32))
    yield Action(Call(["what-if", "--snapshot", path, "--lose", "ip-10-0-0-0.internal"]), shows=["lost"])
