"""Directories that tasks use and the agent owns."""

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path


def reachable_directory(path: Path, elsewhere: str | None) -> Path:
    """`path`, or if other users could not reach that, a new directory in `elsewhere` with `path` as a link to it."""
    if path.is_symlink() and not _is_ours(path):  # a reboot may have cleared it, and anyone could remake it
        path.unlink()
    if not path.exists():
        if elsewhere and not all(each.stat().st_mode & stat.S_IXOTH for each in path.parents):
            path.symlink_to(tempfile.mkdtemp(prefix=f"packhorse-{path.name}-", dir=elsewhere))
        else:
            path.mkdir()
        path.chmod(0o711)
    return path.resolve()


def delete_elsewhere(home: Path) -> None:
    """Before deleting an agent's directory: what `reachable_directory` made outside it."""
    for link in (each for each in home.iterdir() if each.is_symlink()):
        if link.readlink().name.startswith(f"packhorse-{link.name}-") and _is_ours(link):
            delete_tree(link.readlink())


def delete_tree(path: Path) -> None:
    if os.geteuid():  # only root can empty a directory that a task has made read-only
        for parent, directories, _ in os.walk(path):
            for each in (Path(parent, name) for name in directories):
                with contextlib.suppress(OSError):
                    if not each.is_symlink():
                        each.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)


def tree_bytes(path: Path) -> int:
    """Of its files, each once however many names it has. A task may nest them deeper than `os.walk` can recurse."""
    total, directories, linked = 0, [str(path)], set[int]()
    while directories:
        with contextlib.suppress(OSError), os.scandir(directories.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        directories.append(entry.path)
                    elif (found := entry.stat(follow_symlinks=False)).st_ino not in linked:
                        total += found.st_blocks * 512
                        if found.st_nlink > 1:
                            linked.add(found.st_ino)
    return total


def _is_ours(link: Path) -> bool:
    target = link.readlink()
    return target.is_dir() and target.lstat().st_uid == os.geteuid()
