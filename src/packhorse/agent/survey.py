"""Measures the machine's resources, and reserves a share of them for the system."""

import contextlib
import hashlib
import os
import platform
import shutil
from pathlib import Path

import psutil

from packhorse.drivers.host import Host
from packhorse.drivers.linux.cgroups import Cgroup
from packhorse.model.machine import MachineSpec
from packhorse.model.quantities import GIB, MIB
from packhorse.supervisor.retention import size_bytes

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_ASSUMED_MBIT = 1000  # virtual interfaces often report no speed


class NoGpusError(Exception):
    """NVML cannot be used. The message says why."""


def survey(host: Host) -> MachineSpec:
    """Return the machine's spec, with the amounts that tasks may use."""
    cgroup = host.cgroups
    cpu_milli, memory_bytes = _cores() * 1000, psutil.virtual_memory().total
    if cgroup:
        cpu_milli = min(cpu_milli, _cpu_quota(cgroup))
        memory_bytes = min(memory_bytes, _memory_limit(cgroup))
    memory_bytes -= min(max(256 * MIB, memory_bytes // 20), 8 * GIB, memory_bytes // 2)
    # Cached assets count as capacity, because they are either charged against it later or can be evicted.
    place = host.workspace.root if host.workspace.root.exists() else host.records.parent
    disk_bytes = (shutil.disk_usage(place).free + size_bytes(host.cache.items.values())) * 9 // 10
    gpus, gpu_model, gpu_memory_bytes = _gpus()
    return MachineSpec(
        name=host.machine,
        cpu_milli=cpu_milli - min(max(100, cpu_milli // 50), cpu_milli // 2),
        memory_bytes=memory_bytes - memory_bytes % MIB,
        disk_bytes=disk_bytes - disk_bytes % (GIB if disk_bytes > 10 * GIB else MIB),
        network_bps=(max((each.speed for each in psutil.net_if_stats().values()), default=0) or _ASSUMED_MBIT) * 10**6,
        gpus=gpus,
        gpu_model=gpu_model,
        gpu_memory_bytes=gpu_memory_bytes,
        arch=_ARCHITECTURES.get(platform.machine(), platform.machine()),
        os=platform.system().lower(),
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _numbers(group: Cgroup, controller: str, *names: str) -> list[list[int]]:
    """Return the numbers in the named files, for the group and for each ancestor that sets a limit."""
    if controller not in group.paths:
        return []
    found, start = [], Path(group.paths[controller])
    for directory in (start, *start.parents):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            numbers = [int(word) for name in names for word in (directory / name).read_text().split()]
            if min(numbers) > 0:
                found.append(numbers)
    return found


def _cpu_quota(group: Cgroup) -> int:
    names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if group.version == 1 else ("cpu.max",)
    return min((quota * 1000 // period for quota, period in _numbers(group, "cpu", *names)), default=2**62)


def _memory_limit(group: Cgroup) -> int:
    name = "memory.limit_in_bytes" if group.version == 1 else "memory.max"
    return min((limit for (limit,) in _numbers(group, "memory", name)), default=2**62)


def _gpus() -> tuple[int, str, int]:
    try:
        return read_gpus()
    except NoGpusError:
        return 0, "", 0


def read_gpus() -> tuple[int, str, int]:
    """Return the number of GPUs, their model, and the memory of each. Mixed devices all count as the smallest one."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoGpusError(str(error)) from error
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        devices = [(pynvml.nvmlDeviceGetMemoryInfo(each).total, pynvml.nvmlDeviceGetName(each)) for each in handles]
    except pynvml.NVMLError as error:
        raise NoGpusError(str(error)) from error
    finally:
        pynvml.nvmlShutdown()
    memory_bytes, model = min(devices, default=(0, ""))
    return len(devices), model.removeprefix("NVIDIA ").removeprefix("Tesla "), memory_bytes


def usual_engine() -> Path | None:
    """Return the socket that DOCKER_HOST names, or else the first standard socket that this user may use."""
    if (named := os.environ.get("DOCKER_HOST", "")).startswith("unix://"):
        return Path(named.removeprefix("unix://"))
    places = ["/var/run", *filter(None, [os.environ.get("XDG_RUNTIME_DIR")])]
    sockets = (Path(place, name) for place in places for name in ("docker.sock", "podman/podman.sock"))
    return next((each for each in sockets if os.access(each, os.W_OK)), None)


def installation(home: Path) -> str:
    """Return an id for this host and directory. A copy of the directory, on any host, gets a different id."""
    host = _first_of("/sys/class/dmi/id/product_uuid", "/etc/machine-id")
    return hashlib.sha256(f"{host} {home.stat().st_ino}".encode()).hexdigest()[:16]


def boot() -> str:
    """Return an id that changes with each reboot on Linux.

    On other systems, the drivers find that attempts have gone.
    """
    return _first_of("/proc/sys/kernel/random/boot_id")


def _first_of(*paths: str) -> str:
    for path in paths:
        with contextlib.suppress(OSError):
            return Path(path).read_text().strip()
    return ""
