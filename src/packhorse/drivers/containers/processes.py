"""Finds a container's processes and cgroup through /proc, without asking the engine."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil

from packhorse.drivers.linux.cgroups import Cgroup, NoCgroupsError, group_of


class ContainerProcess(NamedTuple):
    """A process in a container, identified in a way that survives the reuse of process ids."""

    pid: int  # as the agent sees it
    born_ticks: int  # its start time, in clock ticks since boot

    @property
    def has_ended(self) -> bool:
        try:
            state, born_ticks = _stat(self.pid)
        except OSError as error:
            return isinstance(error, FileNotFoundError | ProcessLookupError)
        return state in "ZX" or born_ticks != self.born_ticks


def locate(engines_pid: int, container_id: str) -> ContainerProcess | None:
    """Find a process from the engine's id for it, which may be in another pid namespace.

    Return None if it is not visible.
    """
    if engines_pid <= 0:
        return None
    found = _matching_process(engines_pid, engines_pid, container_id)
    return found or next(
        filter(None, (_matching_process(each, engines_pid, container_id) for each in psutil.pids())), None
    )


def cgroup_of(process: ContainerProcess, container_id: str) -> Cgroup | None:
    """Return the container's cgroup, which is the process's own group or an ancestor of it.

    Return None if no such group is named after the container, because the group then belongs to something else.
    """
    try:
        found = group_of(process.pid, with_unified=True)
    except NoCgroupsError:
        return None
    paths = {}
    for controller, path in found.paths.items():
        above, named, below = path.partition(container_id)
        if named:
            paths[controller] = above + named + below.partition("/")[0]
    return Cgroup(found.version, paths) if paths.keys() >= {"cpu", "memory", "pids"} else None


def _matching_process(pid: int, engines_pid: int, container_id: str) -> ContainerProcess | None:
    with contextlib.suppress(OSError):
        if container_id in Path(f"/proc/{pid}/cgroup").read_text():
            status = Path(f"/proc/{pid}/status").read_bytes()
            ids = status.rpartition(b"\nNSpid:")[2].partition(b"\n")[0].split()
            if ids[-2:][:1] == [b"%d" % engines_pid]:  # the last id is the one inside the container
                return ContainerProcess(pid, _stat(pid)[1])
    return None


def _stat(pid: int) -> tuple[str, int]:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return fields[0].decode(), int(fields[19])
