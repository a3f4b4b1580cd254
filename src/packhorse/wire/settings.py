"""`client.toml`: where a cell is, and how to be let in."""

import json
import os
import tomllib
from pathlib import Path

import msgspec

from packhorse.files import write_private


class ClientSettings(msgspec.Struct, frozen=True):
    url: str
    token: str
    ca_file: str | None = None  # relative to the settings file; without it, the system's authorities
    namespace: str | None = None  # for commands that name none
    other_urls: tuple[str, ...] = ()  # of the cell's other masters

    @classmethod
    def parse(cls, text: str) -> "ClientSettings":
        """Raises ValueError."""
        return msgspec.convert(tomllib.loads(text), cls)

    def save(self, path: Path) -> None:
        fields = msgspec.structs.asdict(self).items()
        write_private(
            path,
            "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields if value).encode(),
        )


def state_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "packhorse")


def dev_cell_link() -> Path:
    """A link to the settings of the cell that `packhorse dev` is running. It leads nowhere while that starts."""
    return state_directory() / "dev-client.toml"
