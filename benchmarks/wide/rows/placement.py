"""Rows for the rules that steer placement, and for work that has to wait or to preempt."""

from collections import Counter

from benchmarks.wide import calls, inputs
from benchmarks.wide.cell import Cell
from benchmarks.wide.layouts import MACHINES, PREEMPT_FREELY
from benchmarks.wide.row import Action, Actions, row


@row("anti-affinity on one shared label", 100, "jobs")
def anti_affinity(cell: Cell, count: int) -> Actions:
    label = {"tier": "cache"}
    jobs = [
        inputs.service(cell.rng, f"job-{at}", labels=label, anti_affinity=[{"labels": label}]) for at in range(count)
    ]
    yield Action(
        calls.submit(cell, jobs),
        done=lambda: cell.runs(count),
        check=lambda: max(machine.tasks for machine in cell.client.machines()) == 1,
    )


@row("affinity to one shared label", 50, "jobs")
def affinity(cell: Cell, count: int) -> Actions:
    label = {"tier": "database"}
    cell.start(inputs.service(cell.rng, "database", count, labels=label))
    jobs = [inputs.service(cell.rng, f"job-{at}", affinity=[{"labels": label}]) for at in range(count)]
    yield Action(
        calls.submit(cell, jobs),
        done=lambda: cell.runs(2 * count),
        check=lambda: sum(machine.tasks > 0 for machine in cell.client.machines()) == count,
    )


@row("spread with a maximum skew", 300, "tasks")
def spread(cell: Cell, tasks: int) -> Actions:
    web = inputs.service(cell.rng, "web", tasks, spread={"max_skew": {"zone": 1}, "rack": "require", "host": "prefer"})

    def is_even() -> bool:
        zones = Counter[str]()
        for machine in cell.client.machines():
            zones[machine.zone] += machine.tasks
        return max(zones.values()) - min(zones.values()) <= 1

    yield Action(calls.submit(cell, [web]), done=lambda: cell.runs(tasks), check=is_even)


@row("submit 5 system jobs", MACHINES, "machines")
def system_jobs(cell: Cell, machines: int) -> Actions:
    jobs = [inputs.system(cell.rng, f"daemon-{at}") for at in range(5)]
    yield Action(calls.submit(cell, jobs), done=lambda: cell.runs(5 * len(cell.machines)))


def _fill(cell: Cell) -> int:
    """Take all the room with a batch job named `filler`, and return its number of tasks."""
    cell.start(filler := inputs.quarters(cell.rng, "filler", 4 * len(cell.machines)))
    return inputs.tasks_of([filler])


@row("preempt", 200, "tasks")
def preempt(cell: Cell, tasks: int) -> Actions:
    cell.client.change_namespace("default", PREEMPT_FREELY)
    try:
        slots = _fill(cell)
        urgent = inputs.quarters(cell.rng, "urgent", tasks, priority="production")
        yield Action(
            calls.submit(cell, [urgent]),
            done=lambda: cell.has(placed=slots, pending=tasks) and cell.client.summary("urgent").healthy == tasks,
        )
    finally:
        cell.client.change_namespace("default", dict.fromkeys(PREEMPT_FREELY))


@row("submit a backlog to a full cell", 100, "jobs")
def backlog(cell: Cell, count: int) -> Actions:
    _fill(cell)
    jobs = [inputs.batch(cell.rng, f"job-{at}", 3) for at in range(count)]
    yield Action(calls.submit(cell, jobs), done=lambda: cell.has(pending=3 * count))


@row("start a backlog when room is freed", 100, "jobs")
def start_backlog(cell: Cell, count: int) -> Actions:
    _fill(cell)
    cell.client.submit(*(inputs.batch(cell.rng, f"job-{at}", 3) for at in range(count)))
    cell.wait(lambda: cell.has(pending=3 * count), "the backlog to wait")
    yield Action(calls.stop("filler"), done=lambda: cell.runs(3 * count))
