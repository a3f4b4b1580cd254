"""The kinds of cell in which rows run. Each count is for the usual size."""

from benchmarks.wide import inputs
from benchmarks.wide.cell import Cell, Layout

MACHINES = 100
JOBS, WAITING_JOBS, WEB_TASKS, STORE_TASKS, PREEMPTED = 100, 20, 500, 100, 20
TASKS = 5 * JOBS + WEB_TASKS + STORE_TASKS

# A master keeps committing while any preemption counts against a budget, so the window is short.
PREEMPT_FREELY = {"preemption_budget": "100%", "preemption_window": "1s"}


def _record_preemptions(cell: Cell) -> None:
    """Have one job take whole machines from another, and then remove both."""
    tasks = cell.sizing.of(PREEMPTED)
    cell.client.change_namespace("default", PREEMPT_FREELY)
    whole = {"cpu": inputs.MACHINE_CORES, "memory": "1Gi"}
    cell.start(inputs.batch(cell.rng, "victim", len(cell.machines), resources=whole))
    cell.client.submit(inputs.batch(cell.rng, "urgent", tasks, resources=whole, priority="production"))
    cell.wait(lambda: cell.client.summary("urgent").healthy == tasks, "the preemptions")
    cell.clear()


def _fill_with_work(cell: Cell) -> None:
    """Run a large service `web`, a service `store` with volumes, many small jobs, and jobs too large to place.

    Another namespace's job, `lodger`, has one task on each machine.
    """
    _record_preemptions(cell)
    rng, sized = cell.rng, cell.sizing.of
    cell.client.create_namespace("tenant", {"grants": ["process"]})
    cell.start(inputs.batch(rng, "lodger", len(cell.machines), namespace="tenant", max_per_machine=1))
    jobs = inputs.mixed(rng, sized(JOBS))
    for job in jobs:
        if "ports" in job:
            job["routes"] = [{"host": f"{job['name']}.example.com"}]
    web = inputs.service(rng, "web", sized(WEB_TASKS), routes=[{"host": "web.example.com"}])
    cell.start(web, inputs.service(rng, "store", sized(STORE_TASKS), volumes={"data": "data"}), *jobs)
    waiting = [
        inputs.batch(rng, f"waiting-{at}", resources={"cpu": inputs.MACHINE_CORES + 1 + at % 8, "memory": "1Gi"})
        for at in range(sized(WAITING_JOBS))
    ]
    cell.client.submit(*waiting)
    cell.wait(lambda: cell.has(pending=len(waiting)), "the large jobs to wait")


EMPTY = Layout("an empty cell", MACHINES)
APART = Layout("a second empty cell", MACHINES)  # for rows whose long history would slow the others
FIXED = Layout("an empty cell that does not grow", MACHINES, grows=False)
BUSY = Layout("a busy cell", MACHINES, fill=_fill_with_work)
BARE = Layout("a cell without machines")
FRESH = Layout("a new master", shared=False)
