"""Looks after the disk: fetches ahead, evicts, prunes, and says what the machine holds."""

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
from packhorse.model.holdings import MAX_HELD, CachedAsset, Inventory
from packhorse.model.machine import MachineSpec
from packhorse.model.order import Prefetch
from packhorse.model.quantities import MIB
from packhorse.supervisor.duty import LocalAssignment
from packhorse.supervisor.retention import KEEP_S, AssetEntry, size_bytes, to_evict

if TYPE_CHECKING:
    from packhorse.drivers.containers.driver import ContainerDriver

_ROUND_S, _SOONEST_S = 60.0, 0.05
_MOST_RECEIPTS = 200
_GRAIN_BYTES = 16 * MIB  # so that growing logs are seldom news

log = logging.getLogger(__name__)


class Housekeeping:
    def __init__(
        self,
        machine: MachineSpec,
        state: AgentState,
        host: Host,
        containers: "ContainerDriver | None",
        duties: Mapping[int, LocalAssignment],
        on_news: Callable[[], None],
    ) -> None:
        self._machine, self._state, self._host, self._stock = machine, state, host, host.stock
        self._containers, self._duties, self._on_news = containers, duties, on_news
        self.keep_s = KEEP_S
        self._log_bytes = 0
        self._idle_volumes: dict[int, int] = {}  # their sizes
        self._unwanted: set[int] = set()
        self._receipts = deque[tuple[str, list[str]]](maxlen=_MOST_RECEIPTS)  # each with the names that it is for
        self._complaints: dict[object, str] = {}
        self.holdings, self.has_news = self._holdings(), False

    async def serve(self) -> None:
        round_s = 0.0
        while True:
            self._stock.changed.clear()
            if time.monotonic() >= round_s:
                round_s = time.monotonic() + min(_ROUND_S, max(self.keep_s, 1))
                await self._attempt(self._make_round)
            await self._attempt(self._mind_volumes)
            await self._attempt(self._evict)
            if (holdings := self._holdings()) != self.holdings or self.has_news:
                self.holdings, self.has_news = holdings, True
                self._on_news()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(round_s - time.monotonic()):
                    await self._stock.changed.wait()
                await asyncio.sleep(_SOONEST_S)

    async def fetch_ahead(self, errand: Prefetch) -> None:
        try:
            for image in errand.images:
                if self._containers is None:
                    return
                await self._containers.images.fetch(errand, image, lambda doing: None)
            for artifact in errand.artifacts:
                await self._host.artifacts.fetch(errand.namespace, artifact, lambda doing: None)
        except (CannotStartError, OSError) as error:
            log.warning(
                "cannot fetch ahead of an update: %s", error, extra=event("fetch.failed", namespace=errand.namespace)
            )
        else:
            if errand.receipt:
                self._receipts.append((errand.receipt, errand.names()[:-1]))
                self._stock.changed.set()

    def discard(self, volumes: list[int]) -> None:
        if volumes:
            self._unwanted.update(volumes)
            self._stock.changed.set()

    def clean_up(self, duty: LocalAssignment) -> None:
        background.start("deleting a task's files", asyncio.to_thread(self._host.workspace.discard, duty))
        if duty.template.image or duty.template.artifacts or duty.slot.volume:
            self._stock.changed.set()

    def places(self) -> list[Path]:
        """Where tasks write, and images are kept."""
        if self._containers and not self._containers.trouble:
            return [self._host.workspace.root, self._containers.engine.facts.data_root]
        return [self._host.workspace.root]

    def _live(self) -> list[LocalAssignment]:
        return [each for each in self._duties.values() if each.progress.phase is not Phase.ENDED]

    def _in_use(self) -> list[AssetEntry]:
        names = {name for each in self._live() if each.template.supplies for name in each.template.supplies.names()}
        return [item for item in self._stock.items.values() if not names.isdisjoint(item.names)]

    def _holdings(self) -> Inventory:
        latest = sorted(self._stock.items.values(), key=lambda item: -item.used_at)[:MAX_HELD]
        held = tuple(self._with_receipts(item) for item in sorted(latest, key=lambda item: item.key))
        found = self._containers.images.found if self._containers else {}
        held += tuple(each for key, each in found.items() if key not in self._stock.items)[: MAX_HELD - len(held)]
        kept_bytes = size_bytes(self._in_use()) + self._log_bytes + sum(self._idle_volumes.values())
        volumes, kept_bytes = self._host.volumes, kept_bytes - kept_bytes % _GRAIN_BYTES
        return Inventory(self._machine.name, held, volumes.ids(), kept_bytes, volumes.labels())

    def _with_receipts(self, item: AssetEntry) -> CachedAsset:
        """A receipt is listed with the first thing that it is for, while all of them are kept."""
        receipts = [receipt for receipt, names in self._receipts if names[0] in item.names and self._keeps(names)]
        return CachedAsset((*dict.fromkeys(receipts), *item.held.names)[:MAX_HELD], item.held.layers)

    def _keeps(self, names: list[str]) -> bool:
        return all(any(name in item.names for item in self._stock.items.values()) for name in names)

    async def _attempt(self, chore: Callable[[], Awaitable[None]]) -> None:
        """The engine may be away, or the disk full. That holds up no other chore, and is mentioned once."""
        try:
            await chore()
            self._complaints.pop(chore, None)
        except OSError as error:
            if self._complaints.get(chore) != str(error):
                log.warning("cannot tidy the disk, and will try again: %s", error, extra=event("tidy.failed"))
            self._complaints[chore] = str(error)

    async def _make_round(self) -> None:
        self._log_bytes = await asyncio.to_thread(self._state.prune_logs, set(self._duties))
        gone = [item for item in self._stock.items.values() if not (item.is_image or self._host.artifacts.has(item))]
        if self._containers and not self._containers.trouble:
            await self._containers.sweep(lambda: {self._host.attempt_name(each) for each in self._live()})
            images = [item for item in self._stock.items.values() if item.is_image]
            present = await self._containers.images.survey()
            gone += [item for item in images if item.key not in present]
        for item in gone:
            self._stock.items.pop(item.key, None)
        if gone or self._in_use():
            self._touch_those_in_use()
            self._stock.save()

    def _touch_those_in_use(self) -> None:
        for item in self._in_use():
            item.used_at = time.time()

    async def _mind_volumes(self) -> None:
        volumes, busy = self._host.volumes, {each.slot.volume for each in self._live()}
        for volume in self._unwanted - busy:
            await asyncio.to_thread(volumes.discard, volume)
            self._unwanted.remove(volume)
            self.has_news = True  # even if it was never made
        known, self._idle_volumes = self._idle_volumes, {}
        for volume in (each for each in volumes.ids() if each not in busy):
            size = known[volume] if volume in known else await asyncio.to_thread(volumes.size_bytes, volume)
            self._idle_volumes[volume] = size

    def _short_bytes(self) -> int:
        """Of the disk that the machine offers, or of a file system, whichever is worse."""
        promised = sum(each.template.resources.disk_bytes for each in self._live())
        kept = size_bytes(self._stock.items.values()) + self._log_bytes + sum(self._idle_volumes.values())
        shortages = [each.spare_bytes - each.free_bytes for each in spaces(self.places())]
        return max([promised + kept - self._machine.disk_bytes, *shortages])

    async def _evict(self) -> None:
        if not self._stock.items:
            return
        self._touch_those_in_use()
        async with self._stock.evicting:
            in_use, stale_before = {item.key for item in self._in_use()}, time.time() - self.keep_s
            for item in to_evict(self._stock.items.values(), in_use, stale_before, self._short_bytes()):
                if item not in self._in_use() and await self._remove(item):
                    log.info(
                        "%s is no longer kept",
                        item.names[-1] if item.names else item.key,
                        extra=event("supply.removed", item=item.key),
                    )
                    del self._stock.items[item.key]
                    self._stock.save()

    async def _remove(self, item: AssetEntry) -> bool:
        if not item.is_image:
            return await self._host.artifacts.remove(item)
        return self._containers is None or await self._containers.images.remove(item)
