"""Rows for sweeps, gangs, pipelines and schedules."""

from benchmarks.wide import calls, inputs
from benchmarks.wide.cell import Cell
from benchmarks.wide.row import Action, Actions, row
from benchmarks.workloads import Document


@row("run a sweep, a tenth at a time", 300, "tasks")
def sweep(cell: Cell, tasks: int) -> Actions:
    # A fake agent's task never exits by itself, so each one ends at its time limit.
    job = inputs.batch(cell.rng, "sweep", tasks, parallelism=max(1, tasks // 10), max_runtime="100ms")
    yield Action(
        calls.submit(cell, [job]),
        done=lambda: any(each.ended for each in cell.client.jobs(namespace="default")),
        check=lambda: cell.client.summary("sweep").counts == {"failed": tasks},
    )


@row("start one large gang", 100, "tasks")
def large_gang(cell: Cell, tasks: int) -> Actions:
    gang = inputs.batch(cell.rng, "training", tasks, gang=True, resources={"cpu": 4, "memory": "16Gi", "gpu": 2})
    yield Action(calls.submit(cell, [gang]), done=lambda: cell.runs(tasks))


@row("start many gangs", 20, "gangs")
def many_gangs(cell: Cell, count: int) -> Actions:
    gangs = [inputs.batch(cell.rng, f"gang-{at}", (2, 8, 4, 6)[at % 4], gang=True) for at in range(count)]
    for gang in gangs:
        gang["resources"]["gpu"] = 1
    yield Action(calls.submit(cell, gangs), done=lambda: cell.runs(inputs.tasks_of(gangs)))


@row("start a pipeline of 4 stages", 25, "jobs in a stage")
def pipeline(cell: Cell, width: int) -> Actions:
    jobs = [inputs.batch(cell.rng, f"stage-0-{at}") for at in range(width)]
    for _ in range(3):
        earlier = inputs.names_of(jobs[-width:])
        for _ in range(width):
            after = [{"job": name, "until": "healthy"} for name in cell.rng.sample(earlier, min(3, width))]
            jobs.append(inputs.batch(cell.rng, f"stage-{len(jobs) // width}-{len(jobs) % width}", after=after))
    yield Action(calls.submit(cell, jobs), done=lambda: cell.runs(len(jobs)))


def _scheduled(cell: Cell, count: int) -> list[Document]:
    """Describe jobs that are due only on a leap day, so that none starts by itself during a measurement."""
    zones = ("UTC", "Europe/Berlin", "America/New_York", "Asia/Tokyo")
    times = (f"{cell.rng.randrange(60)} {cell.rng.randrange(24)} 29 2 *" for _ in range(count))
    schedules = ({"cron": each, "time_zone": cell.rng.choice(zones)} for each in times)
    return [inputs.batch(cell.rng, f"report-{at}", schedule=each) for at, each in enumerate(schedules)]


@row("submit scheduled jobs", 50, "jobs")
def schedule(cell: Cell, count: int) -> Actions:
    yield Action(
        calls.submit(cell, _scheduled(cell, count)),
        check=lambda: sum(bool(job.next_run_at) for job in cell.client.jobs()) == count,
    )


@row("run scheduled jobs now", 50, "jobs")
def run_scheduled(cell: Cell, count: int) -> Actions:
    cell.client.submit(*(jobs := _scheduled(cell, count)))
    yield Action(calls.submit(cell, jobs, again=True), done=lambda: cell.runs(count))
