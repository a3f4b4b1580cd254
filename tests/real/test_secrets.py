import base64

import pytest

from packhorse.client import Client, GivenSecret, InvalidJobError, PackhorseError, RefusedError
from tests.rigs.real import packhorse, until

VALUE = "correct horse battery staple"
FORMS = VALUE.encode(), base64.b64encode(VALUE.encode())[:30]


def holds_it(directory):
    return any(form in path.read_bytes() for path in directory.rglob("*") if path.is_file() for form in FORMS)


def test_a_secret_reaches_its_tasks_and_nothing_else(own_cell):
    own_cell.start_master()
    own_cell.start_agents("m1", "m2")
    job = {
        "name": "keeper",
        "command": 'test "$WORD" = "$(cat conf/word)" && cat conf/app.ini && echo ${#WORD}; exec sleep 600',
        "constraints": "machine == m1",
        "health": {"command": "echo $WORD; false", "failures": 1},
        "files": {"conf/app.ini": "workers = 4\n"},
        "secrets": {"word": {"env": "WORD", "file": "conf/word"}},
    }
    assert own_cell.cli("secret", "set", "word", input=VALUE + "\n").returncode == 0
    own_cell.kill("master")
    own_cell.start_master()
    job["secrets"]["other"] = {"file": "other"}
    own_cell.client.submit(job, secrets=[GivenSecret("default", "other", VALUE.encode())])
    assert until(lambda: "28" in (output := own_cell.output("keeper")) and output) == "workers = 4\n28\n"
    until(lambda: own_cell.client.status("keeper").tasks[0].reason.endswith("exited with code 1"))
    replies = own_cell.client.status("keeper"), own_cell.client.why("keeper"), own_cell.client.secrets()
    assert VALUE not in repr(replies) + own_cell.log("master") + own_cell.log("m1")
    assert [holds_it(own_cell.directory / each) for each in ("master", "m1", "m2")] == [False, True, False]
    assert "keeper uses the secret" in own_cell.cli("secret", "remove", "word").stderr
    own_cell.client.stop("keeper")
    until(lambda: own_cell.client.summary("keeper").ended and not list(own_cell.directory.glob("m1/tasks/*/duty.json")))

    own_cell.kill("master")
    (own_cell.home / "secrets.key").unlink()
    refused = packhorse("master", "--dir", own_cell.home, "--listen", "127.0.0.1:0")
    assert (refused.returncode, "secrets.key is missing" in refused.stderr) == (1, True)


def test_the_sdk_submits_a_file_with_the_secrets_that_it_holds(cell, tmp_path):
    cell.client.create_namespace("filed", {"grants": ["container"]})
    (path := tmp_path / "all.yaml").write_text("""
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData: {word: hush}
---
apiVersion: v1
kind: Pod
metadata: {name: told}
spec:
  nodeSelector: {found: nowhere}
  containers: [{name: main, image: told, envFrom: [{secretRef: {name: login}}]}]
""")
    [job] = cell.client.read_files(path, namespace="filed")
    assert (job["name"], job["namespace"], "hush" in str(job)) == ("told", "filed", False)
    [change] = cell.client.submit_files(path, namespace="filed")
    stored = [each.name for each in cell.client.secrets(namespace="filed")]
    assert (change.change, stored) == ("created", ["login-word"])
    cell.client.stop("told", namespace="filed")


def test_secrets_come_with_a_submission_or_not_at_all(cell):
    cell.grant("given")
    client, word = cell.client, GivenSecret("given", "word", VALUE.encode())
    job = {"name": "told", "namespace": "given", "kind": "batch", "command": "echo ${#WORD}"}
    job["secrets"] = {"word": {"env": "WORD"}}
    assert client.plan(job, secrets=[word]).jobs[0].change == "created"
    with pytest.raises(RefusedError, match="priority"):
        client.submit(job | {"priority": 399}, secrets=[word])
    with pytest.raises(RefusedError, match="must be UTF-8"):
        client.submit(job, secrets=[GivenSecret("given", "word", b"\xff")])
    with pytest.raises(InvalidJobError, match="given twice"):
        client.submit(job, secrets=[word, GivenSecret("given", "word", b"")])
    token = client.create_token("giver", role="submitter", namespaces=["given"]).token
    with (
        Client(cell.url, token, cell.home / "ca.pem") as giver,
        pytest.raises(PackhorseError, match="not for the namespace"),
    ):
        giver.submit(job, secrets=[word, GivenSecret("default", "foreign", b"")])
    assert client.secrets(namespace="given") == []

    client.submit(job, secrets=[word])
    client.wait("told", namespace="given")
    stored = client.secrets(namespace="given")
    assert (cell.output("told", namespace="given"), client.submit(job, secrets=[word])[0].change) == (
        "28\n",
        "unchanged",
    )
    assert client.secrets(namespace="given") == stored
    client.submit(job, secrets=[GivenSecret("given", "word", b"new")])
    assert [each.action for each in client.history.changes(namespace="given")].count("secret.set") == 2
    assert VALUE not in repr(word)
