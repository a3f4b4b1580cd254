"""Makes the sample of the current database format: `python -m tests.frozen.freeze`. Never remake a released one."""

import json
import shutil
import sqlite3
import ssl
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx

from packhorse.client import WebhookRequest
from packhorse.model.usage import Sample
from packhorse.store.upgrades import formats
from tests.rigs.real import RealCell, packhorse, until

JOBS = [
    {
        "name": "web",
        "replicas": 2,
        "command": "echo $WORD; exec sleep 600",
        "ports": {"http": {}},
        "secrets": {"word": {"env": "WORD"}},
        "health": {"command": "true"},
        "update": {"soak": "0s", "trial": "0s"},
        "lost_after": "5m",
    },
    {
        "name": "db",
        "command": "echo kept >>data/file; exec sleep 600",
        "volumes": {"data": "data"},
        "at_most_once": True,
    },
    {"name": "done", "kind": "batch", "command": "echo finished"},
    {"name": "nightly", "kind": "batch", "command": "true", "schedule": "0 2 29 2 *"},
    {
        "name": "waiting",
        "namespace": "team",
        "image": "app:1",
        "resources": {"gpu": 0.5},
        "sidecars": {"name": "s", "command": "x"},
    },
]
WEB = "/v1/jobs/default/web"
CALLS = [
    ("POST", "/v1/jobs", {"jobs": JOBS[2:3]}),
    ("POST", WEB + "/scale", {"replicas": 2}),
    ("POST", "/v1/machines/cordon", {"machines": ["m1"], "undo": True}),
    ("PATCH", "/v1/namespaces/team", {"max_priority": 299}),
    *(("GET", WEB + rest, None) for rest in ("", "/summary", "/why", "/versions", "/endpoints", "/tasks/0/logs")),
    *(
        ("GET", f"/v1/{rest}", None)
        for rest in ("cell", "jobs", "machines", "namespaces", "tokens", "jobs/default/absent", "rebalance")
    ),
    *(("GET", f"/v1/namespaces/default/{rest}", None) for rest in ("secrets", "volumes")),
    ("GET", "/v1/discovery/prometheus", None),
    *(("GET", f"/v1/history/{what}", None) for what in ("decisions", "occupancy", "changes", "policies", "metering")),
    ("GET", "/v1/webhooks", None),
]


def call(cell, method, path, body):
    trust, headers = ssl.create_default_context(cafile=cell.home / "ca.pem"), {"Authorization": f"Bearer {cell.token}"}
    reply = httpx.request(method, cell.url + path, json=body, headers=headers, verify=trust, trust_env=False)
    return {"method": method, "path": path, "body": body, "status": reply.status_code, "reply": reply.json()}


def freeze(cell, sample):
    cell.start_master()
    cell.start_agents("m1", arguments=("--address", "127.0.0.1"))
    cell.client.create_namespace("team", {"quota": {"production": {"cpu": 4}}})
    cell.client.create_token("reader", "viewer", namespaces="team")
    cell.client.set_secret("word", "hush")
    cell.client.history.set_webhook("idle", WebhookRequest("http://127.0.0.1:9/", types=["migrated"]))
    for version in ("1", "2"):
        cell.client.submit(JOBS[0] | {"env": {"V": version}}, *JOBS[1:])
        until(lambda: (web := cell.client.summary("web")).state == "running" and not web.rollout)
    hours = range(int(time.time()) - 2 * 86_400, int(time.time()), 3600)
    cell.client.seed("waiting", [Sample(at, 3600, 700, 2**30) for at in hours], namespace="team")
    samples = [call(cell, *each) for each in CALLS]
    (sample / "api.json").write_text("[\n" + ",\n".join(map(json.dumps, samples)) + "\n]\n")
    # This also writes cell.backup.key, where a restore finds it.
    assert packhorse("backup", sample / "cell.backup", "--dir", cell.home).returncode == 0
    for name in ("m1", "master"):
        cell.kill(name)
    with closing(sqlite3.connect(cell.home / "cell.db")) as database:
        database.execute("VACUUM")
    with tarfile.open(sample / "directories.tar.gz", "w:gz", dereference=True) as archive:
        for name in ("master/cell.db", "master/secrets.key", "m1/volumes"):
            archive.add(cell.directory / name, name)
        for path in (*cell.directory.glob("m1/*.json"), *cell.directory.glob("m1/tasks/*/*")):
            # These two files are not valid after a reboot.
            if path.is_file() and path.name not in ("run.json", "cgroup.json"):
                archive.add(path, path.relative_to(cell.directory))


if __name__ == "__main__":
    (sample := Path(__file__).with_name(formats()[-1])).mkdir()
    try:
        with tempfile.TemporaryDirectory() as directory, RealCell(Path(directory)) as cell:
            freeze(cell, sample)
    except BaseException:
        shutil.rmtree(sample)
        raise
