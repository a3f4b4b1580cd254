"""Readings, priorities and evictions of real processes, with cgroups and without."""

import asyncio
import subprocess
from pathlib import Path

import psutil
import pytest

from packhorse.drivers.disk.directories import delete_tree
from packhorse.drivers.linux.cgroup_gauge import CgroupGauge
from packhorse.model.attempt import End
from packhorse.model.job import Limits, Resources
from packhorse.model.parts import Part, PartRole
from packhorse.model.quantities import MIB
from packhorse.model.sizing import CpuMemory
from tests.rigs.real import need
from tests.rigs.standalone_agent import SPIN, StandaloneAgent, hold, own_cgroups, soon, story

pytestmark = pytest.mark.real


@pytest.fixture(params=["cgroups", "bare"])
def either(request):
    return own_cgroups() if request.param == "cgroups" else None


def sidecar(command):
    return (Part("side", PartRole.SIDECAR, None, command),)


def cpu_of(agent, number):
    """Its weight, as a share of a core's, and its quota in microseconds."""
    group = agent.host.cgroups.child(agent.host.attempt_name(agent.assignments[number]))
    v1 = group.version == 1
    names, usual = (("cpu.shares", "cpu.cfs_quota_us"), 1024) if v1 else (("cpu.weight", "cpu.max"), 100)
    weight, quota = (Path(group.paths["cpu"], name).read_text().split()[0] for name in names)
    return round(int(weight) / usual, 2), None if quota in ("-1", "max") else int(quota)


def file_system(path):
    return subprocess.check_output(["stat", "--file-system", "--format=%T", path], text=True).strip()


def ranks(pid):
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return {(int(Path(f"/proc/{each.pid}/oom_score_adj").read_text()), each.ionice().ioclass) for each in family}


@story
async def test_the_parts_are_summed_and_still_read_after_the_agent_restarts(tmp_path, either):
    async with StandaloneAgent(tmp_path, cgroups=either) as agent:
        write = "dd if=/dev/urandom of=file bs=1M count=8"
        assignment = await agent.start(1, f"{write}; {hold(40)}", before_main=sidecar(f"{hold(30)} & {SPIN}"))
        for _ in range(2):
            use = await agent.reported(1, lambda use: use.memory_bytes > 70 * MIB and use.cpu_milli and use.disk_bytes)
            assert use.memory_bytes < 100 * MIB
            assert use.cpu_milli < 2500
            await agent.reported(1, lambda use: 8 * MIB <= use.disk_bytes < 9 * MIB)
            await agent.restart()
        assert agent.assignments[1].progress.pid == assignment.progress.pid


@story
async def test_file_cache_that_is_not_in_use_is_not_in_the_working_set(tmp_path):
    async with StandaloneAgent(tmp_path, cgroups=own_cgroups()) as agent:
        need(file_system(agent.host.workspace.root) != "tmpfs", "a disk")
        await agent.start(1, "dd if=/dev/zero of=file bs=1M count=100 conv=fsync; echo written; exec sleep 600")
        await soon(lambda: "written" in agent.log(1))
        await agent.counted(1, lambda counters: counters.memory_bytes < 30 * MIB)


@story
async def test_throttling_counts_as_waiting_though_its_processes_come_and_go(tmp_path):
    async with StandaloneAgent(tmp_path, cgroups=own_cgroups()) as agent:
        await agent.start(1, "while :; do /bin/true; done", limits=Limits(cpu_milli=50))
        seen = []
        last = await agent.counted(1, lambda counters: seen.append(counters.waited_s) or counters.throttled_s > 1)
        assert seen == sorted(seen)
        assert last.waited_s > 0.3 > last.cpu_s / last.throttled_s


@story
async def test_processes_that_share_a_core_are_seen_to_wait(tmp_path, either):
    async with StandaloneAgent(tmp_path, cgroups=either) as agent:
        core = psutil.Process().cpu_affinity()[0]
        await agent.start(1, f"exec taskset -c {core} sh -c '{SPIN} & {SPIN}'")
        last = await agent.counted(1, lambda counters: counters.waited_s > 0.5)
        assert last.throttled_s == 0


def test_a_group_that_has_gone_gives_no_reading():
    group = own_cgroups().child(f"packhorse-test-{psutil.Process().pid}")
    group.create(100, Limits())
    gauge = CgroupGauge.of(group)
    before = gauge.read()
    group.remove()
    assert (before.cpu_s, gauge.read(), group.threads()) == (0, None, [])


@story
async def test_a_scratch_directory_that_has_gone_measures_nothing(tmp_path, either):
    async with StandaloneAgent(tmp_path, cgroups=either) as agent:
        assignment = await agent.start(1, "echo x > file; exec sleep 600")
        await agent.reported(1, lambda use: use.disk_bytes)
        delete_tree(agent.host.workspace.directory(assignment))
        await agent.reported(1, lambda use: not use.disk_bytes)


@story
async def test_weight_follows_charge_and_band_and_the_quota_is_the_lower_of_limit_and_ceiling(tmp_path):
    async with StandaloneAgent(tmp_path, cgroups=own_cgroups()) as agent:
        await agent.start(1, "exec sleep 600", limits=Limits(cpu_milli=400))
        await agent.start(2, "exec sleep 600", priority=100, resources=Resources(cpu_milli=5000))
        assert (cpu_of(agent, 1), cpu_of(agent, 2)) == ((0.5, 40_000), (0.1, None))
        agent.change(1, charge=CpuMemory(2000, 64 * MIB))
        for ceiling, quotas in ((100, [10_000, 10_000]), (900, [40_000, 90_000]), (None, [40_000, None])):
            agent.ceil(1, ceiling)
            agent.ceil(2, ceiling)
            assert [cpu_of(agent, 1), cpu_of(agent, 2)] == [*zip((2, 0.1), quotas, strict=True)]


@story
async def test_lower_bands_come_last_for_the_disk_and_first_for_the_kernels_killer(tmp_path, either):
    async with StandaloneAgent(tmp_path, cgroups=either) as agent:
        assignment = await agent.start(1, "sleep 600 & sleep 600 & echo up; wait", priority=0)
        await soon(lambda: agent.log(1))
        assert ranks(assignment.progress.pid) == {(1000, psutil.IOPRIO_CLASS_IDLE)}
        beside = await agent.runner.attempts[1].sandbox.run_command(
            assignment.template.parts[-1], "cat /proc/self/oom_score_adj", None
        )
        assert (await beside.read()).data == b"1000\n"
        await beside.wait()
        await beside.close()
        agent.change(1, priority=100)
        assert ranks(assignment.progress.pid) == {(800, psutil.IOPRIO_CLASS_BE)}
        agent.change(1, priority=200)
        assert {score for score, _ in ranks(assignment.progress.pid)} == {500}


@story
async def test_within_a_band_the_kernel_kills_a_task_that_cannot_move_last(tmp_path):
    async with StandaloneAgent(tmp_path) as agent:
        kinds = [
            {"priority": priority, "can_move": can_move} for priority in (0, 100, 200) for can_move in (True, False)
        ]
        assignments = [await agent.start(1 + at, "exec sleep 600", **kind) for at, kind in enumerate(kinds)]
        assert [min(ranks(each.progress.pid))[0] for each in assignments] == [1000, 900, 800, 650, 500, 0]


@story
async def test_an_eviction_kills_every_part_without_a_sigterm_and_says_why_in_the_log(tmp_path, either):
    async with StandaloneAgent(tmp_path, cgroups=either, memory_bytes=64 * MIB) as agent:
        polite = "trap 'echo asked' TERM; while :; do sleep 0.1; done"
        await agent.start(1, hold(80), priority=100, before_main=sidecar(polite))
        last = await agent.ended(1)
        assert (last.end, last.code, agent.log(1, "side")) == (End.EVICTED, 137, "")
        assert agent.log(1).startswith("packhorse: evicted: its machine ran short of memory")


@story
async def test_a_full_file_system_costs_only_the_task_that_filled_it(tmp_path):
    need(psutil.Process().uids().effective == 0, "root, to mount a small file system")
    async with StandaloneAgent(
        tmp_path, disk_bytes=128 * MIB
    ) as agent:  # more than there is, as when others share the disk
        root = agent.host.workspace.root
        mount = await asyncio.create_subprocess_exec("mount", "-t", "tmpfs", "-o", "size=64m,mode=711", "tmpfs", root)
        need(await mount.wait() == 0, "the right to mount")
        try:
            within = {"priority": 0, "resources": Resources(disk_bytes=30 * MIB)}
            await agent.start(1, "head -c 20M /dev/zero > file; exec sleep 600", **within)
            await agent.reported(1, lambda use: use.disk_bytes >= 20 * MIB)
            await agent.start(2, "cat /dev/zero > file; exec sleep 600")
            assert "short of disk" in (await agent.ended(2)).detail
            await soon(lambda: not (root / "2").exists())
            for _ in range(3):
                await agent.reported(1, lambda use: True)
            assert not agent.assignments[1].eviction_reason
        finally:
            await (await asyncio.create_subprocess_exec("umount", "--lazy", root)).wait()
