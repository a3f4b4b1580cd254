"""Unpacks untrusted tar and zip archives safely, even as root.

Only directories, files and links are created, with plain permissions. Symbolic links are created last, and only inside
real directories, so nothing is ever written through a link.
"""

import bz2
import errno
import gzip
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import IO, Literal, NamedTuple

from packhorse.model.quantities import format_size

MAX_ENTRIES = 1_000_000

_PROOF_BYTES = 2**20  # how much of a compressed file must decompress to show that it is intact and no tar file
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)
_READABLE: dict[bytes, Callable[[Path], BufferedIOBase]] = {
    b"\x1f\x8b": gzip.GzipFile,
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\0": lzma.LZMAFile,
}
_UNREADABLE = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"7z\xbc\xaf": "7z", b"Rar!\x1a": "rar"}


class BadArchiveError(Exception):
    """The archive is damaged, unsafe or in an unsupported format."""


class NoRoomError(BadArchiveError):
    """The archive unpacks to more than this machine has room for. Another machine may have the room."""


class _Entry(NamedTuple):
    name: str
    kind: Literal["directory", "file", "symlink", "hardlink", "special"]
    size_bytes: int
    mode: int
    target: str
    open: Callable[[], IO[bytes] | None]


def is_archive(path: Path) -> bool:
    """Return whether the file is a zip or tar archive. Raises BadArchiveError if it may be one but cannot be read.

    A zip file is recognised only by its first bytes, because a program may have a zip file appended to it. A tar file
    is recognised by reading its first entry, because it may begin with any bytes.
    """
    if _is_zip(path) or _is_tar(path):
        return True
    with path.open("rb") as file:
        head = file.read(512)
    for magic, name in _UNREADABLE.items():
        if head.startswith(magic):
            raise BadArchiveError(
                f"{name} is not supported; use zip, or tar with gzip, bzip2 or xz, or add unpack: false"
            )
    if head[257:262] == b"ustar":
        raise BadArchiveError("it is damaged: its first entry cannot be read")
    for opener in (opener for magic, opener in _READABLE.items() if head.startswith(magic)):
        try:
            with opener(path) as stream:
                stream.read(_PROOF_BYTES)
        except (*_DAMAGE, OSError) as error:
            raise BadArchiveError(f"it is damaged: {error}") from error
    return False


def unpack(archive: Path, into: Path, most_bytes: int) -> None:
    links, total = list[tuple[Path, str]](), 0
    try:
        for count, entry in enumerate(_zip_entries(archive) if _is_zip(archive) else _tar_entries(archive)):
            if count >= MAX_ENTRIES:
                raise BadArchiveError(f"it unpacks to more than {MAX_ENTRIES:,} entries")
            if (total := total + entry.size_bytes) > most_bytes:
                raise NoRoomError(f"it unpacks to more than {format_size(most_bytes)}")
            path = _within(into, entry.name)
            (path if entry.kind == "directory" else path.parent).mkdir(parents=True, exist_ok=True)
            if entry.kind == "symlink":
                links.append((path, entry.target))
            elif entry.kind != "directory":
                _make_file(entry, path, into)
        for directory in (into, *(each for each in into.rglob("*") if each.is_dir())):
            directory.chmod(0o755)
        for path, target in links:  # its parent was made above, so no other link can have taken that name
            path.symlink_to(target)
    except (*_DAMAGE, ValueError, RuntimeError) as error:
        raise BadArchiveError(f"it is damaged: {error}") from error
    except (FileExistsError, NotADirectoryError, IsADirectoryError, FileNotFoundError) as error:
        raise BadArchiveError("two of its entries clash, or one lies beyond a link") from error
    except OSError as error:
        if error.errno not in (None, errno.EINVAL):  # the disk has failed, and not the archive
            raise
        raise BadArchiveError(f"it is damaged: {error}") from error


def _make_file(entry: _Entry, path: Path, into: Path) -> None:
    path.unlink(missing_ok=True)
    if entry.kind == "hardlink":
        path.hardlink_to(_within(into, entry.target))
        return
    if entry.kind == "special" or (source := entry.open()) is None:
        raise BadArchiveError(f"{entry.name[:100]!r} is a device or a pipe")
    with source, path.open("xb") as file:
        shutil.copyfileobj(source, file)
    path.chmod(0o755 if entry.mode & 0o111 else 0o644)


def _within(into: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise BadArchiveError(f"{name[:100]!r} would land outside its directory")
    return into / path


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path) as archive:
            return archive.next() is not None
    except (*_DAMAGE, gzip.BadGzipFile):
        return False


def _tar_entries(path: Path) -> Iterator[_Entry]:
    with tarfile.open(path) as archive:
        for member in archive:
            rest = member.size, member.mode, member.linkname, partial(archive.extractfile, member)
            if member.isdir() or member.isfile():
                yield _Entry(member.name, "directory" if member.isdir() else "file", *rest)
            else:
                yield _Entry(
                    member.name, "symlink" if member.issym() else "hardlink" if member.islnk() else "special", *rest
                )


def _zip_entries(path: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            mode, opener = member.external_attr >> 16, partial(archive.open, member)
            if stat.S_ISLNK(mode) and member.file_size < 4096:
                yield _Entry(member.filename, "symlink", 0, mode, archive.read(member).decode(), opener)
            else:
                yield _Entry(
                    member.filename, "directory" if member.is_dir() else "file", member.file_size, mode, "", opener
                )
