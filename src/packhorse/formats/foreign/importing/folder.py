"""Confines the files that an imported file may read to its own folder and below, after following links."""

import os
from pathlib import Path

from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.schema.text import STANDARD_INPUT, decode, read_bytes

_MOST_READS = 2000


class Folder:
    """The folder of an imported file. Its methods raise ValueError with a message for the user."""

    def __init__(self, root: Path | None, here: Path | None = None, reads: list[Path] | None = None) -> None:
        self._root = root  # nothing outside it may be read
        self.here = here or root  # relative paths start here
        self._reads = [] if reads is None else reads

    @classmethod
    def of(cls, file: str) -> "Folder":
        """Return the file's folder. Standard input has none, because the working directory may be unrelated."""
        is_piped = file == STANDARD_INPUT or not Path(file).is_file()
        return cls(None if is_piped else Path(file).absolute().parent.resolve())

    def beside(self, file: Path) -> "Folder":
        """Return the folder for an included file. It has the same root, but paths start at that file."""
        return Folder(self._root, file.parent, self._reads)

    def absolute(self, name: str) -> Path:
        if self.here is None:
            raise ValueError(f"standard input has no folder to find {name} in; save it as a file")
        if "\0" in name or len(name) > 1000:
            raise ValueError("this is not the name of a file")
        return Path(os.path.normpath(self.here / name))

    def find(self, name: str) -> Path | None:
        """Return the real path, whether or not the file exists, or None if the path is outside the root."""
        path = Path(os.path.realpath(self.absolute(name)))
        return path if self._root and path.is_relative_to(self._root) and not name.startswith("~") else None

    def path(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise ValueError(f"{name} is outside this file's folder, so it is not read; copy it into the folder")
        return path

    def has(self, name: str) -> bool:
        return self.here is not None and os.path.exists(self.here / name)  # noqa: PTH110, as this never raises

    def bytes(self, name: str, limit_bytes: int) -> bytes:
        if not os.path.isfile(path := self.path(name)):  # noqa: PTH113, as this never raises
            raise ValueError(f"there is no file {name}; put it in this file's folder, or correct the name")
        self._reads.append(path)
        if len(self._reads) > _MOST_READS:
            raise ValueError(f"this file reads more than {_MOST_READS:,} others; split it")
        try:
            return read_bytes(path, limit_bytes)
        except InvalidInputError as error:
            raise ValueError(f"{name}: {error}") from None

    def text(self, name: str, limit_bytes: int) -> str:
        """Read and decode a file that the importer will parse."""
        data = self.bytes(name, limit_bytes)
        try:
            return decode(data)
        except InvalidInputError as error:
            raise ValueError(f"{name}: {error}") from None
