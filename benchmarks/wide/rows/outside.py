"""Rows for work that others place or run: outside schedulers, frameworks, leased slots and virtual machines."""

from benchmarks import rig
from benchmarks.wide import calls, inputs
from benchmarks.wide.cell import Cell
from benchmarks.wide.interfaces import Api, Call, get, post, send
from benchmarks.wide.layouts import BUSY, FIXED, FRESH, MACHINES, TASKS
from benchmarks.wide.row import Action, Actions, row
from benchmarks.workloads import Document
from packhorse.client import Client
from packhorse.scheduling import Framework, Offer

_NO_CLI = ("sdk", "api")


@row("jobs for an outside scheduler", 50, "jobs")
def outside_scheduler(cell: Cell, count: int) -> Actions:
    jobs = [job | {"scheduler": "outside"} for job in inputs.mixed(cell.rng, count)]
    settings = f"PACKHORSE_CONFIG={cell.master.directory / 'client.toml'}"
    command = ["env", settings, str(rig.PACKHORSE), "scheduler", "--name", "outside"]
    with rig.daemon(command, cell.new_path(".log"), lambda: any(each.replicas for each in cell.client.schedulers())):
        while True:
            yield Action(calls.submit(cell, jobs), done=lambda: cell.runs(inputs.tasks_of(jobs)))
            cell.clear()


@row("a scheduler's first copy of the cell", TASKS, "tasks", BUSY)
def first_sync(cell: Cell, tasks: int) -> Actions:
    yield Action(Call(api=post("/v1/schedulers/outside/sync", {"replica": "first"})), shows=cell.machines)


@row("a framework takes offers", 100, "tasks", FIXED, through=_NO_CLI)
def offers(cell: Cell, tasks: int) -> Actions:
    task = {"kind": "batch", "command": ["render"], "resources": {"cpu": 1, "memory": "1Gi"}}
    jobs = [{"name": f"frames-{at}", "replicas": min(10, tasks - at)} for at in range(0, tasks, 10)]

    def through_sdk(sdk: Client) -> None:
        left = list(jobs)

        def answer(offer: Offer) -> None:
            if left and offer.accept(left[-1]):
                left.pop()
            if not left:
                framework.stop()

        (framework := Framework(sdk, "render", task, answer)).run()

    def through_api(api: Api) -> None:
        path, left = "/v1/frameworks/render", list(jobs)
        api.send("PUT", path, {"task": task})
        while left:
            for offer in api.send("GET", f"{path}/offers", wait=1)["offers"][: len(left)]:
                api.send("POST", f"{path}/offers/{offer['id']}/accept", {"jobs": [task | left.pop()]})
        api.send("DELETE", path)

    yield Action(Call(sdk=through_sdk, api=through_api), done=lambda: cell.runs(tasks))


@row("lease, renew and release slots", 50, "slots", FIXED, through=_NO_CLI)
def leases(cell: Cell, count: int) -> Actions:
    sizes = [inputs.resources(cell.rng) for _ in range(5)]
    functions = [{"name": f"function-{at % 5}", "resources": sizes[at % 5], "ttl": "5m"} for at in range(count)]

    def through_sdk(sdk: Client) -> object:
        held = [sdk.renew(lease, idle=True) for lease in [sdk.lease(each) for each in functions]]
        for lease in held:
            sdk.release(lease)
        return held

    def through_api(api: Api) -> object:
        held = [api.send("POST", "/v1/leases", each) for each in functions]
        paths = [f"/v1/leases/default/{lease['function']}/{lease['id']}" for lease in held]
        for path in paths:
            api.send("POST", f"{path}/renew", {"idle": True})
        for path in paths:
            api.send("DELETE", path)
        return held

    yield Action(Call(sdk=through_sdk, api=through_api), shows=inputs.names_of(functions))


def _hosts(cell: Cell, count: int) -> list[Document]:
    sizes = (cell.rng.choice((32, 64, 96)) for _ in range(count))
    return [
        {"name": f"host-{at}", "cpu": cores, "memory": f"{4 * cores}Gi", "zone": f"z{at % 3}"}
        for at, cores in enumerate(sizes)
    ]


@row("register hosts", MACHINES, "hosts", FRESH, through=_NO_CLI)
def register_hosts(cell: Cell, count: int) -> Actions:
    hosts = _hosts(cell, count)
    call = Call(sdk=lambda sdk: sdk.register_hosts(*hosts), api=send("PUT", "/v1/hosts", {"hosts": hosts}))
    yield Action(call, check=lambda: len(cell.client.machines()) == count)


@row("place VMs, and list them", 300, "VMs", FRESH, through=_NO_CLI)
def place_vms(cell: Cell, count: int) -> Actions:
    cell.client.register_hosts(*_hosts(cell, cell.sizing.of(MACHINES)))
    group = {"name": "guests", "replicas": count, "resources": {"cpu": 2, "memory": "8Gi"}}
    yield Action(
        Call(sdk=lambda sdk: sdk.place_vms(group), api=post("/v1/vms", group)),
        Call(sdk=Client.vms, api=get("/v1/vms")),
        check=lambda: sum(vm.action == "start" for vm in cell.client.vms()) == count,
    )
