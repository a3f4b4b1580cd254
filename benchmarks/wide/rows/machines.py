"""Rows for machines that join, are listed, and are taken out of service."""

from contextlib import ExitStack

from benchmarks.wide import inputs
from benchmarks.wide.cell import Cell
from benchmarks.wide.interfaces import Call, get, post
from benchmarks.wide.layouts import APART, BUSY, FRESH, MACHINES
from benchmarks.wide.row import Action, Actions, row
from packhorse.client import Client


@row("connect to a cell with 5 system jobs", MACHINES, "machines", FRESH, through=("cli",))
def connect(cell: Cell, machines: int) -> Actions:
    cell.client.submit(*(inputs.system(cell.rng, f"daemon-{at}") for at in range(5)))
    with ExitStack() as agents:
        yield Action(Call(lambda: agents.enter_context(cell.fleet(machines))), done=lambda: cell.runs(5 * machines))


@row("list the machines", MACHINES, "machines", BUSY)
def list_machines(cell: Cell, machines: int) -> Actions:
    yield Action(Call(["machines"], Client.machines, get("/v1/machines")), shows=cell.machines)


@row("drain", 20, "machines")
def drain(cell: Cell, count: int) -> Actions:
    jobs = inputs.services(cell.rng, len(cell.machines) // 2, update={"max_surge": "25%"})
    cell.start(*jobs, inputs.service(cell.rng, "web", 2 * len(cell.machines), update={"max_surge": "10%"}))
    names = cell.rng.sample(cell.machines, count)
    call = Call(["drain", *names], lambda sdk: sdk.drain(*names), post("/v1/machines/drain", {"machines": names}))
    try:
        yield Action(
            call,
            done=lambda: not any(machine.tasks for machine in cell.client.machines(*names)),
            check=lambda: cell.runs(inputs.tasks_of(jobs) + 2 * len(cell.machines)),
        )
    finally:
        cell.client.drain(*names, undo=True)


@row("cordon", 20, "machines", BUSY)
def cordon(cell: Cell, count: int) -> Actions:
    names = cell.rng.sample(cell.machines, count)
    call = Call(["cordon", *names], lambda sdk: sdk.cordon(*names), post("/v1/machines/cordon", {"machines": names}))
    try:
        yield Action(call, check=lambda: all(machine.cordoned for machine in cell.client.machines(*names)))
    finally:
        cell.client.cordon(*names, undo=True)


@row("taint one machine", MACHINES, "machines", BUSY)
def taint(cell: Cell, machines: int) -> Actions:
    name = cell.rng.choice(cell.machines)
    request = post("/v1/machines/taint", {"machine": name, "add": ["repair"]})
    try:
        yield Action(
            Call(["taint", name, "repair"], lambda sdk: sdk.taint(name, "repair"), request),
            check=lambda: cell.client.machines(name)[0].taints,
        )
    finally:
        cell.client.taint(name, remove=["repair"])


def _crowd(cell: Cell) -> None:
    """Run a service with two tasks on each of half the machines, so that its spread needs repair."""
    spare = cell.machines[len(cell.machines) // 2 :]
    cell.client.cordon(*spare)
    cell.start(inputs.service(cell.rng, "web", len(cell.machines), update={"max_surge": "25%"}))
    cell.client.cordon(*spare, undo=True)


def _moves_made(cell: Cell) -> float:
    return cell.master.gauges().get('decisions_total{outcome="migrated"}', 0)


@row("preview a rebalance", MACHINES, "machines")
def preview_rebalance(cell: Cell, machines: int) -> Actions:
    _crowd(cell)
    yield Action(Call(["rebalance"], Client.rebalance, get("/v1/rebalance/plan")), shows=["web", "spread"])


@row("rebalance", MACHINES, "machines")
def rebalance(cell: Cell, machines: int) -> Actions:
    _crowd(cell)
    moved_before = _moves_made(cell)

    def has_moved() -> bool:
        moves = cell.client.rebalance_status()
        is_over = not (moves.under_way or moves.waiting)
        return is_over and _moves_made(cell) > moved_before and cell.runs(len(cell.machines))

    call = Call(
        ["rebalance", "--apply", "--only", "spread"],
        lambda sdk: sdk.rebalance("spread", apply=True),
        post("/v1/rebalance", {"goals": ["spread"]}),
    )
    yield Action(
        call,
        shows=["web"],
        done=has_moved,
        check=lambda: sum(each.tasks > 0 for each in cell.client.machines()) > len(cell.machines) // 2,
    )


@row("retire one machine", MACHINES, "machines", BUSY)
def retire(cell: Cell, machines: int) -> Actions:
    cell.client.register_hosts({"name": "old", "cpu": 1, "memory": "1Gi"})
    cell.client.drain("old")
    call = Call(
        ["retire", "old"], lambda sdk: sdk.remove_machine("old"), post("/v1/machines/remove", {"machine": "old"})
    )
    yield Action(call, check=lambda: cell.master.gauges()['machines{state="ready"}'] == len(cell.machines))


@row("replace the tasks of lost machines", 10, "machines", APART)
def abandon(cell: Cell, count: int) -> Actions:
    prefix, tasks = f"doomed-{cell.client.cell().revision}", 20 * count  # new names for each measurement
    names = [f"{prefix}-{number}" for number in range(count)]
    with cell.fleet(count, prefix):
        cell.start(inputs.batch(cell.rng, "work", tasks, preferences=[f"machine matches {prefix}-*"]))
    cell.wait(lambda: not any(each.connected for each in cell.client.machines(*names)), "the agents to be missed")
    call = Call(["abandon", *names], lambda sdk: sdk.abandon(*names), post("/v1/machines/abandon", {"machines": names}))
    try:
        yield Action(
            call, done=lambda: not any(each.tasks for each in cell.client.machines(*names)) and cell.runs(tasks)
        )
    finally:
        cell.for_each(cell.client.remove_machine, names)
