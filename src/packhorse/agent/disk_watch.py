"""Measures the disk that attempts use.

That means walking their files, so it is done seldom and the result is cached.
"""

import asyncio
import math
import time
from collections.abc import Mapping

from packhorse import background
from packhorse.agent.headroom import DiskSpace, spaces
from packhorse.agent.housekeeping import Housekeeping
from packhorse.drivers.attempt import Attempt
from packhorse.drivers.host import Host
from packhorse.model.attempt import Phase
from packhorse.supervisor.resource_monitor import ResourceMonitor

_TICK_S, _CALM_EVERY_S = 1.0, 30.0
_CALM_REST, _TIGHT_REST = 50, 5  # the pause between sweeps, as a multiple of the last sweep's duration
_DELETION_S = 60.0  # how long to expect an ended attempt's files to be freed


class DiskWatch:
    """The loop that measures each attempt's disk use. It measures more often when the disk may be filling up."""

    def __init__(
        self,
        offered_bytes: int,
        host: Host,
        attempts: Mapping[int, Attempt],
        monitor: ResourceMonitor,
        housekeeping: Housekeeping,
    ) -> None:
        self._offered_bytes = offered_bytes
        self._host = host
        self._attempts = attempts
        self._monitor = monitor
        self._housekeeping = housekeeping
        self._held: dict[int, tuple[Attempt, int]] = {}  # by assignment
        # Ended attempts: their bytes, and until when to expect those to be freed.
        self._leaving: dict[Attempt, tuple[int, float]] = {}
        self._shortfall_is_measured = False

    def held_bytes(self, assignment_id: int) -> int:
        return self._held[assignment_id][1] if assignment_id in self._held else 0

    def shortfall_bytes(self) -> int:
        """Return the disk that evictions must free.

        It is 0 until the attempts have been measured during the shortfall, and it excludes room that is about to be
        freed.
        """
        if not self._shortfall_is_measured or self._host.cache.evicting.locked():
            return 0
        self._note_ended()
        return max(_shortfall_bytes(self._spaces()) - sum(size for size, _ in self._leaving.values()), 0)

    async def serve(self) -> None:
        swept_s = -math.inf
        took_s = 0.0
        at_sweep = list[DiskSpace]()
        before = list[DiskSpace]()
        while True:
            await asyncio.sleep(_TICK_S)
            self._note_ended()
            now, began_s = self._spaces(), time.monotonic()
            if low := any(each.free_bytes < each.spare_bytes for each in now):
                self._host.cache.changed.set()  # housekeeping gets one tick to make room before a shortfall counts
            lasting, before = bool(_shortfall_bytes(before) and _shortfall_bytes(now)), now
            self._shortfall_is_measured &= lasting
            if began_s - swept_s >= self._rest_s(took_s, tight=low or self._may_be_filling(at_sweep, now)):
                await self._sweep()
                swept_s = time.monotonic()
                at_sweep = now
                self._shortfall_is_measured = lasting
                took_s = swept_s - began_s

    def _rest_s(self, took_s: float, *, tight: bool) -> float:
        if tight:
            return _TIGHT_REST * took_s
        return max(min(_CALM_EVERY_S, self._monitor.metering.report_every_s / 2), _CALM_REST * took_s)

    def _may_be_filling(self, then: list[DiskSpace], now: list[DiskSpace]) -> bool:
        """Return whether tasks may use over half the offered disk, if they wrote everything since the last sweep."""
        written = max((old.free_bytes - new.free_bytes for old, new in zip(then, now, strict=False)), default=0)
        return 2 * (sum(size for _, size in self._held.values()) + max(written, 0)) > self._offered_bytes

    async def _sweep(self) -> None:
        """Measure every attempt, and publish the figures together so that evictions compare figures of the same age."""
        found = {}
        for assignment_id, attempt in list(self._attempts.items()):
            with background.contained("measuring a task's files"):
                found[assignment_id] = attempt, await attempt.disk_bytes()
        self._held |= found

    def _note_ended(self) -> None:
        now_s = time.monotonic()
        for assignment_id, (attempt, size) in list(self._held.items()):
            if attempt.assignment.progress.phase is Phase.ENDED:
                del self._held[assignment_id]
                self._leaving[attempt] = size, now_s + _DELETION_S
        self._leaving = {each: due for each, due in self._leaving.items() if now_s < due[1] and each.holds_disk}

    def _spaces(self) -> list[DiskSpace]:
        return list(spaces(self._housekeeping.places()))


def _shortfall_bytes(found: list[DiskSpace]) -> int:
    return max((each.shortfall_bytes for each in found), default=0)
