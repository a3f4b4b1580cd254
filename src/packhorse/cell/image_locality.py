"""Tracks which machines have which image layers, and so how much each would have to fetch for a task."""

import numpy as np

from packhorse.cell.columns import Columns, Ints
from packhorse.cell.memo import Memo
from packhorse.model.inventory import CachedAsset, Inventory, Layer
from packhorse.model.job import JobSpec


class ImageLocality:
    """The machines' inventories, indexed by asset name and by layer."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._memo = Memo()
        self._inventory: dict[int, Inventory] = {}  # by row
        self._meanings: dict[str, dict[int, tuple[Layer, ...]]] = {}  # by name and row; the latest report comes last
        self._holders: dict[str, set[int]] = {}  # the rows that have each layer

    @property
    def generation(self) -> int:
        """A number that rises whenever any machine's cached assets change."""
        return self._memo.generation

    def of(self, row: int) -> Inventory:
        return self._inventory.get(row) or Inventory(self._columns.machines[row].name)

    def inventory(self) -> list[Inventory]:
        return list(self._inventory.values())

    def put(self, row: int, inventory: Inventory) -> None:
        before = self.of(row)
        self._inventory[row] = inventory
        self._columns.set_disk_held(row, inventory.disk_bytes)
        if before.cached == inventory.cached:
            return
        self._memo.clear()
        old, new = ({name: each.layers for each in side.cached for name in each.names} for side in (before, inventory))
        for name in (name for name, layers in old.items() if new.get(name) != layers):
            del self._meanings[name][row]
            if not self._meanings[name]:
                del self._meanings[name]
        for name, layers in new.items():
            self._meanings.setdefault(name, {}).setdefault(row, layers)
        for layer in {layer.id for each in before.cached for layer in each.layers}:
            self._holders[layer].discard(row)
            if not self._holders[layer]:
                del self._holders[layer]
        for layer in (layer.id for each in inventory.cached for layer in each.layers):
            self._holders.setdefault(layer, set()).add(row)

    def layers(self, spec: JobSpec) -> tuple[Layer, ...]:
        """Return the layers that the job's tasks need."""
        if not (spec.image or spec.artifacts):
            return ()
        return tuple(dict.fromkeys(layer for name in spec.assets.names() for layer in self.meaning(name)))

    def meaning(self, name: str) -> tuple[Layer, ...]:
        """Return the layers of the asset with this name.

        A tag that is not pinned can differ between machines, and the latest report wins. An asset that no machine has
        gets one layer of a nominal size.
        """
        known = self._meanings.get(name)
        return known[next(reversed(known))] if known else CachedAsset.nominal(name).layers

    def bytes_to_fetch(self, layers: tuple[Layer, ...]) -> Ints:
        """Return how many bytes of these layers each machine lacks."""

        def compute() -> Ints:
            missing = np.full(len(self._columns), sum(layer.size_bytes for layer in layers), np.int64)
            for layer in layers:
                missing[list(self._holders.get(layer.id, ()))] -= layer.size_bytes
            return missing

        return self._memo((layers, len(self._columns)), compute)
