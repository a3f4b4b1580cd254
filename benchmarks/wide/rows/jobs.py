"""Rows for submitting, reading, scaling and ending jobs."""

import json
import time
from collections.abc import Iterator

from benchmarks.wide import calls, inputs, layouts
from benchmarks.wide.calls import job_path
from benchmarks.wide.cell import Cell
from benchmarks.wide.interfaces import Api, Call, get, post, send
from benchmarks.wide.layouts import BUSY, FIXED
from benchmarks.wide.row import Action, Actions, row
from packhorse.client import Client


@row("submit one large job, and wait", 1000, "tasks")
def submit_large(cell: Cell, tasks: int) -> Actions:
    web = inputs.service(cell.rng, "web", tasks)

    def through_api(api: Api) -> None:
        api.send("POST", "/v1/jobs", {"jobs": [web]})
        while api.send("GET", job_path("web", "/summary"))["state"] != "running":
            time.sleep(0.1)

    call = Call(["run", *cell.job_files([web]), "--wait"], lambda sdk: (sdk.submit(web), sdk.wait("web")), through_api)
    yield Action(call, check=lambda: cell.runs(tasks))


@row("submit many small jobs", 100, "jobs")
def submit_many(cell: Cell, count: int) -> Actions:
    jobs = inputs.mixed(cell.rng, count)
    yield Action(calls.submit(cell, jobs), done=lambda: cell.runs(inputs.tasks_of(jobs)))


@row("submit jobs that have not changed", 100, "jobs")
def submit_unchanged(cell: Cell, count: int) -> Actions:
    cell.start(*(jobs := [inputs.service(cell.rng, f"job-{at}") for at in range(count)]))
    yield Action(calls.submit(cell, jobs), shows=["unchanged", *inputs.names_of(jobs)])


# Each command is a process that takes far longer to start than its request takes, so the CLI gets fewer jobs.
@row("one-task jobs from 1 caller", 50, "jobs", FIXED, through=("sdk", "api"))
@row("one-task jobs from 1 caller", 2, "jobs", FIXED, through=("cli",))
def one_caller(cell: Cell, count: int) -> Actions:
    yield _one_task_jobs(cell, count, callers=1)


@row("one-task jobs from 16 callers", 100, "jobs", FIXED, through=("sdk", "api"))
@row("one-task jobs from 16 callers", 4, "jobs", FIXED, through=("cli",))
def many_callers(cell: Cell, count: int) -> Actions:
    yield _one_task_jobs(cell, count, callers=16)


def _one_task_jobs(cell: Cell, count: int, callers: int) -> Action:
    submissions = [calls.submit(cell, [inputs.service(cell.rng, f"job-{at}")]) for at in range(count)]
    return Action(*submissions, callers=callers, done=lambda: cell.runs(count))


@row("status of a large job", layouts.WEB_TASKS, "tasks", BUSY)
def status(cell: Cell, tasks: int) -> Actions:
    call = Call(["status", "web"], lambda sdk: sdk.status("web"), get(job_path("web")))
    yield Action(call, shows={task.machine or "" for task in cell.client.status("web").tasks})


@row("summary of a large job", layouts.WEB_TASKS, "tasks", BUSY)
def summary(cell: Cell, tasks: int) -> Actions:
    yield Action(Call(sdk=lambda sdk: sdk.summary("web"), api=get(job_path("web", "/summary"))), shows=[str(tasks)])


@row("list the jobs", layouts.JOBS, "jobs", BUSY)
def list_jobs(cell: Cell, jobs: int) -> Actions:
    yield Action(Call(["status"], Client.jobs, get("/v1/jobs")), shows=[f"job-{at}" for at in range(jobs)])


@row("why, for a large job", layouts.WEB_TASKS, "tasks", BUSY)
def why_placed(cell: Cell, tasks: int) -> Actions:
    call = Call(["why", "web"], lambda sdk: sdk.why("web"), get(job_path("web", "/why")))
    yield Action(call, shows=["web", "running"])


@row("why, for a job that waits", layouts.MACHINES, "machines", BUSY)
def why_pending(cell: Cell, machines: int) -> Actions:
    call = Call(["why", "waiting-0"], lambda sdk: sdk.why("waiting-0"), get(job_path("waiting-0", "/why")))
    yield Action(call, shows=["pending", "CPU"])


@row("watch a job start", 500, "tasks")
def watch(cell: Cell, tasks: int) -> Actions:
    since = cell.client.cell().revision
    cell.start(inputs.service(cell.rng, "web", tasks))

    def through_sdk(sdk: Client) -> set[int]:
        return _first_distinct(tasks, (task.index for news in sdk.watch(since) for task in news.tasks if task.healthy))

    def through_api(api: Api) -> set[int]:
        changes = (task for line in api.lines("/v1/watch", since=since) for task in json.loads(line).get("tasks", ()))
        return _first_distinct(tasks, (task["index"] for task in changes if task["healthy"]))

    yield Action(Call(sdk=through_sdk, api=through_api), shows=[str(index) for index in range(tasks)])


def _first_distinct(count: int, indexes: Iterator[int]) -> set[int]:
    seen = set[int]()
    while len(seen) < count:
        seen.add(next(indexes))
    return seen


@row("scale up", 500, "tasks")
def scale_up(cell: Cell, tasks: int) -> Actions:
    cell.start(inputs.service(cell.rng, "web", 1))
    yield Action(_scale("web", 1 + tasks), done=lambda: cell.runs(1 + tasks))


@row("scale down", 500, "tasks")
def scale_down(cell: Cell, tasks: int) -> Actions:
    cell.start(inputs.service(cell.rng, "web", 1 + tasks))
    yield Action(_scale("web", 1), done=lambda: cell.runs(1))


def _scale(name: str, replicas: int) -> Call:
    request = post(job_path(name, "/scale"), {"replicas": replicas})
    return Call(["scale", name, replicas], lambda sdk: sdk.scale(name, replicas), request)


@row("remove a stopped job", 500, "tasks")
def remove(cell: Cell, tasks: int) -> Actions:
    cell.start(inputs.service(cell.rng, "web", tasks))
    cell.client.stop("web")
    cell.wait(lambda: cell.runs(0), "the job to stop")
    call = Call(["remove", "web"], lambda sdk: sdk.remove("web"), send("DELETE", job_path("web")))
    yield Action(call, check=lambda: not cell.client.jobs(namespace="default"))


@row("stop a job", 10_000, "tasks", layouts.APART)
def stop(cell: Cell, tasks: int) -> Actions:
    cell.start(inputs.service(cell.rng, "web", tasks))
    yield Action(calls.stop("web"), done=lambda: cell.runs(0))


@row("release the volumes of a job", 100, "volumes", layouts.APART)
def release_volumes(cell: Cell, count: int) -> Actions:
    name = f"store-{cell.client.cell().revision}"  # the released volumes of earlier measurements stay
    cell.start(inputs.service(cell.rng, name, count, volumes={"data": "data"}))
    cell.client.stop(name)
    cell.wait(lambda: cell.runs(0), "the job to stop")
    call = Call(
        ["volume", "release", name, "--yes"],
        lambda sdk: sdk.release_volumes(name),
        send("DELETE", job_path(name, "/volumes")),
    )
    yield Action(call, check=lambda: {each.state for each in cell.client.volumes() if each.job == name} == {"released"})
