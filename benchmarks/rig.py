"""Shared tools for benchmarks: a real master and agent, measurements of processes, and table output."""

import contextlib
import os
import platform
import re
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx
import psutil

from packhorse.client import Client
from packhorse.wire.settings import ClientSettings

PACKHORSE = Path(sys.executable).with_name("packhorse")

_QUIET_CORES = 0.2


class RigError(Exception):
    """The measurement could not be made. The message says why."""


def wait_for(condition: Callable[[], object], what: str, *, timeout_s: float = 120, pause_s: float = 0.02) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            raise RigError(f"waited {timeout_s:g} s for {what}")
        time.sleep(pause_s)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Create a temporary directory that tasks can reach, whichever user they run as."""
    with tempfile.TemporaryDirectory(prefix="packhorse-bench-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@contextlib.contextmanager
def daemon(command: Sequence[str | Path], log: Path, ready: Callable[[], object]) -> Iterator[psutil.Process]:
    """Run a command for the length of the block, which begins once `ready()` is true."""
    with log.open("ab") as output:
        # In a session of its own, Linux would give all of a master's processes together the CPU of one.
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0)
    try:
        wait_for(lambda: child.poll() is not None or ready(), f"{log.stem} to be ready", timeout_s=300)
        if child.returncode is not None:
            raise RigError(f"{log.stem} exited with {child.returncode}:\n{log.read_text(errors='replace')[-2000:]}")
        yield psutil.Process(child.pid)
    finally:
        child.terminate()
        try:
            child.wait(20)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


@dataclass(frozen=True)
class Master:
    process: psutil.Process
    client: Client
    directory: Path

    @property
    def processes(self) -> list[psutil.Process]:
        """The master's first process, and all that it has started."""
        return [self.process, *self.process.children(recursive=True)]

    @property
    def settings(self) -> ClientSettings:
        return ClientSettings.parse((self.directory / "client.toml").read_text())

    @cached_property
    def _http(self) -> httpx.Client:
        settings = self.settings
        trust, headers = (
            ssl.create_default_context(cafile=settings.ca_file),
            {"Authorization": f"Bearer {settings.token}"},
        )
        return httpx.Client(base_url=settings.url, verify=trust, headers=headers, trust_env=False, timeout=60)

    def gauges(self) -> dict[str, float]:
        """Return the master's metrics, without their name prefix."""
        found = re.findall(r"^packhorse_(\S+) (\S+)$", self._http.get("/metrics").raise_for_status().text, re.MULTILINE)
        return {name: float(value) for name, value in found}

    def wait_for_tasks(self, **counts: int) -> None:
        """Wait until the metrics show this many tasks in each state."""
        wanted = {f'tasks{{state="{state}"}}': float(count) for state, count in counts.items()}
        wait_for(lambda: self.gauges().items() >= wanted.items(), f"tasks to be {counts}", timeout_s=600, pause_s=0.25)

    @property
    def join_options(self) -> list[str]:
        """The options that `agent` and `sim agents` need to join this master."""
        return ["--join", self.settings.url, "--token-file", str(self.directory / "join-token")]


@contextlib.contextmanager
def master(home: Path, *options: str) -> Iterator[Master]:
    """Run a master on a free loopback port, with its state under `home`."""
    directory = home / "master"
    settings_file = directory / "client.toml"
    settings_file.unlink(missing_ok=True)  # an earlier master's would pass for readiness
    command: list[str | Path] = [PACKHORSE, "master", "--dir", directory, "--listen", "127.0.0.1:0", *options]
    with (
        daemon(command, home / "master.log", settings_file.exists) as process,
        Client.from_file(settings_file) as client,
    ):
        yield Master(process, client, directory)


@contextlib.contextmanager
def agent(cell: Master, *options: str, name: str = "agent") -> Iterator[psutil.Process]:
    """Run an agent that has joined the cell. Its tasks are stopped with it."""
    directory = cell.directory.with_name(name)
    command: list[str | Path] = [PACKHORSE, "agent", "--dir", directory]

    def joined() -> bool:
        return any(each.name == name and each.connected for each in cell.client.machines())

    try:
        log = directory.with_name(f"{name}.log")
        with daemon([*command, *cell.join_options, "--name", name, *options], log, joined) as process:
            yield process
    finally:
        subprocess.run([*command, "--stop-tasks"], check=True, timeout=120)


def cpu_s(processes: Iterable[psutil.Process]) -> float:
    """Return the processes' user and system time, including that of the children they have reaped."""
    return _total(processes, lambda each: sum(each.cpu_times()[2:4]) + own_cpu_s(each))


def own_cpu_s(process: psutil.Process) -> float:
    """Read a process's CPU clock, which is finer than the hundredths of a second that /proc gives."""
    try:
        return time.clock_gettime(~process.pid << 3 | 2)  # as clock_getcpuclockid(3) makes it
    except OSError:
        raise psutil.NoSuchProcess(process.pid) from None


def rss_mib(processes: Iterable[psutil.Process]) -> float:
    return _total(processes, lambda each: each.memory_info().rss) / 2**20


def pss_mib(processes: Iterable[psutil.Process]) -> float:
    """Return the proportional set size, which is like RSS but divides each shared page among its processes."""
    return _total(processes, lambda each: each.memory_full_info().pss) / 2**20


def _total(processes: Iterable[psutil.Process], gauge: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += gauge(each)
    return total


class OtherLoad:
    """Measures how many cores have been busy outside this process and its descendants, since it was created."""

    def __init__(self) -> None:
        self._since_s, self._before_s = time.monotonic(), self._others_s()

    def cores(self) -> float:
        return max(0.0, (self._others_s() - self._before_s) / (time.monotonic() - self._since_s))

    @staticmethod
    def _others_s() -> float:
        times, this = psutil.cpu_times(), psutil.Process()
        return times.user + times.nice + times.system - cpu_s([this, *this.children(recursive=True)])


def wait_for_quiet(at_most_s: int = 30) -> None:
    """Wait until the whole machine has been nearly idle for a second, or give up if that takes too long."""
    for _ in range(at_most_s):
        if sum(psutil.cpu_percent(1.0, percpu=True)) / 100 < _QUIET_CORES:
            return


def hardware() -> str:
    memory_gib = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores, {memory_gib:.0f} GiB, {platform.platform()}, Python {platform.python_version()}"


def figure(value: float | None) -> str:
    """Format a number with three significant digits and no exponent."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 0.001 else "0"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table that also reads well in a terminal."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)), "|")
