"""The record of a real run, and its events."""

import base64
import csv
import hmac
import io
import json
import socket
import ssl
import struct
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from packhorse.client import Client, TooOldError, WebhookRequest
from tests.rigs.real import RealCell, free_port, until

# Each attempt leaves its own account of where and when it ran.
WITNESS = """note() { echo "$PACKHORSE_JOB $PACKHORSE_TASK $PACKHORSE_MACHINE $1 $(date +%s.%N)" >>"$BOOK"; }
trap 'note end; exit' TERM; note start; while :; do sleep 600 & wait; done"""


def listed(cell, *arguments):
    done = cell.cli("history", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """A cell that has had a preemption, a drain and a crash of its master, and whose jobs have all been stopped."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as shared, RealCell(tmp_path_factory.mktemp("past")) as cell:
        (book := Path(shared, "book")).touch()
        book.chmod(0o666)
        book.parent.chmod(0o755)
        job = {"command": WITNESS, "env": {"BOOK": str(book)}}
        cell.start_master()
        cell.start_agents("m1", "m2", arguments=("--zone", "z1", "--physical-host", "rig"))
        client = cell.client
        client.create_namespace("team", {"grants": "process", "preemption_budget": "100%"})
        low = {"name": "low", "namespace": "team", "kind": "batch", "replicas": 2, "resources": {"cpu": 5}}
        client.submit(job | low)
        until(lambda: book.read_text().count("start") == 2)
        client.submit(job | {"name": "web", "resources": {"cpu": 4}})
        home = cell.tasks("web")[0].machine
        until(lambda: "web" in book.read_text())
        cell.kill("master")
        cell.start_master()
        until(lambda: all(each.connected for each in client.machines()))
        client.drain(home)
        until(lambda: book.read_text().count("web") == 3)
        client.stop("low", namespace="team")
        cell.stop("web")
        until(lambda: all(each.closed for each in client.history.occupancy()))
        cell.book = [line.split() for line in book.read_text().splitlines()]
        yield cell


def test_every_decision_is_reproduced(past):
    made = [each for each in listed(past, "decisions") if each["scheduler"]]
    assert {each["outcome"] for each in made} == {"placed", "pending", "preempted"}
    done = past.cli("history", "verify", "--json")
    assert (done.returncode, json.loads(done.stdout)) == (0, [])
    assert f"{len(made)} decisions made again, of which none came out differently" in done.stderr


def test_occupancy_agrees_with_what_the_agents_ran_and_metering_with_occupancy(past):
    stays, hours = list(past.client.history.occupancy()), {}
    for each in stays:
        start, end = each.opened.timestamp(), each.closed.timestamp()
        who = [each.job, str(each.task), each.machine]
        seen = [(what, float(at)) for *by, what, at in past.book if by == who and start <= float(at) <= end]
        assert [what for what, _ in seen] == ["start", "end"]
        hours[each.namespace] = hours.get(each.namespace, 0) + (end - start) * each.cpu_milli / 3.6e6
    assert 2 * len(stays) == len(past.book)
    assert {each["namespace"]: each["cpu_hours"] for each in listed(past, "metering")} == pytest.approx(hours, 1e-4)
    at = stays[0].closed.isoformat()
    there = listed(past, "occupancy", "--machine", stays[0].machine, "--from", at[:23], "--to", at[:23])
    assert (there[0]["assignment"], there[0]["physical_host"]) == (stays[0].assignment, "rig")


def test_the_record_tells_who_did_what_to_whom(past):
    first = listed(past, "preemptions")[0]
    assert (first["job"], first["by_job"], first["end"]) == ("low", "web", "exited")
    assert first["notice_given_s"] < first["notice_promised_s"]
    story = listed(past, "decisions", "--job", f"low/{first['task']}", "-n", "team")
    assert [each["outcome"] for each in story][:2] == ["placed", "preempted"]
    assert {each["job"] for each in listed(past, "neighbours", "-n", "team")} == {"web"}
    changes = [(each["token"], each["action"]) for each in listed(past, "changes")]
    assert {("join", "machine.join"), ("admin", "machine.drain"), ("admin", "job.submit")} <= set(changes)
    assert [each["policy"] for each in listed(past, "policies") if each["is_default"]] == ["hybrid"]
    assert (5000, "cpu") in [(each["cpu_milli"], each["reason"]) for each in listed(past, "unmet")]


@pytest.mark.parametrize("what", ["decisions", "occupancy", "preemptions", "changes", "unmet", "metering", "policies"])
def test_tables_csv_and_pages_hold_the_same_rows(past, what):
    headers, target, rows = {"Authorization": f"Bearer {past.token}"}, f"/v1/history/{what}?limit=1&format=csv", []
    trust = ssl.create_default_context(cafile=past.home / "ca.pem")
    with httpx.Client(base_url=past.url, verify=trust, headers=headers, trust_env=False) as http:
        whole = http.get(f"/v1/history/{what}").json()
        while target:
            reply = http.get(target)
            rows += csv.DictReader(io.StringIO(reply.text))
            target = reply.links.get("next", {}).get("url")
    assert len(rows) == len(whole) == len(past.cli("history", what).stdout.splitlines()) - 1 > 0
    assert list(rows[0]) == list(whole[0])


def test_a_namespace_learns_nothing_of_another(past):
    token = past.client.create_token("theirs", "viewer", namespaces="team").token
    with Client(past.url, token, past.home / "ca.pem") as team:
        record = team.history
        for rows in (record.decisions(), record.occupancy(), record.preemptions(), record.changes(), record.metering()):
            assert "team" in (text := repr(list(rows)))
            assert "web" not in text
            assert "namespace='default'" not in text
        assert "token.create" in {each.action for each in record.changes()}
        assert "web" not in repr(list(record.events(0, follow=False)))


def test_events_resume_from_any_cursor(past):
    record = past.client.history
    events = list(record.events(0, follow=False))
    assert [each.id for each in events] == [each.id for each in sorted(record.decisions(), key=lambda each: each.seq)]
    assert list(record.events(int(events[2].sequence), follow=False)) == events[3:]
    lines = past.cli("events", "--type", "preempted", "--json").stdout.splitlines()
    assert {json.loads(each)["type"] for each in lines} == {"placement.preempted"}
    lines = past.cli("events", "--job", "low/1", "-n", "team", "--json").stdout.splitlines()
    assert {json.loads(each)["subject"] for each in lines} == {"team/low/1"}
    with pytest.raises(TooOldError):
        next(record.events(10**9))


class Receiver(ThreadingHTTPServer):
    def __init__(self, port, taken, answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if (status := answer()) == 200:
                    taken.append((dict(self.headers), body))
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", port), Handler)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def test_a_webhook_that_is_down_slow_and_restarted_gets_every_event_in_order(own_cell):
    cell, port, taken = own_cell, free_port(), []
    cell.start_master()
    cell.start_agents("m1")
    secret = cell.cli("webhook", "set", "billing", f"http://me:hush@127.0.0.1:{port}/in?key=hush").stdout.strip()
    cell.run_batch("while-down", "true", replicas=4)
    until(lambda: "cannot reach" in cell.client.history.webhooks()[0].trouble)
    answers = iter([500, 200, 302, 200, 200])
    with Receiver(port, taken, lambda: time.sleep(0.2) or next(answers, 503)):
        cell.run_batch("while-slow", "true", replicas=4)
        until(lambda: len(taken) == 3)
    cell.kill("master")
    cell.start_master()
    with Receiver(port, taken, lambda: 200):
        cell.run_batch("later", "true")
        until(lambda: not cell.client.history.webhooks()[0].behind)
    got = [json.loads(body) for _, body in taken]
    assert list(dict.fromkeys(each["id"] for each in got)) == [
        e.id for e in cell.client.history.events(0, follow=False)
    ]
    assert {each["type"] for each in got} >= {"placement.placed", "placement.released"}
    for headers, body in taken:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        signature = hmac.digest(base64.b64decode(secret.removeprefix("whsec_")), signed, "sha256")
        assert headers["webhook-signature"] == f"v1,{base64.b64encode(signature).decode()}"
    stored = b"".join(each.read_bytes() for each in cell.home.glob("cell.db*"))
    assert "hush" not in cell.cli("webhook", "list").stdout + cell.log("master") + stored.decode("latin-1")


def test_a_webhook_that_resets_its_connection_has_its_trouble_named(own_cell):
    own_cell.start_master()
    record = own_cell.client.history
    with socket.create_server(("127.0.0.1", 0)) as server:
        record.set_webhook("rude", WebhookRequest(f"http://127.0.0.1:{server.getsockname()[1]}/"))
        own_cell.client.submit({"name": "web", "command": "true"})
        server.settimeout(30)
        with server.accept()[0] as line:
            line.recv(65_536)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert until(lambda: record.webhooks()[0].trouble) == "cannot reach it (ReadError)"


def test_a_master_with_a_limit_exports_what_every_webhook_has_had(own_cell):
    cell, port, taken = own_cell, free_port(), []
    cell.start_master("--keep-history", "2s")
    cell.start_agents("m1")
    record = cell.client.history
    record.set_webhook("late", WebhookRequest(f"http://127.0.0.1:{port}/", batch=10))
    cell.run_batch("brief", "true", replicas=2)
    made = [each.id for each in record.decisions()]
    with Receiver(port, taken, lambda: 200):
        until(lambda: not list(record.decisions()))
    files = sorted(cell.home.glob("history/*/placement_decisions-*.jsonl"))
    assert sorted(json.loads(line)["id"] for each in files for line in each.read_text().splitlines()) == sorted(made)
    assert sorted(each["id"] for _, body in taken for each in json.loads(body)) == sorted(made)
    with pytest.raises(TooOldError):
        next(record.events(1))
    said = [cell.cli("history", "metering", "--from", at).stderr for at in ("1h", "2999-01-01")]
    assert ["has been exported" in each for each in said] == [True, False]
    refused = cell.cli("master", "--dir", cell.home, "--keep-history", "9d", "--export-to", "/dev/null/x")
    assert "cannot export" in refused.stderr


def test_a_webhook_gets_nothing_of_a_later_namespace_of_the_same_name(own_cell):
    cell, port, taken = own_cell, free_port(), []
    cell.start_master()
    client = cell.client
    for job in ("earlier", "theirs", "later"):
        client.create_namespace("team", {"grants": "process"})
        if job == "theirs":
            client.history.set_webhook("late", WebhookRequest(f"http://127.0.0.1:{port}/", [], ["team"], after=0))
        client.submit({"name": job, "namespace": "team", "command": "true"})
        client.stop(job, namespace="team")
        client.remove(job, namespace="team")
        client.remove_namespace("team")
    with Receiver(port, taken, lambda: 200):
        until(lambda: not client.history.webhooks()[0].behind)
    assert {json.loads(body)["data"]["job"] for _, body in taken} == {"theirs"}


def test_a_query_beyond_its_limits_is_refused(past):
    huge, trust = 10**23, ssl.create_default_context(cafile=past.home / "ca.pem")
    bad = {
        "history/decisions": [f"job=a&task={huge}", "job=%00", "namespace=A%20B", "task=1", "format=xml"],
        "history/occupancy": ["machine=%00"],
        "history/changes": ["subject=%00"],
        "events": [f"follow=false&{each}" for each in (f"after=-{huge}", "job=a/0", "task=1")],
    }
    headers = {"Authorization": f"Bearer {past.token}"}
    with httpx.Client(base_url=past.url, verify=trust, headers=headers, trust_env=False) as http:
        assert [(path, e) for path in bad for e in bad[path] if http.get(f"/v1/{path}?{e}").status_code != 400] == []


def test_a_job_that_could_never_run_waits_with_a_warning(past, tmp_path):
    (file := tmp_path / "huge.yaml").write_text("{name: huge, command: x, resources: {gpu: 2}}")
    done = past.cli("run", file)
    assert (done.returncode, "not enough GPU" in done.stderr) == (0, True)
    assert [each.waiting for each in past.client.history.unmet() if each.gpu_milli] == [1]
    assert list(past.client.history.unmet(end="1h")) == []
