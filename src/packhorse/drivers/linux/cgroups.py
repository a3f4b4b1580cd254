"""Applies limits and weights through cgroups v1 or v2. Each attempt's group is made below the agent's own group."""

import contextlib
import errno
import os
from pathlib import Path, PurePosixPath
from typing import Literal

from msgspec import Struct

from packhorse.drivers.linux.counters import contents
from packhorse.model.job import Limits

_CONTROLLERS = {"memory": "memory", "cpu": "CPU", "pids": "process count"}  # each with what it limits
_V1_EXTRAS = ("cpuacct", "blkio")  # an agent can do without these
_AGENT_LEAF = "packhorse-agent"
PERIOD_US = 100_000
SOME_LIMITS = "limits on"  # the first words of the message from `unenforced`
_OPTIONAL = ("memory.memsw.limit_in_bytes", "memory.swap.max", "memory.oom.group")  # not in every kernel
# The kernel's I/O schedulers decide which of these files exist. Each has a default weight and a minimum weight.
_IO_WEIGHTS = {
    1: {"blkio.weight": (500, 10), "blkio.bfq.weight": (100, 1)},
    2: {"io.weight": (100, 1), "io.bfq.weight": (100, 1)},
}

Version = Literal[1, 2]


class NoCgroupsError(Exception):
    """Limits cannot be enforced here. The message says why."""


class SharedCgroupError(NoCgroupsError):
    """Limits could be enforced if the agent had a cgroup to itself."""


class Cgroup(Struct, frozen=True):
    """A cgroup, as its directory for each controller that it has. Under v2 all the directories are the same."""

    version: Version
    paths: dict[str, str]

    def child(self, name: str) -> "Cgroup":
        return Cgroup(self.version, {controller: f"{path}/{name}" for controller, path in self.paths.items()})

    def _directories(self) -> list[Path]:
        return [Path(path) for path in dict.fromkeys(self.paths.values())]

    @property
    def directory(self) -> Path:
        """A directory that lists the group's processes. The directory of any controller would do."""
        return Path(self._path("pids"))

    def _path(self, controller: str) -> str:
        return self.paths.get(controller) or next(iter(self.paths.values()))

    def _file(self, name: str) -> Path:
        controller = name.partition(".")[0]
        return Path(self._path(controller if controller in self.paths else "pids"), name)

    def create(self, weight_milli: float, limits: Limits) -> None:
        """Create the group, and set each limit that it has a controller for."""
        for directory in self._directories():
            directory.mkdir(exist_ok=True)
        for name, value in settings(self.version, weight_milli, limits).items():
            if name == "cpu.cfs_quota_us":
                self.set_cpu_quota(limits.cpu_milli, None)
            elif name.partition(".")[0] in self.paths and (name not in _OPTIONAL or self._file(name).exists()):
                self._file(name).write_text(value)

    def set_cpu_weight(self, weight_milli: float) -> None:
        if "cpu" in self.paths:
            name, value = _cpu_weight(self.version, weight_milli)
            self._file(name).write_text(str(value))

    def set_cpu_quota(self, quota_milli: int | None, limit_milli: int | None) -> None:
        """Set the CPU quota. v1 refuses a quota above an ancestor's, so fall back to the limit, and then to none."""
        if "cpu" not in self.paths:
            return
        for milli in (quota_milli, limit_milli, None):
            try:
                if self.version == 1:
                    self._file("cpu.cfs_quota_us").write_text(str(quota_us(milli) if milli else -1))
                else:
                    self._file("cpu.max").write_text(f"{quota_us(milli) if milli else 'max'} {PERIOD_US}")
                return
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise

    def set_io_weight(self, percent: int) -> bool:
        """Set the I/O weight as a percentage of the default, and return whether the kernel has I/O weights."""
        taken = False
        for name, (usual, least) in _IO_WEIGHTS[self.version].items():
            with contextlib.suppress(OSError), self._file(name).open("r+b", buffering=0) as file:
                file.write(b"%d" % max(usual * percent // 100, least))
                taken = True
        return taken

    def without(self, *controllers: str) -> "Cgroup":
        return Cgroup(self.version, {name: path for name, path in self.paths.items() if name not in controllers})

    def part(self, name: str) -> "Cgroup":
        """Create a child group for one part, which shares this group's limits."""
        for directory in (group := self.child(f"part-{name}"))._directories():
            directory.mkdir(exist_ok=True)
        return group

    def join_files(self) -> list[str]:
        """Return the files that a new process writes itself into. Under v1, `tasks` avoids a slow, global lock."""
        return [str(each / ("tasks" if self.version == 1 else "cgroup.procs")) for each in self._directories()]

    def members(self) -> list[int]:
        try:
            return [int(pid) for pid in self._file("cgroup.procs").read_text().split()]
        except FileNotFoundError:
            return []

    def all_members(self) -> list[int]:
        """Return the processes of this group and of all groups below it."""
        return self._listed_within("cgroup.procs")

    def threads(self) -> list[int]:
        return self._listed_within("tasks" if self.version == 1 else "cgroup.threads")

    def _listed_within(self, name: str) -> list[int]:
        found, directories = list[int](), [self._path("pids")]
        while directories:
            directory = directories.pop()
            with contextlib.suppress(OSError), os.scandir(directory) as entries:
                directories += [each.path for each in entries if each.is_dir()]
                found += map(int, contents(f"{directory}/{name}").split())
        return [each for each in found if each]  # a process in another pid namespace is listed as 0

    def forbid_forks(self) -> None:
        with contextlib.suppress(OSError):
            self._file("pids.max").write_text("0")

    def out_of_memory(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            events = self._file("memory.oom_control" if self.version == 1 else "memory.events").read_text()
            return any(line.startswith("oom_kill ") and line != "oom_kill 0" for line in events.splitlines())
        return False

    def remove(self) -> None:
        for directory in self._directories():
            with contextlib.suppress(OSError):
                for each in (*directory.glob("part-*"), directory):
                    each.rmdir()


def cpu_shares(weight_milli: float) -> int:
    return min(max(int(weight_milli * 1024 / 1000), 2), 262_144)


def quota_us(milli: int) -> int:
    return max(1000, milli * PERIOD_US // 1000)


def _cpu_weight(version: Version, weight_milli: float) -> tuple[str, int]:
    if version == 1:
        return "cpu.shares", cpu_shares(weight_milli)
    return "cpu.weight", min(max(int(weight_milli / 10), 1), 10_000)


def settings(version: Version, weight_milli: float, limits: Limits) -> dict[str, str]:
    """Return the values for a group's control files.

    The weight sets the task's share of a busy CPU, and only a limit caps it. Swap cannot be used to exceed a memory
    limit.
    """
    values: dict[str, object] = dict([("pids.max", limits.processes), _cpu_weight(version, weight_milli)])
    if version == 1:
        if limits.cpu_milli:
            values |= {"cpu.cfs_period_us": PERIOD_US, "cpu.cfs_quota_us": quota_us(limits.cpu_milli)}
        if limits.memory_bytes:
            values |= dict.fromkeys(("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"), limits.memory_bytes)
    else:
        values["memory.oom.group"] = 1
        if limits.cpu_milli:
            values["cpu.max"] = f"{quota_us(limits.cpu_milli)} {PERIOD_US}"
        if limits.memory_bytes:
            values |= {"memory.max": limits.memory_bytes, "memory.swap.max": 0}
    return {name: str(value) for name, value in values.items()}


def own_group(cgroup_text: str, mountinfo_text: str, *, with_unified: bool = False) -> Cgroup:
    """Return a process's cgroup, from its `cgroup` and `mountinfo` files. On a hybrid host, v1 has the controllers.

    A hybrid host's v2 group, `unified`, is used only to read pressure. Joining it would take a slow, global lock.
    """
    memberships = {
        controller: path
        for _, controllers, path in (line.split(":", 2) for line in cgroup_text.splitlines())
        for controller in controllers.split(",")
    }
    found: dict[str, str] = {}
    for line in mountinfo_text.splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind, *_, options = filesystem.split()
        for controller in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            if controller in memberships and PurePosixPath(memberships[controller]).is_relative_to(root):
                found[controller] = str(Path(mount_point, PurePosixPath(memberships[controller]).relative_to(root)))
    if any(controller in found for controller in _CONTROLLERS):
        mounted = (each for each in (*_CONTROLLERS, *_V1_EXTRAS, *[""] * with_unified) if each in found)
        return Cgroup(1, {each or "unified": found[each] for each in mounted})
    if "" in found:
        return Cgroup(2, dict.fromkeys(_CONTROLLERS, found[""].removesuffix(f"/{_AGENT_LEAF}")))
    raise NoCgroupsError("no cgroup file system is mounted")


def group_of(process: int | Literal["self"], *, with_unified: bool = False) -> Cgroup:
    try:
        texts = Path(f"/proc/{process}/cgroup").read_text(), Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        raise NoCgroupsError("this system has no cgroups") from None
    return own_group(*texts, with_unified=with_unified)


def claim_parent() -> Cgroup:
    """Return the group under which this agent creates its attempts' groups, with each controller that works."""
    parent = check_parent(group_of("self"))
    try:
        if parent.version == 2:
            _hand_down_controllers(parent)
    except OSError as error:
        raise NoCgroupsError(f"the agent's cgroup is not delegated to it ({error.strerror})") from error
    refusals = {each: refusal for each in parent.paths if (refusal := _try_out(parent, each))}
    parent = parent.without(*refusals)
    if parent.paths.keys().isdisjoint(_CONTROLLERS):
        raise NoCgroupsError(f"the agent's cgroup is not delegated to it ({next(iter(refusals.values()))})")
    return parent


def unenforced(parent: Cgroup) -> str:
    """Return a message that names the limits which cannot be enforced below this group, or "" if all can be."""
    if not (missing := [each for each in _CONTROLLERS if each not in parent.paths]):
        return ""
    limits = " and ".join(_CONTROLLERS[each] for each in missing)
    controllers = " and ".join(missing)
    return f"{SOME_LIMITS} {limits} are not enforced: the agent's cgroup lacks {controllers}"


def check_parent(parent: Cgroup) -> Cgroup:
    """Return or raise what `claim_parent` would, as far as that can be known without writing anything."""
    if parent.version == 2:
        with contextlib.suppress(OSError):  # the check for write access below reports this
            offered = (parent.directory / "cgroup.controllers").read_text().split()
            if not (missing := set(_CONTROLLERS).difference(offered)) < set(_CONTROLLERS):
                raise NoCgroupsError(f"the agent's cgroup lacks the controllers: {', '.join(sorted(missing))}")
            others = set((parent.directory / "cgroup.procs").read_text().split()) - {str(os.getpid())}
            if others and (parent.directory / "cgroup.type").exists():
                raise SharedCgroupError("the agent shares its cgroup with other processes; run it in one of its own")
            parent = parent.without(*missing)
    writable = parent.without(*(each for each, path in parent.paths.items() if not os.access(path, os.W_OK)))
    if writable.paths.keys().isdisjoint(_CONTROLLERS):
        raise NoCgroupsError(f"the agent's cgroup is not delegated to it (it cannot write to {parent.directory})")
    return writable


def _hand_down_controllers(parent: Cgroup) -> None:
    """Enable the controllers for child groups.

    v2 then allows no process in the parent, so the agent moves to a leaf.
    """
    directory = parent.directory
    if (directory / "cgroup.type").exists():  # the machine's root group has no such file, and no such rule
        (directory / _AGENT_LEAF).mkdir(exist_ok=True)
        (directory / _AGENT_LEAF / "cgroup.procs").write_text("0")
    for controller in (*parent.paths, "io"):
        with contextlib.suppress(OSError):  # `_try_out` then drops this controller, and the others are still used
            (directory / "cgroup.subtree_control").write_text(f"+{controller}")


def _try_out(parent: Cgroup, controller: str) -> str:
    """Create a test group with this controller. Return why that failed, or "" if it worked."""
    trial = Cgroup(parent.version, {controller: parent.paths[controller]}).child(f"packhorse-trial-{os.getpid()}")
    try:
        trial.create(1000, Limits(cpu_milli=100, memory_bytes=2**26))
        return "the kernel has no I/O weights" if controller == "blkio" and not trial.set_io_weight(100) else ""
    except OSError as error:
        return str(error.strerror)
    finally:
        trial.remove()
