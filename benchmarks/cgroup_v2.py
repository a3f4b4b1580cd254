"""Boots a kernel that has only cgroups v2 under QEMU, and checks there that an agent measures and enforces."""

import argparse
import asyncio
import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from msgspec import structs

import packhorse
from packhorse.agent.runner import Runner
from packhorse.agent.state import AgentState
from packhorse.drivers.disk.workspace import Workspace
from packhorse.drivers.host import Host
from packhorse.drivers.linux.cgroups import NoCgroupsError, claim_parent
from packhorse.drivers.linux.counters import UsageCounters
from packhorse.drivers.linux.users import TaskUsers
from packhorse.model.attempt import End, Exit, Phase
from packhorse.model.job import JobKey, Kind, Limits, Resources
from packhorse.model.machine import MachineSpec
from packhorse.model.order import AssignmentInfo, Desired, Order, Template
from packhorse.model.priority import PRODUCTION_PRIORITY, Band
from packhorse.model.quantities import GIB, MIB
from packhorse.model.sizing import CpuMemory
from packhorse.model.usage import Metering

_QEMU = "qemu-system-x86_64"
_PASSED = "every check passed"
_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev; mount -t tmpfs tmp /tmp
mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
echo +cpu +memory +pids +io > /sys/fs/cgroup/cgroup.subtree_control
/usr/bin/python3 -u -c 'import cgroup_v2; cgroup_v2.guest()'
poweroff -f
"""

_ROOT = Path("/sys/fs/cgroup")
_LEAF = "packhorse-agent"
_USER = 1000
_SPIN = "while :; do :; done"


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: found {found!r}, wanted {wanted!r}")
    print(f"  ok  {what}: {found}")


async def _until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(60):
        while not condition():  # the kernel offers no event to wait on
            await asyncio.sleep(0.05)


class _Agent:
    """A whole agent, except for its link to a master."""

    def __init__(self, service: Path, earlier: Path | None = None, cpu_milli: int = 8000) -> None:
        """With `earlier`, take over the directory of the agent that ran in that cgroup."""
        self.home = home = Path(tempfile.gettempdir(), (earlier or service).name)
        home.mkdir(exist_ok=True)
        state, users, parent = AgentState(home), TaskUsers(), claim_parent()
        _expect("the claimed group", (parent.version, parent.paths["pids"]), (2, str(service)))
        host = Host("guest", "", state.records, Workspace(home, other_users=users.can_switch), users, parent)
        self._services = {service, earlier or service}
        machine = MachineSpec(name="guest", cpu_milli=cpu_milli, memory_bytes=256 * MIB, disk_bytes=GIB)
        self._runner = Runner(machine, state, host)
        self._runner.supervisor.monitor.metering = Metering(report_every_s=2)
        self.assignments = self._runner.supervisor.assignments

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(self._runner.serve())
            await asyncio.sleep(0)
            yield
            serving.cancel()

    def start(self, number: int, script: str, limits: Limits, priority: int = PRODUCTION_PRIORITY) -> None:
        template = Template(
            job=JobKey("default", "check"),
            version=1,
            kind=Kind.BATCH,
            replicas=1,
            image=None,
            command=script,
            env={},
            resources=Resources(cpu_milli=500),
            limits=limits,
            port_names=(),
            retries=0,
            max_runtime_s=None,
            stop_grace_s=1.0,
            priority=priority,
        )
        slot = AssignmentInfo(id=number, task=0, gpus=(), ports=(), attempt=1, failures=0)
        self._runner.apply_order(Desired(whole=False, epoch=1, revision=1, run=[Order(template, [slot])]))

    async def group(self, number: int) -> Path:
        await _until(lambda: self._runner.supervisor.assignments[number].progress.phase is Phase.RUNNING)
        return next(each for each in self.groups() if each.name.endswith(f"-{number}-1"))

    def charge(self, number: int, charge: CpuMemory) -> None:
        assignment = self.assignments[number]
        order = Order(structs.replace(assignment.template, charge=charge), [assignment.info])
        self._runner.apply_order(Desired(whole=False, epoch=1, revision=1, run=[order]))

    def read(self, number: int) -> UsageCounters:
        return self._runner.attempts[number].sandbox.read() or UsageCounters()

    async def shares(self, number: int) -> list[float]:
        """Measure the shares of a few seconds that are spent running, waiting and throttled."""
        before, began_s = self.read(number), time.monotonic()
        await asyncio.sleep(4)
        after, seconds = self.read(number), time.monotonic() - began_s
        return [round((new - old) / seconds, 2) for old, new in zip(before[1:4], after[1:4], strict=True)]

    def groups(self) -> list[Path]:
        return [each for service in self._services for each in service.glob("packhorse-*") if each.name != _LEAF]

    async def exit(self, number: int, *, stop: bool = False, others: int = 0) -> Exit:
        if stop:
            self._runner.apply_order(Desired(whole=False, epoch=1, revision=1, stop=[number]))
        assignment = self._runner.supervisor.assignments[number]
        await _until(lambda: assignment.progress.phase is Phase.ENDED)
        _expect("groups left behind", len(self.groups()) - others, 0)
        return assignment.progress.last_exit or Exit(0, End.LOST)


def _counter(path: Path, name: str) -> int:
    return int(dict(line.split() for line in path.read_text().splitlines())[name])


async def _limits_hold(service: Path) -> None:
    agent = _Agent(service)
    async with agent.serving():
        # The shell would outlive the process that overflows, if the kernel did not kill the whole group.
        agent.start(1, "dd if=/dev/zero of=/dev/null bs=128M count=1; sleep 600", Limits(memory_bytes=32 * MIB))
        last = await agent.exit(1)
        _expect("128 MiB under a limit of 32", (last.end.value, last.code), ("oom", 137))
        agent.start(2, "dd if=/dev/zero of=/dev/null bs=8M count=1", Limits(memory_bytes=32 * MIB))
        _expect("8 MiB under a limit of 32", (await agent.exit(2)).end.value, "succeeded")

        agent.start(3, "(for _ in $(seq 50); do setsid sleep 600 & done); exec sleep 600", Limits(processes=10))
        group = await agent.group(3)
        await _until(lambda: _counter(group / "pids.events", "max"))
        _expect("most processes, of 50 tried under a limit of 10", int((group / "pids.peak").read_text()), 10)
        _expect("a stop", (await agent.exit(3, stop=True)).end.value, "stopped")

        agent.start(4, _SPIN, Limits(cpu_milli=250))
        group = await agent.group(4)
        _expect("cpu.max", (group / "cpu.max").read_text().strip(), "25000 100000")
        _expect("cpu.weight", (group / "cpu.weight").read_text().strip(), "50")
        before_us = _counter(group / "cpu.stat", "usage_usec")
        await asyncio.sleep(4)
        cores = (_counter(group / "cpu.stat", "usage_usec") - before_us) / 4e6
        _expect(f"a busy loop's {cores:.3f} cores are near its limit of 0.25", 0.15 < cores < 0.3, True)
        await agent.exit(4, stop=True)


async def _measures(service: Path) -> None:
    agent = _Agent(service)
    async with agent.serving():
        agent.start(1, f"dd if=/dev/zero bs=40M count=1 | sleep 600 & {_SPIN}", Limits(cpu_milli=250))
        await agent.group(1)
        await _until(lambda: agent.read(1).memory_bytes > 40 * MIB)
        _expect("40 MiB held is read as under 48", agent.read(1).memory_bytes < 48 * MIB, True)
        ran, waited, throttled = await agent.shares(1)
        _expect(f"under a limit of 0.25 it ran for {ran}", 0.15 < ran < 0.3, True)
        _expect(f"it waited for {waited} and was throttled for {throttled}", waited > 0.6 and throttled > 0.4, True)
        await agent.exit(1, stop=True)

        agent.start(2, "dd if=/dev/zero bs=300M count=1 | sleep 600", Limits(), Band.BATCH.lowest)
        _expect("300 MiB of the 256 on offer", (await agent.exit(2)).end.value, "evicted")


async def _rations(service: Path) -> None:
    agent = _Agent(service, cpu_milli=900)
    async with agent.serving():
        agent.start(1, _SPIN, Limits(), Band.BATCH.lowest)
        batch = await agent.group(1)
        agent.charge(1, CpuMemory(10_000, 64 * MIB))
        _expect("cpu.weight of batch that is charged 10 cores", (batch / "cpu.weight").read_text().strip(), "20")
        _expect("its io.weight", (batch / "io.weight").read_text().strip(), "default 10")
        score = Path(f"/proc/{agent.assignments[1].progress.pid}/oom_score_adj").read_text().strip()
        _expect("its oom_score_adj", score, "800")

        agent.charge(1, CpuMemory(100_000, 64 * MIB))  # so heavy that only a ceiling can make room for production
        agent.start(2, _SPIN, Limits())
        await agent.group(2)
        await _until(lambda: not (batch / "cpu.max").read_text().startswith("max"))
        ran, *_ = await agent.shares(2)
        _expect(f"with batch under a ceiling, production's {ran} is its charge of 0.5 or more", ran >= 0.5, True)
        await agent.exit(2, stop=True, others=1)
        await _until(lambda: (batch / "cpu.max").read_text().startswith("max"))
        _expect("the ceiling once production has gone", agent.assignments[1].cpu_ceiling_milli, None)
        await agent.exit(1, stop=True)


async def _leaves_a_task(service: Path) -> None:
    agent = _Agent(service)
    script = f"until [ -e {agent.home}/go ]; do sleep 0.2; done; dd if=/dev/zero of=/dev/null bs=128M count=1"
    async with agent.serving():
        agent.start(5, script, Limits(memory_bytes=32 * MIB))
        await agent.group(5)


async def _takes_over(service: Path, earlier: Path) -> None:
    agent = _Agent(service, earlier)
    async with agent.serving():
        _expect("groups still there", len(agent.groups()), 1)
        (agent.home / "go").touch()
        last = await agent.exit(5)
        _expect("the earlier agent's task overflows", (last.end.value, last.attempt), ("oom", 1))
        agent.start(6, "true", Limits())
        last = await agent.exit(6)
        _expect("a new task, from the earlier agent's keeper", last.detail or last.end.value, "succeeded")


def _refused(group: Path, reason: str) -> None:
    try:
        outcome = str(claim_parent())
    except NoCgroupsError as error:
        outcome = str(error)
    _expect(f"{outcome!r} says {reason!r}", reason in outcome, True)
    _expect("groups made", [each for each in group.iterdir() if each.is_dir()], [])


def _shared(group: Path) -> None:
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        _refused(group, "shares its cgroup")


def _service(name: str, owner: int) -> Path:
    """Create a cgroup like the one that systemd makes for a unit with Delegate=yes."""
    group = _ROOT / name
    group.mkdir()
    for each in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
        os.chown(group / each, owner, owner)
    return group


def _passes(title: str, group: Path, user: int, check: Callable[..., object], *arguments: object) -> bool:
    """Run a check in a process of its own, which starts in this group as this user."""
    print(title)
    if (pid := os.fork()) == 0:
        try:
            (group / "cgroup.procs").write_text("0")
            os.setgid(user)
            os.setuid(user)
            if asyncio.iscoroutine(work := check(*arguments)):
                asyncio.run(work)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def guest() -> None:
    """Run the checks. They rearrange the machine's cgroups, so only the guest's init may call this."""
    print(f"Linux {platform.release()}, Python {platform.python_version()}")
    user, root, restarted = _service("user", _USER), _service("root", 0), _service("restarted", _USER)
    shared, foreign = _service("shared", _USER), _service("foreign", 0)
    old, new = _service("old", 0), _service("new", 0)
    measured, rationed = _service("measured", _USER), _service("rationed", _USER)
    results = [
        _passes("A user's agent measures and evicts", measured, _USER, _measures, measured),
        _passes("A user's agent weighs and rations", rationed, _USER, _rations, rationed),
        _passes("A user's agent in a delegated group", user, _USER, _limits_hold, user),
        _passes("Root's agent in a group of its own", root, 0, _limits_hold, root),
        _passes("Root's agent in the machine's root group", _ROOT, 0, _limits_hold, _ROOT),
        _passes("A user's agent exits and leaves a task", restarted, _USER, _leaves_a_task, restarted),
        # The kernel now admits no process to the group itself, since it hands controllers down.
        _passes("The next starts in its leaf", restarted / _LEAF, _USER, _takes_over, restarted, restarted),
        _passes("Root's agent exits and leaves a task", old, 0, _leaves_a_task, old),
        _passes("The next starts in another group", new, 0, _takes_over, new, old),
        _passes("A group shared with another process", shared, _USER, _shared, shared),
        _passes("A group that is not delegated", foreign, _USER, _refused, foreign, "not delegated"),
    ]
    print(_PASSED if all(results) else "some checks failed")


def _pack(root: Path, busybox: str) -> bytes:
    """Build an initramfs with BusyBox, this Python, the code under test and this file."""
    standard = Path(sysconfig.get_path("stdlib"))
    library = root / "usr" / sys.platlibdir / standard.name
    unwanted = ("site-packages", "test", "tests", "idlelib", "ensurepip", "config-*", "*.opt-?.pyc")
    shutil.copytree(standard, library, ignore=shutil.ignore_patterns(*unwanted))
    installed = Path(sysconfig.get_path("purelib"))
    imported = [path for name in sys.modules if "." not in name and (path := installed / name).is_dir()]
    for package in {Path(packhorse.__path__[0]), *imported}:
        shutil.copytree(package, library / package.name)
    files = {"bin/busybox": busybox, "usr/bin/python3": sys.executable}
    linked = subprocess.run(["ldd", *files.values(), *library.rglob("*.so")], capture_output=True, text=True).stdout
    files |= {f"usr/lib/{name}": path for name, path in re.findall(r"^\t(\S+) => (/\S+)", linked, re.MULTILINE)}
    files |= {loader[1:]: loader for loader in re.findall(r"^\t(/\S+)", linked, re.MULTILINE)}
    for name, source in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / name)
    shutil.copy(__file__, library)
    for name in ("proc", "sys", "dev", "tmp"):
        (root / name).mkdir()
    (root / "init").write_text(_INIT)
    (root / "init").chmod(0o755)
    names = "\n".join(str(each.relative_to(root)) for each in sorted(root.rglob("*"))).encode()
    cpio = [busybox, "cpio", "-o", "-H", "newc"]
    return subprocess.run(cpio, input=names, cwd=root, capture_output=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cgroup_v2", description=__doc__)
    parser.add_argument("kernel", type=Path, help="a vmlinuz for x86-64, 6.1 or later, such as Debian's cloud kernel")
    kernel = parser.parse_args().kernel
    if not kernel.is_file():
        parser.error(f"there is no kernel at {kernel}")
    if not (busybox := shutil.which("busybox")) or not shutil.which(_QEMU):
        sys.exit(f"this needs busybox and {_QEMU}; install busybox-static and qemu-system-x86")
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="packhorse-guest-") as name:
        image = Path(name, "initramfs")
        image.write_bytes(_pack(Path(name, "root"), busybox))
        command = ["timeout", "--foreground", "600", _QEMU, "-accel", "tcg", "-nic", "none", "-m", "1G", "-no-reboot"]
        command += ["-display", "none", "-serial", "stdio", "-kernel", str(kernel), "-initrd", str(image)]
        command += ["-append", "console=ttyS0 loglevel=1 panic=-1 cgroup_no_v1=all"]
        passed = False
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace") as qemu:
            for line in qemu.stdout or ():
                print(line, end="", flush=True)
                passed |= line.strip() == _PASSED
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
