"""Engines that hang, fail or restart, and agents that lose their records of containers."""

import asyncio
import shutil

import pytest
from msgspec import structs

from packhorse.agent import disk_faults
from packhorse.drivers import attempt
from packhorse.drivers.containers import engine as engine_module
from packhorse.drivers.containers import images
from packhorse.drivers.containers.sandbox import ContainerSandbox
from packhorse.model.assets import Assets
from packhorse.model.attempt import End
from packhorse.model.health import Check
from packhorse.model.job import Kind, Limits
from packhorse.model.parts import Container, Part, PartRole
from packhorse.model.quantities import MIB
from packhorse.model.secret import SecretUse
from tests.rigs.container_cell import ContainerCell
from tests.rigs.exits import Exits, order, stop
from tests.rigs.real import until
from tests.rigs.small_disk import SmallDisk
from tests.rigs.standalone_agent import StandaloneAgent, hold, soon, story

WAITS = "echo ran; until [ -e go ]; do sleep 0.05; done; echo done"


@pytest.fixture(scope="module", params=["docker", "podman"])
def container_cell(request, tmp_path_factory):
    with ContainerCell(tmp_path_factory.mktemp(request.param), {"m": request.param}) as container_cell:
        container_cell.engine = container_cell.engines["m"]
        container_cell.pin = container_cell.contain("first", "true")[0].image
        yield container_cell


def boxed(container_cell, image=None):
    image = image or container_cell.image
    pin = container_cell.pin if image == container_cell.image else f"{image.rpartition(':')[0]}@sha256:{'0' * 64}"
    return {"image": image, "assets": Assets("default", (image,), pins={image: pin})}


def let_go(agent, number):
    (agent.host.workspace.root / f"{number}/scratch/go").touch()


@story
async def test_a_frozen_engine_harms_no_running_task_and_holds_up_no_stop(container_cell, tmp_path, monkeypatch):
    async with StandaloneAgent(tmp_path, engine=container_cell.engine.socket) as agent:
        exits, watching = Exits(agent), asyncio.create_task(agent.containers.watch(lambda: None))
        liveness = Check(command="true", interval_s=0.3, timeout_s=2, failures=1, startup_s=0)
        service = await agent.start(1, "exec sleep 600", kind=Kind.SERVICE, liveness=liveness, **boxed(container_cell))
        await agent.start(2, f"{WAITS}; exit 3", **boxed(container_cell))
        await agent.start(3, "exec sleep 600", **boxed(container_cell))
        await soon(lambda: service.progress.healthy)
        monkeypatch.setattr(engine_module, "_PING_S", 1.5)
        with container_cell.engine.frozen():
            order(agent, 4, "echo started", **boxed(container_cell))
            stop(agent, 3)
            let_go(agent, 2)
            assert (await exits.of(4)).displaced
            await soon(lambda: "does not answer" in agent.containers.trouble)
            await exits.of(3)
            assert (service.progress.healthy, 2 in exits) == (True, False)
            monkeypatch.undo()
        assert (await exits.of(2)).code == 3
        assert (agent.log(2), "started" in agent.log(4), 1 in exits, service.failure_reason) == (
            "ran\ndone\n",
            False,
            False,
            "",
        )
        watching.cancel()


@story
async def test_only_what_would_fail_anywhere_is_the_jobs_failure(container_cell, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_RETRIES", 0)
    async with StandaloneAgent(tmp_path, engine=container_cell.engine.socket) as agent:
        exits = Exits(agent)
        order(agent, 1, "true", **boxed(container_cell, "127.0.0.1:1/out-of-reach:1"))
        order(agent, 2, "true", **boxed(container_cell, "127.0.0.1:5000/absent:1"))
        order(agent, 3, ("no-such-program",), **boxed(container_cell))
        order(agent, 4, "true", container=Container(user="nobody-at-all"), **boxed(container_cell))
        order(agent, 5, "true", container=Container(workdir="/bin/busybox/x"), **boxed(container_cell))
        order(agent, 6, None, args=("no-such-program",), **boxed(container_cell))
        order(agent, 7, None, **boxed(container_cell))
        ended = [await exits.of(number) for number in range(1, 8)]
        assert [(each.displaced, bool(each.code)) for each in ended] == [(True, False)] + [(False, True)] * 6, ended


@story
async def test_a_restart_gets_a_secrets_new_value_in_every_place(container_cell, tmp_path):
    secrets = {"a": SecretUse(env="PW", file="keys/pw"), "b": SecretUse(file="/run/pw")}
    script = (
        f"echo $PW $(cat keys/pw) $(cat /run/pw); [ -e go ] && exit; {WAITS}; rm -r keys; ln -s {tmp_path} keys; exit 1"
    )
    async with StandaloneAgent(tmp_path, engine=container_cell.engine.socket) as agent:
        values = dict.fromkeys(secrets, b"old")
        assignment = await agent.start(
            1, script, secrets=secrets, secret_values=values, retries=1, **boxed(container_cell)
        )
        assignment.template = structs.replace(assignment.template, secret_values=dict.fromkeys(secrets, b"new"))
        let_go(agent, 1)
        await agent.ended(1)
        assert (agent.log(1), (tmp_path / "pw").exists()) == ("old old old\nran\ndone\nnew new new\n", False)


@story
async def test_the_containers_of_a_task_share_its_memory_limit(container_cell, tmp_path):
    fields = {"limits": Limits(memory_bytes=64 * MIB), "before_main": (Part("side", PartRole.SIDECAR, None, hold(40)),)}
    async with StandaloneAgent(tmp_path, engine=container_cell.engine.socket) as agent:
        cached = await agent.start(
            1, "head -c 50M /dev/zero > file; cat file file | wc -c; sleep 600", **fields | boxed(container_cell)
        )
        await soon(lambda: agent.log(1))
        await agent.start(2, f"sleep 1; {hold(40)}", **fields | boxed(container_cell))
        assert ((await agent.ended(2)).end, cached.progress.last_exit) == (End.OOM, None)


@story
async def test_a_kill_for_memory_is_reported_so_even_if_the_sidecars_end_is_seen_first(
    container_cell, tmp_path, monkeypatch
):
    wait = ContainerSandbox.wait

    async def slow_for_main(sandbox, part):
        ended = await wait(sandbox, part)
        await asyncio.sleep(2 * attempt._TOGETHER_S if part.role is PartRole.MAIN else 0)
        return ended

    monkeypatch.setattr(ContainerSandbox, "wait", slow_for_main)
    fields = {"limits": Limits(memory_bytes=64 * MIB), "before_main": (Part("side", PartRole.SIDECAR, None, hold(40)),)}
    async with StandaloneAgent(tmp_path, engine=container_cell.engine.socket) as agent:
        await agent.start(1, f"sleep 1; {hold(40)}", **fields | boxed(container_cell))
        assert (await agent.ended(1)).end is End.OOM


@story
async def test_a_full_engine_directory_is_a_warning_and_no_fault(container_cell, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_faults, "_STEADY_S", 0)
    with SmallDisk(tmp_path / "data") as disk:
        async with StandaloneAgent(tmp_path / "home", engine=container_cell.engine.socket) as agent:
            agent.containers.engine.known_facts = agent.containers.engine.facts._replace(data_root=disk.root)
            disk.fill()
            await soon(lambda: "takes no containers" in agent.runner.disk_faults.engine_warning)
            assert not agent.host.faults.clauses
            disk.mend()
            await soon(lambda: not agent.runner.disk_faults.engine_warning)


@story
async def test_work_that_ends_while_engine_and_agent_are_away_is_unobserved_unless_it_was_killed(
    container_cell, tmp_path
):
    async with StandaloneAgent(tmp_path, engine=container_cell.engine.socket) as agent:
        path = f"/containers/{agent.host.attempt_name(await agent.start(1, WAITS, **boxed(container_cell)))}-main/json"
        await agent.start(2, "exec sleep 600", **boxed(container_cell))
        await agent._halt()
        let_go(agent, 1)
        await soon(lambda: not container_cell.engine.api.get(path).json()["State"]["Running"])
        container_cell.engine.stop()
        container_cell.engine.start()
        await agent.__aenter__()
        exits = Exits(agent)
        finished = await exits.of(1)
        if container_cell.engine.kind == "podman":  # which keeps its containers, and their results
            assert (finished.code, finished.unobserved) == (0, False)
        else:
            killed = await exits.of(2)
            assert [(each.code, each.unobserved) for each in (finished, killed)] == [(None, True), (None, False)]


def test_an_agent_without_its_tasks_folder_adopts_the_containers_that_are_wanted_and_kills_the_rest(container_cell):
    until(lambda: not container_cell.client.machines()[0].warnings)
    for name in ("kept", "dropped"):
        container_cell.client.submit(
            {"name": name, "kind": "batch", "image": container_cell.image, "command": WAITS, "at_most_once": True}
        )
    [kept], _ = container_cell.tasks("kept"), container_cell.tasks("dropped")
    [container] = container_cell.containers("m", "kept")
    container_cell.restart_agent(
        "m",
        meanwhile=lambda: (shutil.rmtree(container_cell.directory / "m/tasks"), container_cell.client.stop("dropped")),
    )
    until(lambda: container_cell.client.summary("dropped").state == "stopped")
    assert (container_cell.containers("m", "dropped"), container_cell.containers("m", "kept")[0]["Id"]) == (
        [],
        container["Id"],
    )
    until(lambda: container_cell.inside("kept", "echo here"))
    container_cell.release("kept")
    assert (container_cell.tasks("kept", "succeeded")[0].attempt, container_cell.output("kept")) == (
        kept.attempt,
        "ran\ndone\n",
    )
