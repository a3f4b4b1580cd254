"""Rows for work that others place or run: outside schedulers, frameworks, leased slots and virtual machines."""

import itertools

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
_GUEST: Document = {"resources": {"cpu": 2, "memory": "8Gi"}}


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


@row("a framework takes offers", 12, "jobs", FIXED, through=_NO_CLI)
def offers(cell: Cell, count: int) -> Actions:
    task = {"kind": "batch", "command": ["render"], "resources": {"cpu": 1, "memory": "1Gi"}}
    # Jobs of eight tasks fill a machine exactly, so every offer holds a whole job.
    jobs = [{"name": f"frames-{at}", "replicas": 8} for at in range(count)]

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

    yield Action(Call(sdk=through_sdk, api=through_api), done=lambda: cell.runs(8 * count))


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
    group = _GUEST | {"name": "guests", "replicas": count}
    yield Action(
        Call(sdk=lambda sdk: sdk.place_vms(group), api=post("/v1/vms", group)),
        Call(sdk=Client.vms, api=get("/v1/vms")),
        check=lambda: sum(vm.action == "start" for vm in cell.client.vms()) == count,
    )


@row("start, migrate and release one VM", MACHINES, "hosts", FRESH, through=_NO_CLI)
def migrate_vm(cell: Cell, count: int) -> Actions:
    cell.client.register_hosts(*_hosts(cell, 1 + count))
    groups = (_GUEST | {"name": f"guest-{number}"} for number in itertools.count())

    def through_sdk(sdk: Client) -> object:
        [vm] = sdk.place_vms(next(groups))
        sdk.report_vm(vm, "started", vm.host or "")
        moving = sdk.migrate_vm(vm)
        sdk.report_vm(vm, "migrated", moving.to or "")
        sdk.release_vm(vm)
        return moving

    def through_api(api: Api) -> object:
        [vm] = api.send("POST", "/v1/vms", next(groups))
        path = f"/v1/vms/default/{vm['name']}/{vm['index']}"
        api.send("POST", f"{path}/reports", {"news": "started", "host": vm["host"]})
        moving = api.send("POST", f"{path}/migrate", {})
        api.send("POST", f"{path}/reports", {"news": "migrated", "host": moving["to"]})
        api.send("DELETE", path)
        return moving

    yield Action(Call(sdk=through_sdk, api=through_api), shows=["migrate"])
