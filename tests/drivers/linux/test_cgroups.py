import pytest

from packhorse.drivers.linux.cgroups import NoCgroupsError, own_group, settings
from packhorse.model.job import Limits

V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
HYBRID_MOUNTS = """\
31 30 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw
32 30 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
33 30 0:29 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
34 30 0:30 / /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids"""


@pytest.mark.parametrize("leaf", ["", "/packhorse-agent"])
def test_under_v2_the_parent_is_the_same_after_the_agent_steps_into_its_leaf(leaf):
    group = own_group(f"0::/system.slice/packhorse.service{leaf}", V2_MOUNT)
    assert (group.version, group.join_files()) == (2, ["/sys/fs/cgroup/system.slice/packhorse.service/cgroup.procs"])


def test_a_hybrid_host_uses_v1_below_the_agents_own_groups():
    group = own_group("4:pids:/a\n3:memory:/docker/abc/b\n2:cpu,cpuacct:/\n0::/c", HYBRID_MOUNTS)
    assert group.child("t").join_files() == [
        f"/sys/fs/cgroup/{each}/t/tasks" for each in ("memory/b", "cpu,cpuacct", "pids/a")
    ]


def test_cpu_time_is_counted_where_cpuacct_is_mounted_apart():
    apart = HYBRID_MOUNTS.replace("cpu,cpuacct", "cpu") + "\n35 30 0:31 / /sys/fs/cgroup/acct rw - cgroup x rw,cpuacct"
    group = own_group("5:cpuacct:/d\n4:pids:/\n3:memory:/docker/abc\n2:cpu:/\n0::/c", apart)
    assert "/sys/fs/cgroup/acct/d/t/tasks" in group.child("t").join_files()


def test_no_mount_is_a_reason():
    with pytest.raises(NoCgroupsError, match="mounted"):
        own_group("0::/", "22 1 8:1 / / rw - ext4 /dev/sda1 rw")


def test_v2_limits():
    assert settings(2, 500, Limits(cpu_milli=1500, memory_bytes=2**26, processes=9)) == {
        "cpu.weight": "50",
        "cpu.max": "150000 100000",
        "memory.max": "67108864",
        "memory.swap.max": "0",
        "memory.oom.group": "1",
        "pids.max": "9",
    }
    assert not {"cpu.max", "memory.max"} & settings(2, 500, Limits()).keys()
