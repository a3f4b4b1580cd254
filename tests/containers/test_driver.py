"""One suite for both engines."""

import asyncio
import json
import time
import urllib.request

import pytest

from packhorse.client import RefusedError
from packhorse.doctor.machine import check_engine
from packhorse.drivers import probes
from packhorse.drivers.containers.engine import EngineClient
from packhorse.drivers.containers.session import ContainerSession
from tests.rigs.real import until
from tests.rigs.registry import base_archive
from tests.rigs.stories import exec_works, parts_start_and_stop_in_order, volume_outlives_its_task
from tests.rigs.yard import Yard

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
WEB = "echo hello > index.html; exec httpd -f -p $PORT_HTTP"


@pytest.fixture(scope="module", params=["docker", "podman"])
def yard(request, tmp_path_factory):
    with Yard(tmp_path_factory.mktemp(request.param), {"m": request.param}) as yard:
        yard.engine = yard.engines["m"]
        yield yard


def test_tasks_that_start_together_share_one_pull_and_leave_no_container(yard):
    image = yard.registry.push(
        "shared:1", files=[{"/hello": b"#!/bin/sh\necho hello $*"}], config={"Entrypoint": ["/hello"]}
    )
    before = len(yard.registry.requests(yard.engine.host))
    task, output = yard.contain("many", None, image=image.name, args=["task", "${PACKHORSE_TASK}"], replicas=3)
    assert (task.state, output, task.image) == ("succeeded", "hello task 0\n", f"127.0.0.1:5000/shared@{image.digest}")
    assert sum("/manifests/1 " in line for line in yard.registry.requests(yard.engine.host)[before:]) == 1
    until(lambda: yard.containers("m") == [])


def test_a_tag_means_one_digest_for_a_version_and_a_rollback_restores_it(yard):
    def push(text):
        return yard.registry.push("moving:latest", files=[{"/which": text}]).name

    def seen():
        return {yard.inside("moving", "cat /which", task=each.index) for each in yard.client.status("moving").tasks}

    quick = {"image": push(b"old"), "update": {"soak": "0s", "max_surge": 2}}
    yard.serve("moving", "exec sleep 600", **quick)
    push(b"new")
    yard.serve("moving", "exec sleep 600", replicas=2, **quick)
    assert seen() == {"old"}
    yard.serve("moving", "exec sleep 601", replicas=2, **quick)
    assert seen() == {"new"}
    assert f"digest of {quick['image']}" in [each.field for each in yard.client.versions("moving")[-1].changes]
    yard.client.rollback("moving", 2)
    yard.client.wait("moving", timeout_s=60)
    assert seen() == {"old"}
    yard.stop("moving")


def test_the_doctor_knows_the_engine_and_its_runtimes(yard):
    assert check_engine(yard.engine.socket).message.lower().startswith(f"{yard.engine.kind} answers")
    assert check_engine(yard.engine.socket, "imagined").status == "failed"


def test_a_missing_image_fails_with_the_registrys_words(yard):
    task, output = yard.contain("absent", "true", image="127.0.0.1:5000/base:nope")
    assert task.state == "failed"
    for said in (task.reason, output):
        assert "could not pull 127.0.0.1:5000/base:nope" in said
        assert "manifest unknown" in said


def test_a_copy_on_the_machine_serves_if_it_was_made_there_but_not_if_its_tag_has_gone(yard):
    image = yard.registry.push("withdrawn:1", files=[{"/w": b"w"}]).name
    assert yard.contain("offered", "true", image=image)[0].state == "succeeded"
    yard.registry.delete("withdrawn:1")
    assert "manifest unknown" in yard.contain("withdrawn", "true", image=image)[0].reason
    where = {"fromSrc": "-", "repo": "127.0.0.1:5000/homemade:1"}
    yard.engine.api.post("/images/create", params=where, content=base_archive()).raise_for_status()
    task, _ = yard.contain("homemade", ["/bin/true"], image=where["repo"])
    assert (task.state, task.image[:7]) == ("succeeded", "sha256:")
    until(lambda: yard.engine.api.delete(f"/images/{where['repo']}").is_success)


def test_a_private_image_takes_the_right_login_even_where_it_is_cached(yard):
    image = yard.registry.push("private:1", files=[{"/p": b"p"}], private=True).name
    yard.client.set_secret("wrong", "tester:guess???>>>")
    yard.client.set_secret(
        "right", json.dumps({"auths": {"https://127.0.0.1:5001/v2/": {"auth": "dGVzdGVyOnNlY3JldA=="}}})
    )
    assert (
        "check the secret wrong" in yard.contain("guess", "true", image=image, container={"login": "wrong"})[0].reason
    )
    task, output = yard.contain("known", "env", image=image, container={"login": "right"})
    assert (task.state, "dGVzdGVy" in output) == ("succeeded", False)
    yard.client.create_namespace("neighbour")
    for name, reference in (("by-tag", image), ("by-digest", task.image)):
        assert "add container.login" in yard.contain(name, "true", image=reference, namespace="neighbour")[0].reason
    yard.client.set_secret("plain", yard.registry.login, namespace="neighbour")
    assert (
        yard.contain("shown", "true", image=image, namespace="neighbour", container={"login": "plain"})[0].exit_code
        == 0
    )


def test_limits_hold_and_running_out_of_memory_is_named(yard):
    files = "cd /sys/fs/cgroup; cat pids.max pids/pids.max cpu.max cpu/cpu.cfs_quota_us 2>/dev/null; true"
    assert yard.contain("held", files, limits={"cpu": 0.25, "processes": 77})[1].split()[:2] == ["77", "25000"]
    task, _ = yard.contain("greedy", ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M"], resources={"memory": "32Mi"})
    assert "out of memory (OOM); its limit is 32Mi" in task.reason


def test_it_runs_without_privileges_where_the_image_allows(yard):
    look = "id -u; grep -E 'CapEff|NoNewPrivs' /proc/self/status"

    def powers(name, config, command=look, **fields):
        words = yard.contain(name, command, image=yard.registry.push(f"{name}:1", config=config).name, **fields)[
            1
        ].split()
        return int(words[0]), int(words[2], 16), words[4]

    uid, *rest = powers("plain", {"WorkingDir": "/tmp"})
    assert (uid > 0, *rest) == (True, 0, "1")
    assert powers("named", {"User": "app"}) == (1000, 0, "1")
    assert powers("entry", {"Cmd": ["sh", "-c", look]}, None) == (0, 0b100_1110_1011, "1")
    assert powers("told", {"Cmd": ["sh", "-c", look]}, None, container={"user": "app"}) == (1000, 0, "1")
    assert yard.contain("own", "echo $(id -u) $PWD", container={"image_defaults": True})[1] == "0 /\n"
    steps = [{"name": "same", "command": "id -u"}, {"name": "other", "command": "id -u", "image": yard.image}]
    yard.contain("heirs", "true", container={"user": "app"}, init=steps)
    assert [yard.output("heirs", part=each["name"]) for each in steps] == ["1000\n", f"{uid}\n"]


def test_a_port_is_published_and_is_healthy_only_once_something_listens(yard):
    job = {"ports": {"http": {"to": 80}}, "health": {"port": "http", "interval": "0.2s"}}
    yard.client.submit(
        {"name": "web", "image": yard.image, "command": f"until [ -e go ]; do sleep 0.1; done; {WEB}"} | job
    )
    until(lambda: "connection refused" in yard.client.status("web").tasks[0].reason)
    yard.inside("web", "touch go")
    yard.client.wait("web", timeout_s=30)
    assert DIRECT.open(f"http://{yard.client.endpoints('web').endpoints[0].target('http')}/").read() == b"hello\n"
    began = time.monotonic()
    yard.stop("web")
    assert time.monotonic() - began < 20  # its grace is 30 s, and httpd has no handler for SIGTERM


def test_logs_are_whole_and_outlive_their_attempts(yard):
    assert yard.contain("loud", "seq 20000; printf end")[1] == "".join(f"{n + 1}\n" for n in range(20_000)) + "end"
    task, output = yard.contain("again", "echo try $PACKHORSE_ATTEMPT >&2; exit 3", retries=1)
    assert (task.exit_code, output) == (3, "try 1\ntry 2\n")


def test_files_secrets_and_host_paths_arrive(yard, tmp_path):
    (tmp_path / "given").write_text("host ")
    (tmp_path / "covered").touch()
    mounts = {"/in": str(tmp_path), "/in/covered": str(tmp_path / "given")}
    yard.client.set_secret("key", "hush ")
    fields = {
        "files": {"/etc/app.ini": "absolute ", "conf/a": "relative "},
        "secrets": {"key": {"env": "KEY", "file": "/run/secrets/key"}},
        "container": {"mounts": mounts, "user": "root", "shared": {"/etc/a": "one", "/b": "one", "/c": "two"}},
        "init": {"name": "fill", "user": "app", "command": "printf 'shared ' > /etc/a/note"},
    }
    script = "cat /etc/app.ini conf/a /run/secrets/key /in/covered /b/note; ls /c; echo $KEY; "
    script += "! (echo >/in/covered) 2>/dev/null"
    task, output = yard.contain("fed", script, **fields)
    assert (task.exit_code, output) == (0, "absolute relative hush host shared hush\n")
    task, _ = yard.contain("typo", "true", container={"mounts": {"/in": str(tmp_path / "gievn")}})
    assert ("correct container.mounts" in task.reason, (tmp_path / "gievn").exists()) == (True, False)


def test_the_hosts_network_needs_a_grant(yard):
    yard.client.create_namespace("guest")
    with pytest.raises(RefusedError, match="the host's network needs a grant"):
        yard.contain("out", "true", namespace="guest", container={"network": "host"})
    assert yard.engine.host.address in yard.contain("out", "ip address", container={"network": "host"})[1]


def test_a_runtime_is_used_where_the_engine_honours_it_and_waited_for_elsewhere(yard):
    yard.client.submit(
        {"name": "boxed", "image": yard.image, "command": "exec sleep 600", "container": {"runtime": "sandboxed"}}
    )
    if yard.engine.kind == "docker":
        yard.tasks("boxed")
        [box] = yard.containers("m", "boxed")
        assert yard.engine.api.get(f"/containers/{box['Id']}/json").json()["HostConfig"]["Runtime"] == "sandboxed"
    else:
        until(lambda: "no container runtime named sandboxed" in yard.client.status("boxed").tasks[0].reason)
    yard.stop("boxed")


def test_exec(yard):
    exec_works(yard, image=yard.image)


def test_a_command_that_is_left_is_killed(yard):
    yard.client.submit({"name": "left", "image": yard.image, "command": "echo up; exec sleep 600"})
    yard.tasks("left")
    with yard.client.exec("left", "echo $$; exec sleep 600") as remote:
        pid = int(next(iter(remote)).output)
    until(lambda: "gone" in yard.inside("left", f"kill -0 {pid} || echo gone"))
    yard.stop("left")


def test_a_check_is_killed_however_early_it_times_out(yard):
    async def time_out(container):
        await (engine := EngineClient(yard.engine.socket)).greet()
        for timeout_s in (0.005, 0.01, 0.02, 0.04, 0.08):
            opening = ContainerSession.open(engine, container, ["sleep", "601"], None)
            assert await probes.within(timeout_s, probes.by_command(opening, quote_output=False))

    yard.serve("hasty", "exec sleep 600")
    [container] = yard.containers("m", "hasty")
    asyncio.run(time_out(container["Id"]))
    until(lambda: "sleep 601" not in yard.inside("hasty", "ps"), 10)
    yard.stop("hasty")


def test_parts(yard):
    parts_start_and_stop_in_order(yard, image=yard.image)


def test_volumes(yard):
    volume_outlives_its_task(yard, image=yard.image)


def test_a_new_agent_finds_its_containers_with_what_they_said_and_how_they_ended(yard):
    script = "echo before; until [ -e go ]; do sleep 0.1; done; echo meanwhile; touch said; "
    side = {"name": "side", "command": "exec sleep 600"}
    stays = yard.serve(
        "stays", script + "until [ -e more ]; do sleep 0.1; done; echo after; exec sleep 600", sidecars=side
    )
    yard.client.submit(
        {
            "name": "ends",
            "kind": "batch",
            "image": yard.image,
            "command": script + "exit 7",
            "init": side | {"command": "echo once"},
        }
    )
    ends = yard.tasks("ends")[0]
    until(lambda: yard.output("ends"))
    scratch = [yard.directory / f"m/work/{each.assignment}/scratch" for each in (stays, ends)]
    time.sleep(0.3)  # a line from the last moments of an agent may come twice

    def meanwhile():
        for each in scratch:
            (each / "go").touch()
            until((each / "said").exists)

    yard.restart_agent("m", meanwhile=meanwhile)
    assert (yard.tasks("ends", "failed")[0].exit_code, yard.output("ends")) == (7, "before\nmeanwhile\n")
    assert yard.output("ends", part="side") == "once\n"
    until(lambda: yard.inside("stays", "touch more; echo done"))
    until(lambda: "after" in yard.output("stays"))
    assert yard.output("stays") == "before\nmeanwhile\nafter\n"
    assert (yard.tasks("stays")[0].pid, yard.tasks("stays")[0].attempt) == (stays.pid, 1)
    yard.stop("stays")


def test_while_the_engine_is_away_the_machine_says_so_and_no_work_is_taken_for_done(yard):
    script = "trap 'exit 0' TERM; echo up; until [ -e go ]; do sleep 0.1; done; echo done"
    yard.client.submit({"name": "long", "kind": "batch", "image": yard.image, "command": script})
    until(lambda: yard.output("long"))
    yard.serve("served", "exec sleep 600", ports={"http": {}})
    yard.engine.stop()
    try:
        until(lambda: "cannot be used" in "".join(yard.client.machines()[0].warnings))
        yard.client.submit({"name": "waits", "kind": "batch", "image": yard.image, "command": "true"})
        until(lambda: "no container engine" in yard.client.status("waits").tasks[0].reason)
        if yard.engine.kind == "docker":
            until(lambda: not yard.client.endpoints("served").endpoints, 3)
            yard.stop("served")
        else:
            assert yard.client.endpoints("served").endpoints
    finally:
        yard.engine.start()
    assert yard.client.wait("waits", timeout_s=60).state == "succeeded"
    attempts = 2 if yard.engine.kind == "docker" else 1  # Docker stops its containers, and Podman does not
    until(lambda: yard.output("long").count("up") == attempts and yard.inside("long", "echo alive") == "alive\n")
    yard.release("long")
    assert (yard.tasks("long", "succeeded")[0].attempt, yard.output("long")) == (attempts, "up\n" * attempts + "done\n")
    yard.stop("served")


def test_work_that_the_engine_stops_while_the_agent_is_away_is_not_taken_for_done(yard):
    script = "trap 'exit 0' TERM; echo up; while :; do sleep 0.1; done"
    yard.client.submit({"name": "unseen", "kind": "batch", "image": yard.image, "command": script})
    until(lambda: yard.output("unseen"))
    yard.restart_agent("m", meanwhile=lambda: (yard.engine.stop(), yard.engine.start()))
    attempts = 2 if yard.engine.kind == "docker" else 1
    until(lambda: yard.output("unseen").count("up") >= attempts and yard.inside("unseen", "echo alive"))
    task = yard.tasks("unseen")[0]
    assert (task.attempt, task.failures) == (attempts, 0)
    yard.stop("unseen")


def test_only_what_the_agent_made_is_evicted_or_swept(yard):
    theirs, ours = (
        yard.registry.push(f"{name}:1", files=[{"/name": name.encode()}]).name for name in ("theirs", "ours")
    )
    yard.engine.api.post("/images/create", params={"fromImage": theirs})
    foreign = yard.engine.api.post("/containers/create", json={"Image": yard.image, "Cmd": ["true"]}).json()["Id"]
    for name, image in (("theirs", theirs), ("ours", ours)):
        yard.contain(name, "true", image=image)
    until(lambda: len(yard.containers("m")) == 1)
    yard.restart_agent("m", "--keep-images", "1s")
    until(lambda: yard.tags("m") == {theirs, yard.image})
    assert [each["Id"] for each in yard.containers("m")] == [foreign]
