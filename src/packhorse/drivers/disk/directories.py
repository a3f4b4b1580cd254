"""Creates, measures and deletes the directories that the agent owns and tasks use."""

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path


def reachable_directory(path: Path, elsewhere: str | None) -> Path:
    """Create a directory that other users can reach, and return its real path.

    If they cannot reach `path`, the directory is made in `elsewhere`, and `path` becomes a link to it.
    """
    if path.is_symlink() and not _is_ours(path):  # a reboot may have deleted the target, and anyone could recreate it
        path.unlink()
    if not path.exists():
        if elsewhere and not all(each.stat().st_mode & stat.S_IXOTH for each in path.parents):
            path.symlink_to(tempfile.mkdtemp(prefix=f"packhorse-{path.name}-", dir=elsewhere))
        else:
            path.mkdir()
        path.chmod(0o711)
    return path.resolve()


def delete_elsewhere(home: Path) -> None:
    """Delete what `reachable_directory` made outside an agent's directory. Call this before deleting that directory."""
    for link in (each for each in home.iterdir() if each.is_symlink()):
        if link.readlink().name.startswith(f"packhorse-{link.name}-") and _is_ours(link):
            delete_tree(link.readlink())


def delete_tree(path: Path) -> None:
    if os.geteuid():  # only root can empty a directory that a task has made read-only
        for parent, directories, _ in os.walk(path):
            for directory in (Path(parent, name) for name in directories):
                with contextlib.suppress(OSError):
                    if not directory.is_symlink():
                        directory.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)


def tree_bytes(path: Path) -> int:
    """Return the disk that a tree's files use, counting hard links once.

    It does not use `os.walk`, because a task may nest directories deeper than that can recurse.
    """
    total = 0
    directories = [str(path)]
    linked = set[int]()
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
