"""Measures how close the host is to running out of memory or disk, whether tasks or other programs use them."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from packhorse.drivers.linux.cgroups import NoCgroupsError, group_of
from packhorse.drivers.linux.counters import contents, field
from packhorse.model.quantities import GIB, MIB

_RECLAIMABLE = (b"inactive_file", b"active_file", b"slab_reclaimable")


class DiskSpace(NamedTuple):
    """The size and free space of one file system."""

    total_bytes: int
    free_bytes: int

    @property
    def spare_bytes(self) -> int:
        """The free space below which unused images and artifacts are deleted."""
        return min(self.total_bytes // 10, 5 * GIB)

    @property
    def floor_bytes(self) -> int:
        """The much smaller free space below which tasks are evicted and new tasks are refused."""
        return self.spare_bytes // 5

    @property
    def shortfall_bytes(self) -> int:
        return max(self.floor_bytes - self.free_bytes, 0)


def spaces(places: Iterable[Path]) -> Iterator[DiskSpace]:
    for place in places:
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(place)
            yield DiskSpace(usage.total, usage.free)


class MemoryHeadroom:
    """Checks the available memory of the host, and of each cgroup that contains the agent and has a limit."""

    def __init__(self) -> None:
        self._groups: list[Path] = []
        self._v1 = False
        with contextlib.suppress(NoCgroupsError, KeyError):  # no cgroups, or none for memory
            group = group_of("self")
            own = Path(group.paths["memory"])
            self._v1 = group.version == 1
            self._groups = [each for each in (own, *own.parents) if (each / "memory.stat").exists()]

    def shortfall_bytes(self) -> int:
        host = psutil.virtual_memory()
        shortfalls = [0, _floor_bytes(host.total) - host.available]
        for group in self._groups:
            with contextlib.suppress(OSError, ValueError):  # it has no limit
                limit_bytes = int(contents(f"{group}/memory.{'limit_in_bytes' if self._v1 else 'max'}"))
                if limit_bytes < host.total:
                    shortfalls.append(_floor_bytes(limit_bytes) - (limit_bytes - self._held_bytes(group)))
        return max(shortfalls)

    def _held_bytes(self, group: Path) -> int:
        """Return the memory that the group uses. As on the host, memory that the kernel can reclaim is not counted."""
        used_bytes = int(contents(f"{group}/memory.{'usage_in_bytes' if self._v1 else 'current'}"))
        stat, prefix = contents(f"{group}/memory.stat"), b"total_" if self._v1 else b""
        return used_bytes - sum(field(stat, prefix + each) for each in _RECLAIMABLE)


def _floor_bytes(total_bytes: int) -> int:
    """Return the memory that must stay available.

    It is well below what the survey reserves for the system, so tasks that stay within the offer never reach it.
    """
    return min(max(total_bytes // 50, 64 * MIB), 2 * GIB, total_bytes // 8)
