"""Who gets in, and what the API says to bad requests."""

import json
import re
import ssl
import stat
import tomllib

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from packhorse.wire import link
from tests.rigs.desk import machine
from tests.rigs.real import free_port, packhorse


@pytest.fixture(scope="module")
def tokens(cell):
    return {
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


def test_each_route_but_healthz_refuses_a_caller_without_its_token(http, tokens):
    paths = http.get("/v1/openapi.json", headers=bearer(tokens["admin"])).json()["paths"]
    routes = [(method, re.sub(r"{\w+}", "0", path)) for path, methods in paths.items() for method in methods]
    assert {("get", "/metrics"), ("get", "/v1/openapi.json"), ("post", "/v1/jobs"), ("get", "/healthz")} <= set(routes)
    for method, path in [*routes, ("get", "/"), ("get", "/v1/nothing")]:
        if path == "/healthz":
            assert http.get(path).status_code == 200
            continue
        right = "join" if path == link.JOIN_PATH else "admin"
        assert http.request(method, path).status_code == 401, path
        assert http.request(method, path, headers=bearer("guess")).status_code == 401, path
        for role, token in tokens.items():
            assert (http.request(method, path, headers=bearer(token)).status_code == 403) == (role != right), (
                path,
                role,
            )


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
