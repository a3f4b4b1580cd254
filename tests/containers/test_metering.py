"""Readings, priorities and evictions of containers, on both engines."""

from pathlib import Path

import psutil
import pytest

from packhorse.drivers.containers import sandbox
from packhorse.drivers.containers.record import ContainerRecord
from packhorse.model.assets import Assets
from packhorse.model.attempt import End
from packhorse.model.job import Limits, Resources
from packhorse.model.parts import Part, PartRole
from packhorse.model.quantities import MIB
from packhorse.model.sizing import CpuMemory
from tests.rigs.engines import Engine
from tests.rigs.lab import Lab
from tests.rigs.registry import Registry
from tests.rigs.standalone_agent import SPIN, StandaloneAgent, hold, soon, story


@pytest.fixture(scope="module", params=["docker", "podman"])
def engine(request, tmp_path_factory):
    place = tmp_path_factory.mktemp(request.param)
    with Lab(place) as lab, Registry(place / "registry") as registry:
        registry.serve(host := lab.host("m"))
        with Engine(request.param, host, place / "engine") as engine:
            image = registry.push("base:1")
            pins = {image.name: f"127.0.0.1:5000/base@{image.digest}"}
            engine.contained = {"image": image.name, "assets": Assets("default", images=(image.name,), pins=pins)}
            yield engine


@pytest.fixture(params=["seen", "unseen"])
def seen(request, monkeypatch):
    """An agent that is itself in a container, or whose engine is in a virtual machine, finds no process."""
    if request.param == "unseen":
        monkeypatch.setattr(sandbox, "locate", lambda pid, container: None)
    return request.param == "seen"


async def inside(agent, number, command):
    session = await agent.runner.attempts[number].sandbox.run_command(
        agent.assignments[number].template.parts[-1], command, None
    )
    said = b""
    while output := await session.read():
        said += output.data
    await session.close()
    return said.decode()


@story
async def test_parts_and_layers_are_summed_and_still_read_after_the_agent_restarts(tmp_path, engine, seen):
    async with StandaloneAgent(tmp_path, engine=engine.socket) as agent:
        write = "for file in file /tmp/file; do dd if=/dev/urandom of=$file bs=1M count=4; done"
        side = (Part("side", PartRole.SIDECAR, None, f"{hold(30)} & {SPIN}"),)
        await agent.start(1, f"{write}; {hold(40)}", before_main=side, limits=Limits(cpu_milli=100), **engine.contained)
        for restart in (True, False):
            use = await agent.reported(1, lambda use: use.memory_bytes > 70 * MIB and 50 < use.cpu_milli < 150)
            assert use.memory_bytes < 100 * MIB
            await agent.reported(1, lambda use: 8 * MIB <= use.disk_bytes < 10 * MIB)
            if seen or engine.kind == "docker":  # Podman's answers leave it out
                await agent.counted(1, lambda counters: counters.throttled_s > 0.2 and counters.waited_s > 0.2)
            if restart:
                await agent.restart()


@story
async def test_weight_and_quota_change_while_it_runs(tmp_path, engine, seen):
    v1 = Path("/sys/fs/cgroup/cpu/cpu.shares").exists()
    # Under v2 each runtime has its own way to turn shares into a weight, so only the quota is compared.
    look = "$(cat cpu/cpu.shares cpu/cpu.cfs_quota_us)" if v1 else "- $(sed 's/ .*//; s/max/-1/' cpu.max)"
    watch = f"cd /sys/fs/cgroup; while :; do echo {look}; sleep 0.1; done"
    async with StandaloneAgent(tmp_path, engine=engine.socket) as agent:

        async def becomes(shares, quota):
            await soon(lambda: agent.log(1).endswith(f"{shares if v1 else '-'} {quota}\n"))

        await agent.start(1, watch, priority=100, resources=Resources(cpu_milli=5000), **engine.contained)
        await becomes(102, -1)
        assert await inside(agent, 1, "cat /proc/1/oom_score_adj") == "800\n"
        agent.ceil(1, 300)
        await becomes(102, 30_000)
        agent.change(1, charge=CpuMemory(10_000, 64 * MIB))
        agent.ceil(1, None)
        await becomes(204, -1)
        if seen:
            agent.change(1, priority=0)
            assert await inside(agent, 1, "cat /proc/1/oom_score_adj") == "1000\n"
            first = ContainerRecord.load(agent.host.directory(agent.assignments[1]), 1).process
            assert psutil.Process(first.pid).ionice().ioclass == psutil.IOPRIO_CLASS_IDLE


@story
async def test_an_eviction_kills_every_part_without_a_sigterm_and_says_why_in_the_log(tmp_path, engine, seen):
    async with StandaloneAgent(tmp_path, engine=engine.socket, memory_bytes=64 * MIB) as agent:
        side = (Part("side", PartRole.SIDECAR, None, "trap 'echo asked' TERM; while :; do sleep 0.1; done"),)
        await agent.start(1, hold(80), priority=100, before_main=side, **engine.contained)
        last = await agent.ended(1)
        assert (last.end, last.code, agent.log(1, "side")) == (End.EVICTED, 137, "")
        assert agent.log(1).startswith("packhorse: evicted: its machine ran short of memory")
