"""An agent whose cgroup has only some of the controllers enforces the limits that it can."""

import os
import subprocess
from pathlib import Path

import msgspec
import pytest

from packhorse.drivers.linux.cgroups import Cgroup, NoCgroupsError, check_parent, unenforced
from packhorse.model.attempt import End
from packhorse.model.job import Limits
from packhorse.model.quantities import MIB
from tests.rigs.real import PACKHORSE, alive, need
from tests.rigs.standalone_agent import SPIN, StandaloneAgent, hold, own_cgroups, soon, story

pytestmark = pytest.mark.real


@story
async def test_with_only_memory_that_limit_holds_and_the_task_is_measured_and_stopped(tmp_path):
    async with StandaloneAgent(tmp_path, cgroups=own_cgroups().without("cpu", "pids")) as agent:
        limits = Limits(cpu_milli=100, memory_bytes=32 * MIB)
        assignment = await agent.start(1, f"env -i setsid sleep 600 & echo $!; {hold(10)}", limits=limits)
        await agent.counted(1, lambda counters: counters.memory_bytes > 10 * MIB)
        await agent.restart()
        await agent.start(2, "sleep 0.1; dd if=/dev/zero of=/dev/null bs=200M", limits=limits)
        assert (await agent.ended(2)).end is End.OOM
        pids = assignment.progress.pid, int(agent.log(1))
    assert not any(map(alive, pids))


@story
async def test_without_memory_the_other_limits_hold(tmp_path):
    async with StandaloneAgent(tmp_path, cgroups=own_cgroups().without("memory")) as agent:
        await agent.start(1, SPIN, limits=Limits(cpu_milli=50, memory_bytes=32 * MIB))
        use = await agent.reported(1, lambda use: use.cpu_milli and use.memory_bytes)
        assert use.cpu_milli < 200
        await agent.start(2, "sleep 0.1; for n in 1 2 3 4 5; do sleep 600 & done; wait", limits=Limits(processes=3))
        await soon(lambda: "fork" in agent.log(2))


def test_machines_and_the_doctor_say_which_limits_are_not_enforced(own_cell):
    cell, group = own_cell, own_cgroups()
    need(os.geteuid() == 0 and group.version == 1, "root and cgroups v1, to hide two of the controllers")
    mounts = {next(filter(os.path.ismount, Path(group.paths[each], "x").parents)) for each in ("cpu", "pids")}
    hiding = ["unshare", "--mount", "sh", "-c", f'umount -l {" ".join(map(str, mounts))} && exec "$@"', "-"]
    cell.start_master()
    cell.start_agents("m1", program=[*hiding, *PACKHORSE])
    said = "limits on CPU and process count are not enforced"
    assert said in "".join(cell.client.machines()[0].warnings)
    assert said in " ".join(cell.cli("doctor", "--dir", cell.directory / "m1").stdout.split())
    assert said in " ".join(
        subprocess.run([*hiding, *PACKHORSE, "doctor"], capture_output=True, text=True).stdout.split()
    )
    task, _ = cell.run_batch("greedy", "dd if=/dev/zero of=/dev/null bs=200M", resources={"memory": "32Mi"})
    assert "out of memory" in task.reason


def test_under_v2_only_the_files_of_the_offered_controllers_are_written(tmp_path):
    whole = Cgroup(2, dict.fromkeys(("memory", "cpu", "pids"), str(tmp_path)))
    (tmp_path / "cgroup.procs").touch()
    (tmp_path / "cgroup.controllers").write_text("io memory\n")
    parent = check_parent(whole)
    assert unenforced(parent).endswith("lacks cpu and pids")
    parent.child("task").create(500, Limits(cpu_milli=100, memory_bytes=MIB))
    parent.child("task").set_cpu_quota(50, 100)
    assert [each.name for each in (tmp_path / "task").iterdir()] == ["memory.max"]
    (tmp_path / "cgroup.controllers").write_text("io\n")
    with pytest.raises(NoCgroupsError, match="lacks the controllers"):
        check_parent(whole)


def test_a_group_that_the_first_release_saved_is_read():
    saved = b'{"version":1,"paths":{"memory":"/m/t","cpu":"/c/t","pids":"/p/t","cpuacct":"/a/t"}}'
    assert msgspec.json.decode(saved, type=Cgroup).directory == Path("/p/t")
