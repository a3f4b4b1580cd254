"""Raises a machine fault while the agent's disk is full or failing, and a warning while the engine's disk is full."""

import asyncio
import logging
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from packhorse.agent.headroom import DiskSpace
from packhorse.agent.state import AgentState
from packhorse.drivers.faults import DISK_ERRORS
from packhorse.drivers.host import Host
from packhorse.files import write_private
from packhorse.logbook import event
from packhorse.model.quantities import format_size

if TYPE_CHECKING:
    from packhorse.drivers.containers.driver import ContainerDriver

FAULT = "disk"
_TICK_S = 1.0
_STEADY_S = 5.0  # a fault ends once there has been twice the minimum room for this long
_FEWEST_INODES = 1000

log = logging.getLogger(__name__)


class DiskFaults:
    """The loop that checks the agent's directory, the work directory and the container engine's directory."""

    def __init__(self, state: AgentState, host: Host, containers: "ContainerDriver | None") -> None:
        self._state = state
        self._host = host
        self._containers = containers
        self._short_s = self._engine_short_s = 0.0  # when each last lacked room
        self.engine_warning = ""

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.look(try_writing=not self._state.save_what_failed())
            self._look_at_engine()

    def look(self, *, try_writing: bool) -> None:
        """Raise or clear the disk fault.

        Only a write reveals a quota or a failing disk, so a test file is written if `try_writing` is set or there is a
        fault.
        """
        faults, work = self._host.faults, self._host.workspace.root
        places, at_fault = [self._state.home, *[work] * work.exists()], FAULT in faults
        trouble = _first(_shortage(each, margin=2 if at_fault else 1) for each in places)
        if not trouble and (try_writing or at_fault):
            trouble = _first(map(_refusal_to_write, places))
        if trouble:
            self._short_s = time.monotonic()
            faults.add(FAULT, f"it is out of disk ({trouble})")
        elif time.monotonic() - self._short_s >= _STEADY_S:
            faults.clear(FAULT)

    def _look_at_engine(self) -> None:
        """Check only the free space of the engine's directory, which may be mounted read-only for the agent alone."""
        if not (self._containers and (facts := self._containers.engine.known_facts)):
            return
        before = self.engine_warning
        if trouble := _shortage(facts.data_root, margin=2 if before else 1, writing=False):
            self._engine_short_s = time.monotonic()
            self.engine_warning = before or f"it takes no containers: the container engine is out of disk ({trouble})"
        elif time.monotonic() - self._engine_short_s >= _STEADY_S:
            self.engine_warning = ""
        if self.engine_warning != before:
            text = self.engine_warning or "the container engine has room again"
            log.warning("%s", text, extra=event("engine.disk", full=bool(self.engine_warning)))
            self._host.faults.on_change()


def _first(texts: Iterable[str]) -> str:
    return next(filter(None, texts), "")


def _shortage(place: Path, *, margin: int, writing: bool = True) -> str:
    try:
        found = os.statvfs(place)
    except OSError as error:
        return f"{place} cannot be read: {error.strerror}" if error.errno in DISK_ERRORS else ""
    space = DiskSpace(found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize)
    if writing and found.f_flag & os.ST_RDONLY:
        return f"{place} is on a read-only file system"
    if space.free_bytes < margin * space.floor_bytes:
        return f"{format_size(space.free_bytes)} is free in {place}"
    if found.f_favail < margin * min(found.f_files // 50, _FEWEST_INODES):  # some file systems count none
        return f"{found.f_favail} inodes are free in {place}"
    return ""


def _refusal_to_write(place: Path) -> str:
    try:
        write_private(place / ".probe", bytes(4096), durable=False)
        (place / ".probe").unlink()
    except OSError as error:
        if error.errno in DISK_ERRORS:
            return f"{place} cannot be written: {error.strerror}"
    return ""
