"""Rows for namespaces, quota, tokens and secrets."""

import base64

from benchmarks.wide import calls, inputs
from benchmarks.wide.cell import Cell, Layout
from benchmarks.wide.interfaces import Call, get, post, send
from benchmarks.wide.layouts import BUSY, JOBS
from benchmarks.wide.row import Action, Actions, row
from packhorse.client import Client

_TEAMS = 50


def _fill_with_teams(cell: Cell) -> None:
    """Give each team a namespace with a quota, a token, and a secret in `default` that a job uses."""

    def add(name: str) -> None:
        cell.client.create_namespace(name, {"quota": {"batch": {"cpu": 64}}})
        cell.client.create_token(name, "submitter", namespaces=[name])
        cell.client.set_secret(name, name * 8)

    cell.for_each(add, names := _teams(cell))
    cell.client.submit(*(inputs.service(cell.rng, name, 0, secrets={name: {"env": "PASSWORD"}}) for name in names))


def _teams(cell: Cell) -> list[str]:
    return [f"team-{at}" for at in range(cell.sizing.of(_TEAMS))]


TEAMS = Layout("a cell of many teams", fill=_fill_with_teams)


@row("list the namespaces", _TEAMS, "namespaces", TEAMS)
def list_namespaces(cell: Cell, count: int) -> Actions:
    yield Action(Call(["namespace", "list"], Client.namespaces, get("/v1/namespaces")), shows=_teams(cell))


@row("create, change and remove a namespace", _TEAMS, "namespaces", TEAMS)
def change_namespace(cell: Cell, count: int) -> Actions:
    quota, path = {"quota": {"batch": {"cpu": 8}}}, "/v1/namespaces/new"
    yield Action(
        Call(
            ["namespace", "create", "new"],
            lambda sdk: sdk.create_namespace("new"),
            post("/v1/namespaces", {"name": "new"}),
        ),
        Call(
            ["namespace", "set", "new", "quota.batch.cpu=8"],
            lambda sdk: sdk.change_namespace("new", quota),
            send("PATCH", path, quota),
        ),
        Call(["namespace", "remove", "new"], lambda sdk: sdk.remove_namespace("new"), send("DELETE", path)),
        shows=["new", "batch"],
    )


@row("show a namespace", JOBS, "jobs", BUSY)
def show_namespace(cell: Cell, jobs: int) -> Actions:
    call = Call(["namespace", "show", "default"], lambda sdk: sdk.namespace("default"), get("/v1/namespaces/default"))
    yield Action(call, shows=["default"])


@row("raise a quota that jobs wait for", 100, "jobs")
def raise_quota(cell: Cell, count: int) -> Actions:
    cell.client.change_namespace("default", {"quota": {"batch": {"tasks": 1}}})
    try:
        cell.client.submit(*(inputs.batch(cell.rng, f"job-{at}", over_quota="queue") for at in range(1 + count)))
        cell.wait(lambda: cell.has(healthy=1), "the first job")
        quota = {"quota": {"batch": {"tasks": 1 + count}}}
        call = Call(
            ["namespace", "set", "default", f"quota.batch.tasks={1 + count}"],
            lambda sdk: sdk.change_namespace("default", quota),
            send("PATCH", "/v1/namespaces/default", quota),
        )
        yield Action(call, done=lambda: cell.runs(1 + count))
    finally:
        cell.client.change_namespace("default", {"quota": None})


@row("submit to many namespaces", 20, "namespaces")
def submit_to_many(cell: Cell, count: int) -> Actions:
    names = [f"team-{at}" for at in range(count)]
    settings = {"grants": ["container"], "quota": {"batch": {"cpu": 64}}}
    cell.for_each(lambda name: cell.client.create_namespace(name, settings), names)
    jobs = [inputs.batch(cell.rng, "work", 5, namespace=name, image="work:1") for name in names]
    try:
        yield Action(calls.submit(cell, jobs), done=lambda: cell.runs(5 * count))
    finally:
        cell.clear()
        cell.for_each(cell.client.remove_namespace, names)


@row("list the tokens", _TEAMS, "tokens", TEAMS)
def list_tokens(cell: Cell, count: int) -> Actions:
    yield Action(Call(["token", "list"], Client.tokens, get("/v1/tokens")), shows=_teams(cell))


@row("create and revoke a token", _TEAMS, "tokens", TEAMS)
def create_token(cell: Cell, count: int) -> Actions:
    yield Action(
        Call(
            ["token", "create", "new", "--role", "viewer", "--whole-cell"],
            lambda sdk: sdk.create_token("new", "viewer", namespaces=None),
            post("/v1/tokens", {"name": "new", "role": "viewer", "namespaces": None}),
        ),
        Call(["token", "revoke", "new"], lambda sdk: sdk.revoke_token("new"), send("DELETE", "/v1/tokens/new")),
        shows=["new"],
    )


@row("who am I", _TEAMS, "tokens", TEAMS)
def whoami(cell: Cell, count: int) -> Actions:
    yield Action(Call(["whoami"], Client.whoami, get("/v1/caller")), shows=["administrator"])


@row("list the secrets", _TEAMS, "secrets", TEAMS)
def list_secrets(cell: Cell, count: int) -> Actions:
    yield Action(Call(["secret", "list"], Client.secrets, get("/v1/namespaces/default/secrets")), shows=_teams(cell))


@row("change a secret that tasks use", 300, "tasks")
def change_secret(cell: Cell, tasks: int) -> Actions:
    cell.client.set_secret("password", "first")
    cell.start(inputs.service(cell.rng, "web", tasks, secrets={"password": {"env": "PASSWORD"}}))
    while True:
        yield _change_password(cell)


def _change_password(cell: Cell) -> Action:
    value, before = f"{cell.rng.getrandbits(128):x}", cell.client.secrets()[0].set_at
    call = Call(
        ["secret", "set", "password", "--file", cell.write(value, ".txt")],
        lambda sdk: sdk.set_secret("password", value),
        send("PUT", "/v1/namespaces/default/secrets/password", {"value": base64.b64encode(value.encode()).decode()}),
    )
    return Action(call, check=lambda: cell.client.secrets()[0].set_at > before)


@row("trust a range of addresses", JOBS, "jobs", BUSY)
def trust(cell: Cell, jobs: int) -> Actions:
    ranges = ["192.0.2.0/24"]
    call = Call(
        ["network", "trust", *ranges], lambda sdk: sdk.trust(*ranges), post("/v1/network/trust", {"ranges": ranges})
    )
    try:
        yield Action(call, check=lambda: cell.client.network().trusted)
    finally:
        if cell.client.network().trusted:
            cell.client.trust(*ranges, undo=True)


@row("rotate the join token", _TEAMS, "tokens", TEAMS)
def rotate(cell: Cell, count: int) -> Actions:
    before = (path := cell.master.directory / "join-token").read_text()
    call = Call(["token", "rotate", "join"], lambda sdk: sdk.rotate_token("join"), post("/v1/tokens/join/rotate"))
    yield Action(call, done=lambda: path.read_text() != before)
