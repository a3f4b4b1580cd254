"""The logs of real daemons, and the doctor on a cell that is well and on each thing that can be wrong with one."""

import http.server
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from msgspec import structs

from packhorse.doctor import machine
from packhorse.doctor.cell import check_machines
from packhorse.drivers.linux import cgroups
from packhorse.master.crypto.authority import Authority, new_authority
from packhorse.wire.api import WebhookRequest
from packhorse.wire.settings import ClientSettings
from packhorse.wire.tokens import JoinToken, new_token
from tests.rigs.doctor import doctor, said, statuses
from tests.rigs.real import PACKHORSE, RealCell, free_port, need, packhorse, until

DAY_S = 86_400


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """Its agent was told of an engine that is not there."""
    with RealCell(tmp_path_factory.mktemp("logged")) as cell:
        cell.start_master("--log-level", "debug", env={"PACKHORSE_LOG_FORMAT": "json"})
        config = {"PACKHORSE_CONFIG": str(cell.home / "client.toml")}
        cell.spawn("scheduler", "scheduler", "--name", "mine", "--log-format", "json", env=config)
        cell.start_agents("m1", arguments=("--log-format", "json", "--engine", cell.directory / "no.sock"))
        yield cell


def lines(cell, name, key):
    return [line for line in map(json.loads, cell.log(name).split("\n")[:-1]) if line["event"] == key]


def settings_for(cell, directory, **changes):
    settings = ClientSettings.parse((cell.home / "client.toml").read_text())
    structs.replace(settings, **changes).save(directory / "client.toml")
    return directory / "client.toml"


@contextmanager
def serving(pem, directory):
    """TLS with a certificate that no master would serve. Yields its URL, and the tokens that it is sent."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.extend(self.headers.get_all("Authorization", ()))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"status":"ok"}')

    (directory / "served.pem").write_bytes(pem)
    tokens, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "served.pem")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}", tokens
        finally:
            server.shutdown()


def test_json_logs_have_keys_and_fields_and_neither_forged_lines_nor_secrets(logged):
    client, forgery = logged.client, 'x"}\n{"event": "master.leading", "epoch": 99}'
    client.set_secret("key", "hush-hush")
    client.history.set_webhook("billing", WebhookRequest(url=f"http://127.0.0.1:{free_port()}/hush-hush"))
    client.submit({"name": "web", "command": "sleep 99", "scheduler": "mine", "secrets": {"key": {"env": "KEY"}}})
    logged.tasks("web")
    logged.inside("web", [forgery, "hush-hush"])
    until(lambda: lines(logged, "master", "webhook.failed") and lines(logged, "scheduler", "scheduler.started"))

    about = {"namespace": "default", "job": "web", "task": 0, "machine": "m1"}.items()
    assert [each["epoch"] for each in lines(logged, "master", "master.leading")] == [client.cell().epoch]
    assert lines(logged, "master", "exec.started")[0].items() >= about
    assert any(each.items() >= about for each in lines(logged, "master", "decision.made"))
    assert lines(logged, "m1", "link.up")[0].items() >= {"machine": "m1", "url": logged.url, "level": "info"}.items()
    assert lines(logged, "scheduler", "scheduler.started")[0]["scheduler"] == "mine"
    credential = json.loads((logged.directory / "m1/identity.json").read_text())["credential"]
    everything = "".join(map(logged.log, ("master", "m1", "scheduler")))
    assert not any(each in everything for each in ("hush-hush", "[hidden]", logged.token, credential))


def test_a_daemons_last_words_are_json_too(logged):
    done = packhorse(*logged.agent_arguments("m1"), "--log-format", "json", "--log-level", "error")
    line = json.loads(done.stderr)
    assert (done.returncode, line["event"], "another agent" in line["message"]) == (1, "process.failed", True)


def test_all_is_well_from_a_client_a_master_an_agent_and_a_newcomer(cell, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in cell.home.iterdir() if not path.name.startswith("cell.db")}

    before, masters = (files(), len(cell.client.machines())), {"master", "tls", "certificate", "clock", "token"}
    joining = "--dir", tmp_path / "new", "--join", cell.url, "--token-file", cell.home / "join-token"
    for arguments, checks in (
        ((), {"settings"}),
        (("--dir", cell.home), {"process", "settings"}),
        (("--dir", cell.directory / "m1"), {"process"}),
        (joining, set()),
    ):
        found = doctor(*arguments, config=cell.home / "client.toml")
        assert {each["check"] for each in found if each["status"] == "ok"} >= masters | checks
        assert said(found, "master") == f"{cell.url} leads"
        assert statuses(found, "failed") <= {"cgroups", "machines"}
    assert (files(), len(cell.client.machines())) == before
    assert not (tmp_path / "new").exists()


def test_a_port_that_is_dead_and_one_that_is_mute_are_named_beside_the_leader(cell, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        urls = tuple(f"https://127.0.0.1:{each.getsockname()[1]}" for each in (dead, mute))
        assert "no answer in 200ms" in said(doctor("--join", urls[1], "--timeout", "200ms"), "master", "failed")
        found = doctor(config=settings_for(cell, tmp_path, url=urls[0], other_urls=(cell.url,)))
    assert said(found, "master", "failed") == f"cannot reach {urls[0]}: Connection refused"
    assert statuses(found, "ok") >= {"master", "token"}


@pytest.mark.parametrize(
    ("off_s", "status", "words"), [(3600, "failed", "ahead of"), (-3600, "failed", "behind"), (35, "warning", "ahead")]
)
def test_a_skewed_clock(cell, monkeypatch, off_s, status, words):
    monkeypatch.setattr("packhorse.doctor.masters.time", SimpleNamespace(time=lambda: time.time() + off_s))
    assert words in said(doctor("--join", cell.url), "clock", status)


def test_an_expired_certificate_and_one_of_another_cell_get_no_token(cell, tmp_path):
    authority = Authority(new_authority())
    (tmp_path / "ca.pem").write_bytes(authority.pem)
    with serving(authority.issue([], -3600), tmp_path) as (url, tokens):
        found = doctor(config=settings_for(cell, tmp_path, url=url, ca_file="ca.pem"))
    assert "has expired" in said(found, "tls", "failed")
    assert "expired at" in said(found, "certificate", "failed")
    with serving(authority.issue([], DAY_S), tmp_path) as (url, more):
        found = doctor("--join", url, "--token-file", cell.home / "join-token")
    assert ("tls" in statuses(found, "failed"), tokens + more) == (True, [])


def test_a_certificate_that_is_overdue_for_renewal(cell, monkeypatch):
    monkeypatch.setattr("packhorse.doctor.dates.time", SimpleNamespace(time=lambda: time.time() + 80 * DAY_S))
    assert "expires soon" in said(doctor("--join", cell.url), "certificate", "warning")


def test_wrong_tokens_and_settings(cell, tmp_path):
    assert statuses(doctor(config=settings_for(cell, tmp_path, token=new_token("u"))), "failed") == {"token"}
    assert statuses(doctor(config=settings_for(cell, tmp_path, ca_file="gone.pem")), "failed") == {"settings"}
    assert statuses(doctor(config=tmp_path / "gone.toml"), "failed") == {"settings"}
    token = JoinToken.parse((cell.home / "join-token").read_text())._replace(secret=new_token("j"))
    (tmp_path / "token").write_text(str(token))
    assert "join token" in said(doctor("--join", cell.url, "--token-file", tmp_path / "token"), "token", "failed")


def test_the_directory_of_a_master_that_has_stopped_and_lost_its_key(cell, tmp_path):
    for name in ("master.lock", "client.toml", "ca.pem"):
        shutil.copy(cell.home / name, tmp_path)
    (tmp_path / "client.toml").chmod(0o644)
    (tmp_path / "server.pem").write_bytes(Authority(new_authority()).issue([], -60))
    found = doctor("--dir", tmp_path)
    assert statuses(found, "failed") == {"process", "directory", "certificate"}
    assert "other users can read client.toml" in said(found, "directory")
    assert "secrets.key is missing" in said(found, "directory")


def test_a_missing_engine_then_a_dead_agent_then_a_revoked_one(logged):
    home, config = logged.directory / "m1", logged.home / "client.toml"
    assert "no.sock cannot be used" in said(doctor("--dir", home), "engine", "failed")
    assert "m1: the container engine" in said(found := doctor(config=config), "machines", "warning")
    assert said(found, "machines", "ok") == "1 of 1 ready"
    logged.stop(*(each.name for each in logged.client.jobs()))
    logged.kill("m1")
    until(lambda: logged.client.machines()[0].state != "ready")
    assert said(doctor(config=config), "machines", "failed") == "silent or lost: m1"
    logged.client.revoke_token("machine:m1")
    assert statuses(doctor("--dir", home), "failed") >= {"process", "token"}


def test_a_cell_of_no_machines_and_one_of_many_that_are_silent(cell):
    assert [each.status for each in check_machines([])] == ["warning"]
    lost = structs.replace(cell.client.machines()[0], state="lost", warnings=[])
    assert [each.message for each in check_machines([lost] * 1005)] == [
        f"silent or lost: {'m1, ' * 4}m1 and 1,000 more"
    ]


def test_cgroups_and_nftables_that_are_there_and_that_are_not(cell, tmp_path, monkeypatch):
    need(os.geteuid() == 0 and shutil.which("nft") and shutil.which("unshare"), "root, nftables and unshare")
    cell.need_limits()
    assert said(doctor("--dir", cell.directory / "m1"), "cgroups", "ok")
    assert machine.check_cgroups().status == "ok"
    hiding = 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"'
    command = ["unshare", "--mount", "--net", "sh", "-c", hiding, "sh", *PACKHORSE, "doctor", "--service-addresses"]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = {tuple(line.split()[:2]) for line in done.stdout.splitlines()}
    assert (done.returncode, {("failed", "cgroups"), ("ok", "nftables"), ("ok", "users")} - rows) == (1, set())
    assert "Delegate=yes" in done.stdout
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install nftables" in said(doctor("--service-addresses"), "nftables", "failed")
    assert "install nftables" in said(doctor(), "nftables", "note")


def test_a_v2_cgroup_is_judged_without_a_write(tmp_path):
    parent = cgroups.Cgroup(2, dict.fromkeys(("memory", "cpu", "pids"), str(tmp_path)))
    for name, text in {"type": "domain", "procs": f"1\n{os.getpid()}", "controllers": "io"}.items():
        (tmp_path / f"cgroup.{name}").write_text(text)
    with pytest.raises(cgroups.NoCgroupsError, match="lacks the controllers: cpu, memory, pids"):
        cgroups.check_parent(parent)
    (tmp_path / "cgroup.controllers").write_text("cpu memory pids")
    with pytest.raises(cgroups.SharedCgroupError):
        cgroups.check_parent(parent)
    (tmp_path / "cgroup.procs").write_text(str(os.getpid()))
    cgroups.check_parent(parent)
    assert len(list(tmp_path.iterdir())) == 3


def test_gpus_against_the_bus_and_against_what_is_expected(tmp_path, monkeypatch):
    fake = SimpleNamespace(
        NVMLError=OSError,
        **dict.fromkeys(("nvmlInit", "nvmlShutdown"), lambda: None),
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(total=80 * 2**30),
        nvmlDeviceGetName=lambda _: "NVIDIA H100",
    )
    assert "gpus" in statuses(doctor("--gpus", "64"), "failed")
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    assert machine.check_gpus(1, tmp_path).message == "NVML sees 1 GPU: H100, with 80Gi each"
    for slot in "ab":
        (tmp_path / slot).mkdir()
        (tmp_path / slot / "vendor").write_text("0x10de\n")
        (tmp_path / slot / "class").write_text("0x030200\n")
    assert [machine.check_gpus(expected, tmp_path).status for expected in (0, 2)] == ["warning", "failed"]


def test_an_engine_that_hangs_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind("e")
        mute.listen()
        assert "no answer" in said(doctor("--engine", "e", "--timeout", "200ms"), "engine", "failed")
