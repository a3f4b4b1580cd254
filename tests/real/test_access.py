"""Who gets in, and what the API says to bad requests."""

import json
import ssl
import stat
import tomllib

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from packhorse.client import Client, RefusedError, SyncRequest
from packhorse.wire import link
from tests.rigs.harness import machine
from tests.rigs.real import free_port, packhorse, until


@pytest.fixture(scope="module")
def tokens(cell):
    for name in ("ours", "theirs"):
        cell.client.create_namespace(name, {"grants": "process"})
    cell.client.submit(*BODIES["/v1/jobs"]["jobs"])
    users = {
        "viewer": ("viewer", ["ours"]),
        "reader": ("viewer", None),
        "deployer": ("deployer", ["ours"]),
        "submitter": ("submitter", ["ours"]),
        "lead": ("administrator", ["ours"]),
        "other": ("administrator", ["theirs"]),
        "scheduler": ("scheduler", None),
        "proxy": ("proxy", None),
    }
    made = {
        name: cell.client.create_token(name, role, namespaces=scope, expires_in_s=3600).token
        for name, (role, scope) in users.items()
    }
    return made | {
        "admin": tomllib.loads((cell.home / "client.toml").read_text())["token"],
        "join": (cell.home / "join-token").read_text().partition(".")[0],
        "machine": json.loads((cell.directory / "m1" / "identity.json").read_text())["credential"],
    }


@pytest.fixture(scope="module")
def trust(cell):
    return ssl.create_default_context(cafile=cell.home / "ca.pem")


@pytest.fixture(scope="module")
def http(cell, trust):
    with httpx.Client(base_url=cell.url, verify=trust, trust_env=False) as client:
        yield client


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


# Who gets in, from the least trusted up. `other` administers another namespace, and `reader` views the whole cell.
USERS = {"other", "viewer", "reader", "deployer", "submitter", "lead", "admin"}
READERS, WRITERS, ADMINISTRATORS = USERS - {"other"}, {"submitter", "lead", "admin"}, {"lead", "admin"}
DEPLOYERS, EVERYBODY = WRITERS | {"deployer"}, USERS | {"join", "machine", "scheduler", "proxy", "nobody", "guess"}
JOB, NAMESPACE = "/v1/jobs/{namespace}/{name}", "/v1/namespaces/{namespace}"
FRAMEWORK, FUNCTION, VMS = "/v1/frameworks/{scheduler}", "/v1/leases/{namespace}/{name}", "/v1/vms/{namespace}/{name}"
ROUTES = {
    ("get", "/healthz"): EVERYBODY,
    ("get", "/v1/sign-in"): EVERYBODY,
    **{("post", f"/v1/sign-in/{step}"): EVERYBODY for step in ("begin", "finish", "exchange")},
    ("get", "/v1/sign-in-settings"): {"admin"},
    ("put", "/v1/sign-in-settings"): {"admin"},
    ("get", "/v1/sessions"): USERS,
    ("delete", "/v1/sessions/{session}"): USERS,  # each may end its own, and is told of no other
    ("get", "/metrics"): {"reader", "admin"},
    ("get", "/v1/cell"): USERS,
    ("get", "/v1/openapi.json"): USERS,
    ("get", "/v1/caller"): USERS,
    ("post", "/v1/sign-in-links"): USERS,
    ("post", "/v1/sessions"): set(),  # it takes a link's code
    ("get", "/v1/queue"): USERS,
    ("get", "/v1/machines/map"): USERS,
    ("get", "/v1/machines/tasks"): USERS,
    ("get", "/v1/timeline"): {"reader", "admin"},
    ("get", "/v1/savings"): {"reader", "admin"},
    ("get", "/v1/compliance"): {"reader", "admin"},
    ("post", "/v1/check"): DEPLOYERS | {"other"},
    ("get", JOB + "/spread"): READERS,
    ("post", JOB + "/plan"): DEPLOYERS,
    ("get", "/v1/jobs"): USERS,
    ("get", "/v1/volumes"): USERS,
    ("post", "/v1/jobs"): DEPLOYERS,
    ("post", "/v1/plan"): DEPLOYERS,
    ("post", "/v1/what-if"): {"admin"},
    ("get", "/v1/snapshot"): {"admin"},
    ("get", JOB): READERS,
    ("get", JOB + "/summary"): READERS,
    ("get", JOB + "/why"): READERS,
    ("get", JOB + "/usage"): READERS,
    ("post", JOB + "/usage"): WRITERS,
    ("get", "/v1/usage"): {"reader", "admin"},
    ("get", "/v1/usage/jobs"): USERS,
    ("get", "/v1/rebalance"): {"admin"},
    ("get", "/v1/rebalance/plan"): {"admin"},
    ("post", "/v1/rebalance"): {"admin"},
    ("delete", "/v1/rebalance"): {"admin"},
    ("get", JOB + "/tasks/{task}/logs"): READERS,
    ("post", JOB + "/tasks/{task}/exec"): WRITERS,
    ("post", JOB + "/exec/{session}/read"): WRITERS,
    ("post", JOB + "/exec/{session}/write"): WRITERS,
    ("delete", JOB + "/exec/{session}"): WRITERS,
    ("delete", JOB + "/volumes"): WRITERS,
    ("get", NAMESPACE + "/volumes"): READERS,
    ("post", JOB + "/scale"): DEPLOYERS,
    ("post", JOB + "/stop"): DEPLOYERS,
    ("get", JOB + "/versions"): READERS,
    ("get", JOB + "/endpoints"): READERS,
    ("post", JOB + "/rollback"): DEPLOYERS,
    ("post", JOB + "/promote"): DEPLOYERS,
    ("post", JOB + "/restart"): DEPLOYERS,
    ("post", NAMESPACE + "/volumes/{volume}/attach"): WRITERS,
    ("delete", NAMESPACE + "/volumes/{volume}"): WRITERS,
    ("get", "/v1/discovery/prometheus"): USERS,
    ("get", "/v1/discovery/traefik"): USERS | {"proxy"},
    ("get", "/v1/network"): {"reader", "admin"},
    ("post", "/v1/network/trust"): {"admin"},
    ("get", "/v1/routes"): USERS,
    ("post", "/v1/machines/cordon"): {"admin"},
    ("post", "/v1/machines/abandon"): {"admin"},
    ("post", "/v1/tokens/{name}/rotate"): {"admin"},
    ("get", "/v1/watch"): USERS,
    ("get", "/v1/events"): USERS,
    ("get", "/v1/history/extent"): USERS,
    **{
        ("get", f"/v1/history/{what}"): USERS
        for what in ("decisions", "occupancy", "preemptions", "policies", "changes", "unmet", "metering")
    },
    ("get", "/v1/history/neighbours"): {"reader", "admin"},
    ("get", "/v1/history/verify"): {"admin"},
    ("get", "/v1/webhooks"): {"admin"},
    ("put", "/v1/webhooks/{name}"): {"admin"},
    ("delete", "/v1/webhooks/{name}"): {"admin"},
    ("post", "/v1/machines/remove"): {"admin"},
    ("delete", JOB): DEPLOYERS,
    ("get", "/v1/machines"): USERS,
    ("post", "/v1/machines/drain"): {"admin"},
    ("post", "/v1/machines/taint"): {"admin"},
    ("post", link.JOIN_PATH): {"join"},
    ("get", "/v1/namespaces"): USERS,
    ("post", "/v1/namespaces"): {"admin"},
    ("get", NAMESPACE): READERS,
    ("get", NAMESPACE + "/grants"): READERS,
    ("patch", NAMESPACE): {"admin"},
    ("delete", NAMESPACE): {"admin"},
    ("post", NAMESPACE + "/error-rate"): ADMINISTRATORS,
    ("get", NAMESPACE + "/secrets"): READERS,
    ("put", NAMESPACE + "/secrets/{name}"): WRITERS,
    ("delete", NAMESPACE + "/secrets/{name}"): WRITERS,
    ("get", "/v1/tokens"): USERS,
    ("post", "/v1/tokens"): ADMINISTRATORS,
    ("delete", "/v1/tokens/{name}"): USERS,  # each may revoke its own, and is told of no other
    ("get", "/v1/schedulers"): {"reader", "admin"},
    ("post", "/v1/schedulers/{scheduler}/sync"): {"scheduler", "admin"},
    ("post", "/v1/schedulers/{scheduler}/plans"): {"scheduler", "admin"},
    ("put", FRAMEWORK): {"scheduler", "admin"},
    ("delete", FRAMEWORK): {"scheduler", "admin"},
    ("get", FRAMEWORK + "/offers"): {"scheduler", "admin"},
    ("post", FRAMEWORK + "/offers/{offer}/accept"): {"scheduler", "admin"},
    ("post", FRAMEWORK + "/offers/{offer}/decline"): {"scheduler", "admin"},
    ("post", "/v1/leases"): WRITERS,
    ("get", FUNCTION): READERS,
    ("post", FUNCTION + "/{lease}/renew"): WRITERS,
    ("delete", FUNCTION + "/{lease}"): WRITERS,
    ("put", "/v1/hosts"): {"admin"},
    ("post", "/v1/vms"): {"admin"},
    ("get", "/v1/vms"): USERS,
    ("get", VMS): READERS,
    ("post", VMS + "/{index}/reports"): {"admin"},
    ("post", VMS + "/{index}/migrate"): {"admin"},
    ("delete", VMS + "/{index}"): {"admin"},
}
BODIES = {
    "/v1/rebalance": {"goals": ["none"]},  # refused, so that other tests' tasks stay where they are
    "/v1/jobs": {"jobs": [{"name": "kept", "namespace": "ours", "command": "x", "replicas": 0}]},
    "/v1/plan": {"jobs": [{"name": "planned", "namespace": "ours", "command": "x"}]},
    "/v1/leases": {"name": "slot", "namespace": "ours", "resources": {"cpu": 1}},
    "/v1/tokens": {"name": "viewer", "role": "viewer", "namespaces": ["ours"]},
}


def test_every_route_has_a_row(http, tokens):
    paths = http.get("/v1/openapi.json", headers=bearer(tokens["admin"])).json()["paths"]
    assert {(method, path) for path, methods in paths.items() for method in methods} == set(ROUTES)


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_each_route_admits_exactly_those_in_its_row(http, tokens, method, path):
    url = path.format(
        namespace="ours",
        name="absent",
        task=0,
        session="1-a",
        scheduler="scheduler",
        offer="1",
        lease=1,
        index=0,
        volume=1,
    )
    for who, token in (tokens | {"nobody": None, "guess": "guess"}).items():
        with http.stream(method, url, headers=bearer(token) if token else {}, json=BODIES.get(path, {})) as reply:
            status = reply.status_code
        if who in ROUTES[method, path]:
            assert status in (200, 204, 400, 404, 409), who
        else:
            assert status == (401 if who in ("nobody", "guess") or not ROUTES[method, path] else 403), who


def test_what_is_no_route_still_needs_a_token(http):
    assert [http.get(path).status_code for path in ("/static/", "/v1/nothing", "/v1/schema")] == [401] * 3


def test_lists_and_refusals_give_away_no_other_namespace(http, tokens):
    theirs = bearer(tokens["other"])
    assert not any(
        "ours" in http.get(path, headers=theirs).text
        for path in ("/v1/jobs", "/v1/usage/jobs", "/v1/namespaces", "/v1/tokens")
    )
    real, unreal = (http.get(f"/v1/jobs/{name}/kept", headers=theirs) for name in ("ours", "none"))
    assert real.text == unreal.text.replace("none", "ours")
    assert http.get("/v1/jobs?namespace=ours", headers=theirs).status_code == 403
    assert http.get("/v1/usage/jobs?namespace=ours", headers=theirs).status_code == 403
    assert http.delete("/v1/tokens/viewer", headers=theirs).status_code == 404


def test_a_token_makes_none_that_reaches_further_or_lasts_longer(cell, tokens):
    with Client(cell.url, tokens["lead"], cell.home / "ca.pem") as lead:
        for namespaces in (None, ["ours", "theirs"]):
            with pytest.raises(RefusedError, match="only for ours"):
                lead.create_token("wider", "viewer", namespaces=namespaces)
        own = next(each for each in lead.tokens() if each.name == "lead")
        junior = lead.create_token("other", "viewer", namespaces=["ours"]).status
        assert (junior.name, junior.expires_at) == ("ours.other", own.expires_at)
        lead.revoke_token("other")
    cell.client.create_token("passing", "administrator", namespaces=None, expires_in_s=60)
    with pytest.raises(RefusedError, match="last operator"):
        cell.client.revoke_token("admin")


def test_a_schedulers_token_is_for_one_name_and_shows_no_passwords(cell, tokens):
    cell.client.submit({"name": "coy", "command": "login hunter2", "env": {"KEY": "hunter2"}, "replicas": 0})
    with Client(cell.url, tokens["scheduler"], cell.home / "ca.pem") as scheduler:
        records = repr(scheduler.sync("scheduler", SyncRequest(replica="1")).records)
        assert ("coy" in records, "hunter2" in records) == (True, False)
        with pytest.raises(RefusedError, match="token named another"):
            scheduler.sync("another", SyncRequest(replica="1"))
        with pytest.raises(RefusedError, match="a framework submits jobs"):
            scheduler.register_framework("scheduler", {"command": "x"})
    with Client(cell.url, tokens["lead"], cell.home / "ca.pem") as lead, pytest.raises(RefusedError, match="operator"):
        lead.create_token("own", "scheduler", namespaces=["ours"])


def test_a_token_expires(cell, http):
    brief = bearer(cell.client.create_token("brief", "viewer", namespaces=None, expires_in_s=0.2).token)
    assert until(lambda: "expired at" in http.get("/v1/cell", headers=brief).text)


def test_a_request_that_is_held_open_does_not_outlive_its_token(cell, http, tokens):
    token = cell.client.create_token("slow", "submitter", namespaces=["ours"]).token

    def body():
        yield b'{"jobs": [{"name": "smuggled", "namespace": "ours",'
        cell.client.revoke_token("slow")
        yield b'"command": "x"}]}'

    assert http.post("/v1/jobs", content=body(), headers=bearer(token)).status_code == 401
    assert "smuggled" not in [job.name for job in cell.client.jobs()]


def test_revoking_ends_a_followed_log_and_an_agents_link(own_cell):
    own_cell.start_master()
    own_cell.start_agents("m1")
    settings = own_cell.directory / "reader.toml"
    own_cell.cli("token", "create", "reader", "--role", "viewer", "-n", "default", "--out", settings)
    own_cell.client.submit({"name": "talker", "command": "echo hello; sleep 600"})
    own_cell.spawn("follower", "logs", "talker", "-f", env={"PACKHORSE_CONFIG": str(settings)})
    until(lambda: "hello" in own_cell.log("follower"))
    for name, process in (("reader", "follower"), ("machine:m1", "m1")):
        assert own_cell.cli("token", "revoke", name).returncode == 0
        assert (own_cell.processes[process].wait(30), "revoked" in own_cell.log(process)) == (1, True)
    assert not own_cell.client.machines()[0].connected


def test_a_credential_is_good_for_its_own_machine_only(cell, trust, tokens):
    def dial(token):
        return connect(
            cell.url.replace("https", "wss") + link.LINK_PATH, ssl=trust, additional_headers=bearer(token), proxy=None
        )

    for token in ("guess", tokens["admin"], tokens["join"]):
        with pytest.raises(InvalidStatus), dial(token):
            pass
    with dial(tokens["machine"]) as connection:
        connection.send(link.encode(link.Hello(machine("m2"), [])))
        assert link.from_master.decode(connection.recv()) == link.Goodbye("this credential is not for the machine m2")


def test_the_join_token_cannot_take_a_living_machines_name(cell):
    second = packhorse(*cell.agent_arguments("m1", directory="impostor"))
    assert (second.returncode, "already has a machine named m1" in second.stderr) == (1, True)


def test_an_agent_refuses_a_master_that_its_token_does_not_pin(cell, own_cell):
    own_cell.start_master()
    misled = packhorse(*cell.agent_arguments("misled"), "--join", own_cell.url)
    assert (misled.returncode, "not from the cell that the join token names" in misled.stderr) == (1, True)


def test_tokens_are_stored_hashed_and_credential_files_are_private(cell, tokens):
    stored = b"".join(path.read_bytes() for path in cell.home.glob("cell.db*"))
    assert b"machine:m1" in stored
    assert not any(token.encode() in stored for token in tokens.values())
    for path in [*cell.home.iterdir(), cell.directory / "m1" / "identity.json"]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600, path


def test_plain_http_is_for_loopback_only_and_still_needs_a_token(own_cell):
    refused = packhorse("master", "--dir", own_cell.home, "--listen", "127.0.0.1:0", "--http", "0.0.0.0:0")
    assert (refused.returncode, "loopback only" in refused.stderr) == (1, True)
    port = free_port()
    own_cell.start_master("--http", f"127.0.0.1:{port}")
    statuses = [
        httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).status_code for path in ("/healthz", "/v1/jobs")
    ]
    assert statuses == [200, 401]


def test_a_second_master_on_one_directory_is_refused(cell):
    second = packhorse("master", "--dir", cell.home, "--listen", "127.0.0.1:0")
    assert (second.returncode, "another master" in second.stderr) == (1, True)


@pytest.mark.parametrize(
    ("body", "status", "advice"),
    [
        (b'{"jobs": [{"name": "fine", "command": "x"}, {"name": "b", "comand": "x"}]}', 400, "jobs[1].comand"),
        (b'{"jobs": []}', 400, "no job"),
        (b'{"job": []}', 400, "job"),
        (b"{", 400, "truncated"),
        (b'{"jobs": [{"name": "\xff"}]}', 400, ""),
        pytest.param(b'{"jobs": [{"a": ' + b"[" * 100_000, 400, "nested", id="deep"),
        pytest.param(b" " * (4 * 2**20 + 1), 413, "limit of 4Mi", id="large"),
    ],
)
def test_a_bad_request_is_refused_whole(cell, http, tokens, body, status, advice):
    reply = http.post("/v1/jobs", content=body, headers=bearer(tokens["admin"]))
    assert (reply.status_code, advice in reply.json()["error"]) == (status, True), reply.text
    assert "fine" not in [job.name for job in cell.client.jobs()]


def test_metrics_count_the_machines(http, tokens):
    assert 'packhorse_machines{state="ready"} 3.0' in http.get("/metrics", headers=bearer(tokens["admin"])).text


def test_the_health_route_refuses_other_methods_without_failing(cell, trust):
    for method in ("OPTIONS", "HEAD", "POST"):
        assert httpx.request(method, f"{cell.url}/healthz", verify=trust, trust_env=False).status_code == 405


def test_another_spelling_of_a_path_needs_the_same_token(cell, http, tokens):
    joining = {"machine": "intruder", "credential_sha256": "0" * 64}
    for path in ("/v1//agent/join", "/v1/agent//join//", "/v1/agent/%2Fjoin", "/v1/agent/join%20"):
        assert http.post(path, json=joining, headers=bearer(tokens["viewer"])).status_code in (403, 404), path
    assert list(cell.client.history.changes(subject="intruder")) == []
