"""Measures one running container and sets its priority."""

import asyncio
import contextlib
import logging
import os
import signal
from pathlib import Path

from packhorse import background
from packhorse.drivers.containers.config import cpu_settings
from packhorse.drivers.containers.driver import ContainerDriver
from packhorse.drivers.containers.engine import EngineDownError, EngineError, Json
from packhorse.drivers.containers.processes import ContainerProcess, cgroup_of
from packhorse.drivers.containers.stats import EngineGauge
from packhorse.drivers.disk.directories import tree_bytes
from packhorse.drivers.linux.cgroup_gauge import CgroupGauge
from packhorse.drivers.linux.counters import contents, field
from packhorse.drivers.linux.priority import KernelPriority, ProcessPriority, rank_processes
from packhorse.logbook import event

_RETRY_S = 1.0
_SIZING_S = 30.0

log = logging.getLogger(__name__)


class RunningContainer:
    """A started container. The agent uses its cgroup directly where it can, and goes through the engine otherwise."""

    def __init__(self, driver: ContainerDriver, found: Json, process: ContainerProcess | None) -> None:
        self._driver = driver
        self._engine = driver.engine
        self._id = found["Id"]
        self._process = process
        self._group = cgroup_of(process, self._id) if process else None
        self._layer: str = ((found.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir", "")
        self.runs = True
        self._layer_bytes = 0
        self._wanted: KernelPriority | None = None  # what the engine has yet to be told
        self._refused = False
        self._ranked: ProcessPriority | None = None
        self._polling: asyncio.Future[None] | None = None
        self._updating: asyncio.Future[None] | None = None
        self.gauge: CgroupGauge | EngineGauge
        if (gauge := CgroupGauge.of(self._group)) and gauge.read():
            self.gauge = gauge
        else:
            self.gauge = EngineGauge(self._engine, self._id, driver.stats_lock)
            self._polling = background.start("asking the engine what a container uses", self.gauge.serve())

    def apply_priority(self, priority: KernelPriority) -> None:
        if group := self._group:
            if priority.rank != self._ranked:
                self._ranked = priority.rank
                rank_processes(group.all_members, priority.rank)
            with contextlib.suppress(OSError):  # an agent that is not root may only read
                priority.write_to(group)
                return
        self._wanted = priority
        if self._updating is None or self._updating.done():
            self._updating = background.start("changing a container's CPU share", self._update())

    def send(self, name: str) -> bool:
        """Signal the container without the engine, and return whether that worked.

        `name` is in any form that an image's stop signal may have, such as SIGTERM, TERM or 15.
        """
        if self._process and not self._process.has_ended:
            with contextlib.suppress(OSError, KeyError):
                number = int(name) if name.isdecimal() else signal.Signals["SIG" + name.upper().removeprefix("SIG")]
                os.kill(self._process.pid, number)
                return True
        return False

    def unreclaimable_bytes(self) -> int:
        """Return the memory that the kernel could free only by killing, or 0 if the agent cannot see the cgroup."""
        if self._group:
            with contextlib.suppress(OSError):  # it has just ended
                stat = contents(f"{self._group.paths['memory']}/memory.stat")
                names = (b"total_rss", b"total_shmem") if self._group.version == 1 else (b"anon", b"shmem")
                return sum(field(stat, name) for name in names)
        return 0

    async def layer_bytes(self) -> int:
        """Return the size of the container's writable layer, or the last known size if the engine does not answer."""
        if self._layer and os.access(self._layer, os.R_OK | os.X_OK):
            self._layer_bytes = await asyncio.to_thread(tree_bytes, Path(self._layer))
        elif not self._driver.trouble:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_SIZING_S):
                    found = await self._engine.call("GET", f"/containers/{self._id}/json", size="true")
                self._layer_bytes = max((found or {}).get("SizeRw") or 0, 0)
        return self._layer_bytes

    def close(self) -> None:
        self.runs = False
        for each in filter(None, (self._polling, self._updating)):
            each.cancel()

    async def _update(self) -> None:
        """Send priority changes to the engine one at a time, so that the latest change is applied last."""
        while priority := self._wanted:
            self._wanted = None
            try:
                await self._ask_engine(priority)
            except EngineDownError:
                self._wanted = self._wanted or priority
                await asyncio.sleep(_RETRY_S)
            except EngineError as error:
                if not self._refused:
                    log.warning(
                        "the engine would not change the CPU share of container %.12s: %s",
                        self._id,
                        error,
                        extra=event("engine.refused", container=self._id),
                    )
                self._refused = True

    async def _ask_engine(self, priority: KernelPriority) -> None:
        cpu = {"CpuQuota": -1} | cpu_settings(priority, self._engine.facts)  # 0 would leave a quota as it is
        if self._engine.facts.is_podman:  # before version 5, only Podman's own API can do this
            body = {"cpu": {name.removeprefix("Cpu").lower(): value for name, value in cpu.items()}}
            await self._engine.call("POST", f"/libpod/containers/{self._id}/update", body)
        else:
            await self._engine.call("POST", f"/containers/{self._id}/update", cpu)
