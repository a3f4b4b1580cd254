"""Manages the agent's disk: prefetches and evicts assets, prunes logs, deletes volumes, and builds the inventory."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from packhorse import background
from packhorse.agent.headroom import spaces
from packhorse.agent.state import AgentState
from packhorse.drivers.host import Host
from packhorse.drivers.sandbox import CannotStartError
from packhorse.logbook import event
from packhorse.model.attempt import Phase
from packhorse.model.inventory import MAX_CACHED, CachedAsset, Inventory
from packhorse.model.machine import MachineSpec
from packhorse.model.order import Prefetch
from packhorse.model.quantities import MIB
from packhorse.supervisor.local_assignment import LocalAssignment
from packhorse.supervisor.retention import KEEP_S, AssetEntry, size_bytes, to_evict

if TYPE_CHECKING:
    from packhorse.drivers.containers.driver import ContainerDriver

_ROUND_S, _SOONEST_S = 60.0, 0.05
_MOST_RECEIPTS = 200
_GRAIN_BYTES = 16 * MIB  # disk use is reported in steps of this size, so that growing logs seldom cause a report

log = logging.getLogger(__name__)


class Housekeeping:
    """The background loop that tidies the disk. `has_news` is set when `inventory` should be reported."""

    def __init__(
        self,
        machine: MachineSpec,
        state: AgentState,
        host: Host,
        containers: "ContainerDriver | None",
        assignments: Mapping[int, LocalAssignment],
        on_news: Callable[[], None],
    ) -> None:
        self._machine = machine
        self._state = state
        self._host = host
        self._cache = host.cache
        self._containers = containers
        self._assignments = assignments
        self._on_news = on_news
        self.keep_s = KEEP_S
        self._log_bytes = 0
        self._idle_volumes: dict[int, int] = {}  # their sizes, by volume id
        self._unwanted: set[int] = set()
        self._receipts = deque[tuple[str, list[str]]](maxlen=_MOST_RECEIPTS)  # each with its assets' names
        self._last_errors: dict[object, str] = {}
        self.inventory = self._inventory()
        self.has_news = False

    async def serve(self) -> None:
        round_s = 0.0
        while True:
            self._cache.changed.clear()
            if time.monotonic() >= round_s:
                round_s = time.monotonic() + min(_ROUND_S, max(self.keep_s, 1))
                await self._try_chore(self._prune_and_resync)
            await self._try_chore(self._update_volumes)
            await self._try_chore(self._evict)
            if (inventory := self._inventory()) != self.inventory or self.has_news:
                self.inventory, self.has_news = inventory, True
                self._on_news()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(round_s - time.monotonic()):
                    await self._cache.changed.wait()
                await asyncio.sleep(_SOONEST_S)

    async def fetch_ahead(self, prefetch: Prefetch) -> None:
        try:
            for image in prefetch.images:
                if self._containers is None:
                    return
                await self._containers.images.fetch(prefetch, image, lambda doing: None)
            for artifact in prefetch.artifacts:
                await self._host.artifacts.fetch(prefetch.namespace, artifact, lambda doing: None)
        except (CannotStartError, OSError) as error:
            log.warning(
                "cannot fetch ahead of an update: %s", error, extra=event("fetch.failed", namespace=prefetch.namespace)
            )
        else:
            if prefetch.receipt:
                self._receipts.append((prefetch.receipt, prefetch.names()[:-1]))
                self._cache.changed.set()

    def discard(self, volumes: list[int]) -> None:
        """Queue volumes for deletion. Each is deleted once no live assignment uses it."""
        if volumes:
            self._unwanted.update(volumes)
            self._cache.changed.set()

    def clean_up(self, assignment: LocalAssignment) -> None:
        background.start("deleting a task's files", asyncio.to_thread(self._host.workspace.discard, assignment))
        if assignment.template.image or assignment.template.artifacts or assignment.info.volume:
            self._cache.changed.set()

    def places(self) -> list[Path]:
        """Return the directories where tasks write and where images are kept."""
        if self._containers and not self._containers.trouble:
            return [self._host.workspace.root, self._containers.engine.facts.data_root]
        return [self._host.workspace.root]

    def _live(self) -> list[LocalAssignment]:
        return [each for each in self._assignments.values() if each.progress.phase is not Phase.ENDED]

    def _in_use(self) -> list[AssetEntry]:
        names = {name for each in self._live() if each.template.assets for name in each.template.assets.names()}
        return [item for item in self._cache.items.values() if not names.isdisjoint(item.names)]

    def _inventory(self) -> Inventory:
        latest = sorted(self._cache.items.values(), key=lambda item: -item.used_at)[:MAX_CACHED]
        held = tuple(self._with_receipts(item) for item in sorted(latest, key=lambda item: item.key))
        found = self._containers.images.found if self._containers else {}
        held += tuple(each for key, each in found.items() if key not in self._cache.items)[: MAX_CACHED - len(held)]
        kept_bytes = size_bytes(self._in_use()) + self._log_bytes + sum(self._idle_volumes.values())
        volumes, kept_bytes = self._host.volumes, kept_bytes - kept_bytes % _GRAIN_BYTES
        return Inventory(self._machine.name, held, volumes.ids(), kept_bytes, volumes.labels())

    def _with_receipts(self, item: AssetEntry) -> CachedAsset:
        """Return an inventory entry.

        A prefetch's receipt is listed with its first asset while all its assets are kept.
        """
        receipts = [receipt for receipt, names in self._receipts if names[0] in item.names and self._keeps(names)]
        return CachedAsset((*dict.fromkeys(receipts), *item.held.names)[:MAX_CACHED], item.held.layers)

    def _keeps(self, names: list[str]) -> bool:
        return all(any(name in item.names for item in self._cache.items.values()) for name in names)

    async def _try_chore(self, chore: Callable[[], Awaitable[None]]) -> None:
        """Run one chore. If it fails, as when the engine is down or the disk is full, log that once and go on."""
        try:
            await chore()
            self._last_errors.pop(chore, None)
        except OSError as error:
            if self._last_errors.get(chore) != str(error):
                log.warning("cannot tidy the disk, and will try again: %s", error, extra=event("tidy.failed"))
            self._last_errors[chore] = str(error)

    async def _prune_and_resync(self) -> None:
        self._log_bytes = await asyncio.to_thread(self._state.prune_logs, set(self._assignments))
        gone = [item for item in self._cache.items.values() if not (item.is_image or self._host.artifacts.has(item))]
        if self._containers and not self._containers.trouble:
            await self._containers.sweep(lambda: {self._host.attempt_name(each) for each in self._live()})
            images = [item for item in self._cache.items.values() if item.is_image]
            present = await self._containers.images.survey()
            gone += [item for item in images if item.key not in present]
        for item in gone:
            self._cache.items.pop(item.key, None)
        if gone or self._in_use():
            self._touch_those_in_use()
            self._cache.save()

    def _touch_those_in_use(self) -> None:
        for item in self._in_use():
            item.used_at = time.time()

    async def _update_volumes(self) -> None:
        volumes, busy = self._host.volumes, {each.info.volume for each in self._live()}
        for volume in self._unwanted - busy:
            await asyncio.to_thread(volumes.discard, volume)
            self._unwanted.remove(volume)
            self.has_news = True  # report the inventory even if the volume never existed
        known, self._idle_volumes = self._idle_volumes, {}
        for volume in (each for each in volumes.ids() if each not in busy):
            size = known[volume] if volume in known else await asyncio.to_thread(volumes.size_bytes, volume)
            self._idle_volumes[volume] = size

    def _short_bytes(self) -> int:
        """Return the bytes to free: the worst shortage, in the disk that the machine offers or in any file system."""
        promised = sum(each.template.resources.disk_bytes for each in self._live())
        kept = size_bytes(self._cache.items.values()) + self._log_bytes + sum(self._idle_volumes.values())
        shortages = [each.spare_bytes - each.free_bytes for each in spaces(self.places())]
        return max([promised + kept - self._machine.disk_bytes, *shortages])

    async def _evict(self) -> None:
        if not self._cache.items:
            return
        self._touch_those_in_use()
        async with self._cache.evicting:
            in_use, stale_before = {item.key for item in self._in_use()}, time.time() - self.keep_s
            for item in to_evict(self._cache.items.values(), in_use, stale_before, self._short_bytes()):
                if item not in self._in_use() and await self._remove(item):
                    log.info(
                        "%s is no longer kept",
                        item.names[-1] if item.names else item.key,
                        extra=event("supply.removed", item=item.key),
                    )
                    del self._cache.items[item.key]
                    self._cache.save()

    async def _remove(self, item: AssetEntry) -> bool:
        if not item.is_image:
            return await self._host.artifacts.remove(item)
        return self._containers is None or await self._containers.images.remove(item)
