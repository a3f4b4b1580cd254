"""Records which images and artifacts are on this machine, and lets concurrent fetches of one asset share the work."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from packhorse.files import write_private
from packhorse.logbook import event
from packhorse.supervisor.retention import AssetEntry

_FETCHES_AT_ONCE = 4

log = logging.getLogger(__name__)


@dataclass
class _Fetch:
    task: asyncio.Task[AssetEntry]
    waiters: int = 0


class AssetCache:
    """The index of cached assets, which is saved in one file. `changed` wakes the agent's housekeeping."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fetches = dict[Hashable, _Fetch]()
        self._fetch_limit = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self.items: dict[str, AssetEntry] = {}
        self.changed = asyncio.Event()
        self.evicting = asyncio.Lock()  # held while an asset is deleted, so that nothing finds it half gone
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            self.items = {each.key: each for each in msgspec.json.decode(path.read_bytes(), type=list[AssetEntry])}

    def put(self, item: AssetEntry, *names: str) -> AssetEntry:
        """Record that the asset has just been used, and give it these names. Any other asset loses them."""
        for other in self.items.values():
            other.names = [each for each in other.names if each not in names]
        item.names = [*item.names, *names]
        item.used_at = time.time()
        self.items[item.key] = item
        self.save()
        self.changed.set()
        return item

    def save(self) -> None:
        try:
            write_private(self._path, msgspec.json.encode(list(self.items.values())), durable=False)
        except OSError as error:
            log.error("cannot save %s: %s", self._path, error.strerror, extra=event("file.failed", path=self._path))

    async def shared(self, key: Hashable, fetch: Callable[[], Coroutine[Any, Any, AssetEntry]]) -> AssetEntry:
        """Run the fetch, or join a running fetch with the same key. It is cancelled when its last caller leaves."""

        async def limited() -> AssetEntry:
            async with self._fetch_limit:
                return await fetch()

        shared = self._fetches.get(key) or self._fetches.setdefault(key, _Fetch(asyncio.create_task(limited())))
        shared.waiters += 1
        try:
            return await asyncio.shield(shared.task)
        finally:
            shared.waiters -= 1
            if not shared.waiters:
                self._fetches.pop(key).task.cancel()
