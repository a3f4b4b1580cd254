"""Saves facts about a started container, so that its fate can be judged after the engine or the agent has been down."""

from pathlib import Path

import msgspec

from packhorse.drivers.containers.processes import ContainerProcess
from packhorse.files import write_private


class ContainerRecord(msgspec.Struct, frozen=True):
    """The saved facts about one part's container. It is stored in the file `trace` in the part's directory."""

    attempt: int
    incarnation: str  # of the engine that started it; "" if containers outlive their engine
    process: ContainerProcess | None = None
    shares_memory_limit: bool = False  # false if the first release started it, with the whole limit to itself

    @property
    def has_ended(self) -> bool:
        """Whether the container is known to have ended."""
        return self.process is not None and self.process.has_ended

    def save(self, directory: Path) -> None:
        write_private(directory / "trace", msgspec.json.encode(self), durable=False)

    @classmethod
    def load(cls, directory: Path, attempt: int) -> "ContainerRecord | None":
        try:
            found = msgspec.json.decode((directory / "trace").read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError):
            return None
        return found if found.attempt == attempt else None
