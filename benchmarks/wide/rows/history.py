"""Rows for the cell's record, its events and its backups."""

import contextlib
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from benchmarks.wide.cell import Cell
from benchmarks.wide.interfaces import Api, Call, get, send
from benchmarks.wide.layouts import BUSY, JOBS, MACHINES, PREEMPTED, TASKS, WAITING_JOBS
from benchmarks.wide.row import Action, Actions, row
from packhorse.client import Client, WebhookRequest


def _query(name: str, **filters: str) -> Call:
    """Describe a query, which has the same name and filters in every interface.

    The command prints CSV, because its table is cut short at 10,000 rows.
    """
    options = [word for key, value in filters.items() for word in (f"--{key}", value)]
    return Call(
        ["history", name, *options, "--csv"],
        lambda sdk: getattr(sdk.history, name)(**filters),
        get(f"/v1/history/{name}", **filters),
    )


def _small_jobs(cell: Cell) -> list[str]:
    return [f"job-{at}" for at in range(cell.sizing.of(JOBS))]


@row("all decisions", TASKS, "tasks", BUSY)
def decisions(cell: Cell, tasks: int) -> Actions:
    yield Action(_query("decisions"), shows=_small_jobs(cell))


@row("decisions of one small job", TASKS, "tasks", BUSY)
def decisions_of_job(cell: Cell, tasks: int) -> Actions:
    yield Action(_query("decisions", job="job-1", namespace="default"), shows=["job-1", "placed"])


@row("all occupancy", TASKS, "tasks", BUSY)
def occupancy(cell: Cell, tasks: int) -> Actions:
    yield Action(_query("occupancy"), shows=_small_jobs(cell))


@row("occupancy of one machine", TASKS, "tasks", BUSY)
def occupancy_of_machine(cell: Cell, tasks: int) -> Actions:
    yield Action(_query("occupancy", machine=cell.machines[0]), shows=["lodger"])


@row("neighbours", MACHINES, "machines", BUSY)
def neighbours(cell: Cell, machines: int) -> Actions:
    yield Action(_query("neighbours", namespace="tenant"), shows=_small_jobs(cell))


@row("preemptions", PREEMPTED, "tasks", BUSY)
def preemptions(cell: Cell, tasks: int) -> Actions:
    yield Action(_query("preemptions"), shows=["victim"])


@row("policies", TASKS, "tasks", BUSY)
def policies(cell: Cell, tasks: int) -> Actions:
    yield Action(_query("policies"), shows=[cell.client.cell().policy])


@row("the audit log", JOBS, "jobs", BUSY)
def changes(cell: Cell, jobs: int) -> Actions:
    yield Action(_query("changes"), shows=_small_jobs(cell))


@row("unmet demand", WAITING_JOBS, "waiting jobs", BUSY)
def unmet(cell: Cell, jobs: int) -> Actions:
    yield Action(_query("unmet"), shows=["cpu"])


@row("metering", TASKS, "tasks", BUSY)
def metering(cell: Cell, tasks: int) -> Actions:
    yield Action(_query("metering"), shows=["default", "tenant"])


@row("verify the decisions", TASKS, "tasks", BUSY)
def verify(cell: Cell, tasks: int) -> Actions:
    def verdict(checked: int, different: int) -> str:
        return f"{different or 'none'} came out differently" if checked >= tasks else f"only {checked} were checked"

    def through_sdk(sdk: Client) -> str:
        *_, last = sdk.history.verify()
        return verdict(last.checked, last.different)

    def through_api(api: Api) -> str:
        *_, last = map(json.loads, api.lines("/v1/history/verify"))
        return verdict(last["checked"], last["different"])

    yield Action(Call(["history", "verify"], through_sdk, through_api), shows=["none", "differently"])


@row("read all events", TASKS, "tasks", BUSY)
def events(cell: Cell, tasks: int) -> Actions:
    call = Call(
        ["events"],
        lambda sdk: sdk.history.events(0, follow=False),
        lambda api: api.lines("/v1/events", after=0, follow=False),
    )
    yield Action(call, shows=_small_jobs(cell))


@contextlib.contextmanager
def _receiver() -> Iterator[tuple[str, list[bytes]]]:
    """Accept webhook deliveries on loopback. Yield the address, and the list that collects their bodies."""
    bodies = list[bytes]()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", bodies
        finally:
            server.shutdown()


@row("deliver all events to a webhook", TASKS, "tasks", BUSY)
def webhook(cell: Cell, tasks: int) -> Actions:
    with _receiver() as (url, bodies):
        call = Call(
            ["webhook", "set", "billing", url, "--batch", 100, "--after", 0],
            lambda sdk: sdk.history.set_webhook("billing", WebhookRequest(url, batch=100, after=0)),
            send("PUT", "/v1/webhooks/billing", {"url": url, "batch": 100, "after": 0}),
        )
        try:
            yield Action(
                call,
                done=lambda: bodies and not cell.client.history.webhooks()[0].behind,
                check=lambda: sum(body.count(b'"specversion"') for body in bodies) >= tasks,
            )
        finally:
            if cell.client.history.webhooks():
                cell.client.history.remove_webhook("billing")


@row("back up", TASKS, "tasks", BUSY, through=("cli",))
def back_up(cell: Cell, tasks: int) -> Actions:
    path = cell.new_path()
    yield Action(Call(["backup", path, "--dir", cell.master.directory]), shows=["jobs"], check=path.exists)


@row("restore", TASKS, "tasks", BUSY, through=("cli",))
def restore(cell: Cell, tasks: int) -> Actions:
    cell.caller.run("backup", path := cell.new_path(), "--dir", cell.master.directory)
    directory = cell.new_path()
    yield Action(Call(["restore", path, "--dir", directory]), shows=["Restored"], check=directory.exists)
