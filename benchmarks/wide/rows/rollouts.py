"""Rows for updating services and system jobs."""

import itertools
from collections.abc import Callable

from benchmarks.wide import calls, inputs
from benchmarks.wide.calls import job_path
from benchmarks.wide.cell import Cell
from benchmarks.wide.interfaces import Call, get, post
from benchmarks.wide.layouts import BARE, MACHINES
from benchmarks.wide.row import Action, Actions, row
from benchmarks.workloads import Document

# A task is healthy after a second, so each step of a rollout takes that long. Large surges keep the steps few.
_TASKS = 200
# Each version is approved as soon as it runs, so that the next update starts from an approved version.
_NO_TRIAL = {"soak": "0s", "trial": "0s"}


def _start_web(cell: Cell, tasks: int, **update: object) -> Document:
    cell.start(web := inputs.service(cell.rng, "web", tasks, update=_NO_TRIAL | update))
    return web


def _release(job: Document, number: int) -> Document:
    return job | {"env": {"RELEASE": str(number)}}


def _rolled_out(cell: Cell, tasks: int) -> Callable[[], bool]:
    """Return a test of whether a later version of `web` than the present one has replaced every task."""
    present = cell.client.summary("web").version

    def is_rolled_out() -> bool:
        job = cell.client.summary("web")
        return job.version > present and job.state == "running" and job.healthy == tasks and cell.runs(tasks)

    return is_rolled_out


def _awaits_promotion(cell: Cell) -> bool:
    return cell.client.summary("web").rollout == "awaiting_promotion"


@row("rolling update", _TASKS, "tasks")
def update(cell: Cell, tasks: int) -> Actions:
    web = _start_web(cell, tasks, max_surge="25%")
    for number in itertools.count():
        yield Action(calls.submit(cell, [_release(web, number)]), done=_rolled_out(cell, tasks))


@row("rolling update, 300 tasks at a time", 300, "tasks")
def update_in_small_steps(cell: Cell, tasks: int) -> Actions:
    web = _start_web(cell, tasks, max_surge=cell.sizing.of(300) // cell.sizing.factor)
    for number in itertools.count():
        yield Action(calls.submit(cell, [_release(web, number)]), done=_rolled_out(cell, tasks))


@row("update in place", _TASKS, "tasks")
def update_in_place(cell: Cell, tasks: int) -> Actions:
    web = _start_web(cell, tasks)
    for seconds in itertools.count(31):
        yield Action(calls.submit(cell, [web | {"stop_grace": f"{seconds}s"}]), done=_rolled_out(cell, tasks))


@row("start canaries", _TASKS, "tasks")
def canaries(cell: Cell, tasks: int) -> Actions:
    web = _start_web(cell, tasks, max_surge="10%", canary="10%", promote="manual")
    yield Action(calls.submit(cell, [_release(web, 1)]), done=lambda: _awaits_promotion(cell))


@row("promote", _TASKS, "tasks")
def promote(cell: Cell, tasks: int) -> Actions:
    web = _start_web(cell, tasks, max_surge="50%", canary="10%", promote="manual")
    call = Call(["promote", "web"], lambda sdk: sdk.promote("web"), post(job_path("web", "/promote")))
    for number in itertools.count():
        done = _rolled_out(cell, tasks)
        cell.client.submit(_release(web, number))
        cell.wait(lambda: _awaits_promotion(cell), "the canaries")
        yield Action(call, done=done)


@row("roll back from canaries", _TASKS, "tasks")
def roll_back(cell: Cell, tasks: int) -> Actions:
    web = _start_web(cell, tasks, max_surge="50%", canary="50%", promote="manual")
    call = Call(["rollback", "web"], lambda sdk: sdk.rollback("web"), post(job_path("web", "/rollback"), {}))
    for number in itertools.count():
        cell.client.submit(_release(web, number))
        cell.wait(lambda: _awaits_promotion(cell), "the canaries")
        yield Action(call, done=_rolled_out(cell, tasks))


@row("revert on a reported error rate", _TASKS, "tasks")
def revert(cell: Cell, tasks: int) -> Actions:
    web = _start_web(cell, tasks, max_surge="50%", canary="50%", promote="manual")
    call = Call(
        ["namespace", "error-rate", "default", "90%"],
        lambda sdk: sdk.push_error_rate("default", 90),
        post("/v1/namespaces/default/error-rate", {"percent": 90}),
    )
    for number in itertools.count():
        cell.client.submit(_release(web, number))
        cell.wait(lambda: _awaits_promotion(cell), "the canaries")
        try:
            yield Action(call, done=_rolled_out(cell, tasks))
        finally:
            cell.client.push_error_rate("default", 0)


@row("restart", _TASKS, "tasks")
def restart(cell: Cell, tasks: int) -> Actions:
    _start_web(cell, tasks, max_surge="50%")
    call = Call(["restart", "web"], lambda sdk: sdk.restart("web"), post(job_path("web", "/restart")))
    while True:
        yield Action(call, done=_rolled_out(cell, tasks))


@row("update a system job", MACHINES, "machines")
def update_system_job(cell: Cell, machines: int) -> Actions:
    cell.start(job := inputs.system(cell.rng, "web", update=_NO_TRIAL | {"max_unavailable": "50%"}))
    for number in itertools.count():
        yield Action(calls.submit(cell, [_release(job, number)]), done=_rolled_out(cell, len(cell.machines)))


@row("list the versions", 20, "versions", BARE)
def versions(cell: Cell, count: int) -> Actions:
    web = inputs.service(cell.rng, "web", 0)
    for number in range(count):
        cell.client.submit(_release(web, number))
    call = Call(["versions", "web"], lambda sdk: sdk.versions("web"), get(job_path("web", "/versions")))
    yield Action(call, shows=[str(number) for number in range(1, count + 1)])
