"""Keeps the agent's copy of the master's port map, in memory and on disk.

With the copy on disk, an agent that restarts while no master answers can still build its firewall. The file is a
journal, with one message on each line.
"""

import contextlib
from pathlib import Path

import msgspec

from packhorse.files import write_private
from packhorse.model.network import MachinePorts, NetworkPolicy
from packhorse.wire import link as wire

_SMALLEST_TO_COMPACT_BYTES = 2**20


class PortMapCopy:
    """The port map. `policy` is None until a master has sent the map."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.policy: NetworkPolicy | None = None
        self.machines: dict[str, MachinePorts] = {}
        self.digests: dict[int, int] = {}  # by bucket, as the master has given them
        self.changed: set[str] = set()  # the machines whose entries have changed, until the reader clears this
        self._room_bytes = 0  # how much may be appended before the file is written anew
        with contextlib.suppress(OSError, msgspec.DecodeError), path.open("rb") as journal:
            for line in journal:
                self._apply(msgspec.json.decode(line, type=wire.PortMap))

    def take(self, news: wire.PortMap) -> None:
        self._apply(news)
        try:
            self._save(news)
        except OSError:  # a full disk must not stop the firewall, so the whole map is saved at the next change
            self._room_bytes = 0

    def _apply(self, news: wire.PortMap) -> None:
        self.policy = news.policy or self.policy
        removed = list(news.removed)
        self.digests |= news.digests
        if whole := set(news.whole):
            removed += [name for name in self.machines if wire.bucket_of(name) in whole]
        for name in removed:
            self.machines.pop(name, None)
        self.machines |= {entry.name: entry for entry in news.machines}
        self.changed.update(removed, (entry.name for entry in news.machines))

    def _save(self, news: wire.PortMap) -> None:
        if len(line := msgspec.json.encode(news) + b"\n") < self._room_bytes:
            self._room_bytes -= len(line)
            with self._path.open("ab") as journal:
                journal.write(line)
        else:
            whole = wire.PortMap(
                epoch=news.epoch, policy=self.policy, machines=[*self.machines.values()], digests=self.digests
            )
            write_private(self._path, line := msgspec.json.encode(whole) + b"\n", durable=False)
            self._room_bytes = max(len(line), _SMALLEST_TO_COMPACT_BYTES)
