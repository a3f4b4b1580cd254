"""Finds what earlier agents in the same directory have left on the machine, without relying on their records.

Every process, cgroup and container of an attempt carries the attempt's name. The name begins with a hash of the agent's
directory, so the attempts of another agent on the same host never match.
"""

import asyncio
import contextlib
import os
import re
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from packhorse.drivers.host import Host
from packhorse.drivers.linux.cgroups import Cgroup, NoCgroupsError, group_of
from packhorse.drivers.linux.process_tree import MARK_VARIABLE, MarkCache, ProcessTree
from packhorse.drivers.process.keeper_link import saved_record
from packhorse.drivers.process.keeper_watch import is_keeper
from packhorse.model.parts import MAIN

if TYPE_CHECKING:
    from packhorse.drivers.containers.driver import ContainerDriver

_RETRY_S = 0.05
_ENGINE_RETRY_S = 1.0


@dataclass
class Leftover:
    """The processes, cgroup and containers that were found for one attempt."""

    assignment: int
    attempt: int | None  # None if only a work directory was found
    group: Cgroup | None = None
    trees: dict[str, ProcessTree] = field(default_factory=dict)  # by mark
    in_containers: bool = False
    main_runs: bool = False  # its main part is known to be running

    async def end(self, host: Host, containers: "ContainerDriver | None") -> None:
        """Kill and remove everything that belongs to the attempt, and return only when all of it has gone."""
        while self._kill_processes():
            await asyncio.sleep(_RETRY_S)
        if self.group:
            self.group.remove()
        prefix = f"{host.mark}-{self.assignment}-"
        while containers and self.in_containers:
            with contextlib.suppress(OSError):
                names = [
                    each.name
                    for each in await containers.listed()
                    if (each.attempt == f"{prefix}{self.attempt}" if self.attempt else each.attempt.startswith(prefix))
                ]
                if all([await containers.remove(each) for each in names]):
                    return
            await asyncio.sleep(_ENGINE_RETRY_S)

    def _kill_processes(self) -> bool:
        """Send SIGKILL to the attempt's processes, and return whether there were any."""
        members = self.group.all_members() if self.group else []
        if members and self.group:
            self.group.forbid_forks()
        for pid in members:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        return sum(tree.send(signal.SIGKILL) for tree in self.trees.values()) + len(members) > 0


async def find_leftovers(host: Host, containers: "ContainerDriver | None") -> list[Leftover]:
    """Return what can be found of every attempt, whether or not the agent has a record of it."""
    search = _Search(host)
    search.among_cgroups()
    search.among_processes()
    if containers:
        await search.among_containers(containers)
    search.among_work_directories()
    return list(search.found.values())


class _Search:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._marks = MarkCache()
        self._name = re.compile(rf"(?P<attempt>{host.mark}-(\d{{1,18}})-(\d{{1,9}}))(?:-(?P<part>.+))?")
        self.found: dict[tuple[int, int | None], Leftover] = {}

    def among_cgroups(self) -> None:
        if parent := self._host.cgroups:
            names = {each.name for path in parent.paths.values() for each in Path(path).glob(f"{self._host.mark}-*")}
            for match in filter(None, map(self._name.fullmatch, names)):
                leftover = self._of(match)
                leftover.group = group = parent.child(match[0])
                members = *group.members(), *group.child(f"part-{MAIN}").members()
                leftover.main_runs = any(map(_is_keepers_child, members))

    def among_processes(self) -> None:
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                mark = psutil.Process(pid).environ().get(MARK_VARIABLE, "")
                if (match := self._name.fullmatch(mark)) and pid != os.getpid() and _is_in_our_pid_namespace(pid):
                    leftover = self._of(match)
                    leftover.group = leftover.group or _group_named(match["attempt"], pid)
                    tree = leftover.trees.setdefault(mark, ProcessTree(None, mark, self._marks))
                    if _is_keepers_child(pid):
                        tree.adopt(pid)
                        leftover.main_runs |= match["part"] in (None, MAIN)

    async def among_containers(self, containers: "ContainerDriver") -> None:
        with contextlib.suppress(OSError):  # if the engine is down, their work directories reveal them
            for container in await containers.listed():
                if match := self._name.fullmatch(container.name):
                    leftover = self._of(match)
                    leftover.in_containers = True
                    leftover.main_runs |= container.runs and match["part"] == MAIN

    def among_work_directories(self) -> None:
        workspace = self._host.workspace
        for assignment_id in workspace.assignments() - {assignment for assignment, _ in self.found}:
            record = saved_record(self._host.records / str(assignment_id))
            attempt = record.attempt if record else None
            self.found[assignment_id, attempt] = Leftover(
                assignment_id, attempt, in_containers=workspace.is_for_containers(assignment_id)
            )

    def _of(self, match: re.Match[str]) -> Leftover:
        key = int(match[2]), int(match[3])
        return self.found.setdefault(key, Leftover(*key))


def _is_keepers_child(pid: int) -> bool:
    """Return whether this is the first process of a part, and not a process that a finished part left behind."""
    with contextlib.suppress(psutil.Error):
        return (parent := psutil.Process(pid).parent()) is not None and is_keeper(parent)
    return False


def _is_in_our_pid_namespace(pid: int) -> bool:
    """Return False for another container's process. An agent there may have the same path, and so the same mark."""
    own = Path("/proc/self/ns/pid")
    return not own.exists() or own.samefile(f"/proc/{pid}/ns/pid")


def _group_named(name: str, pid: int) -> Cgroup | None:
    """Find an attempt's cgroup from one of its processes. The agent that made it may have run in another cgroup."""
    with contextlib.suppress(NoCgroupsError):
        found = group_of(pid)
        paths = {each: path.partition(name)[0] + name for each, path in found.paths.items() if name in Path(path).parts}
        return Cgroup(found.version, paths) if paths else None
    return None
