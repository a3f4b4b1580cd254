"""Decides which images and artifacts a machine keeps in its cache."""

from collections import Counter
from collections.abc import Collection, Iterable

from msgspec import Struct

from packhorse.model.inventory import MAX_CACHED, CachedAsset, Layer

KEEP_S = 72 * 3600.0


class AssetEntry(Struct, kw_only=True):
    """A cached image or artifact that tasks on this machine have used."""

    key: str  # an image's id, or an artifact's name
    is_image: bool
    names: list[str]
    layers: tuple[Layer, ...]
    used_at: float  # by the wall clock, which survives a reboot
    ours: bool = True  # the agent fetched it, and so may delete it
    private_to: list[str] = []  # if pulling it needed a login, the namespaces that have provided one

    @property
    def held(self) -> CachedAsset:
        return CachedAsset(tuple(self.names[-MAX_CACHED:]), self.layers[:MAX_CACHED])

    def open_to(self, namespace: str) -> bool:
        return not self.private_to or namespace in self.private_to


def size_bytes(items: Iterable[AssetEntry]) -> int:
    """Return the total size of the entries. A layer that several entries share counts once."""
    return sum(layer.size_bytes for layer in {layer for item in items for layer in item.layers})


def to_evict(
    items: Collection[AssetEntry], in_use: Collection[str], stale_before: float, short_bytes: int
) -> list[AssetEntry]:
    """Return the stale entries, and then the least recently used ones until `short_bytes` would be freed.

    Entries whose keys are in `in_use` are never returned.
    """
    sharers = Counter(layer for item in items for layer in set(item.layers))
    evicted = list[AssetEntry]()
    for item in sorted((item for item in items if item.key not in in_use), key=lambda item: (item.used_at, item.key)):
        if item.used_at < stale_before or len(items) - len(evicted) > MAX_CACHED or (short_bytes > 0 and item.ours):
            evicted.append(item)
            for layer in set(item.layers) if item.ours else ():
                sharers[layer] -= 1
                short_bytes -= 0 if sharers[layer] else layer.size_bytes
    return evicted
