"""What is written down about a started container, to judge it by once its engine or its agent has been away."""

from pathlib import Path

import msgspec

from packhorse.drivers.containers.processes import ContainerProcess
from packhorse.files import write_private


class ContainerRecord(msgspec.Struct, frozen=True):
    attempt: int
    incarnation: str  # of the engine that started it; empty if the container would outlive that
    process: ContainerProcess | None = None
    shares_memory_limit: bool = False  # one that the first release started keeps the whole limit to itself

    @property
    def has_ended(self) -> bool:
        """For certain."""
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
