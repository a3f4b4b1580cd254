"""Replaces a file in a directory that a task can write to, without following any link that the task has left there."""

import contextlib
import os
import secrets
import shutil
import stat
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class FileAccess(NamedTuple):
    """The mode and owner of a file, and of each directory that has to be created for it."""

    file_mode: int
    directory_mode: int
    uid: int = -1  # -1 leaves the agent as the owner
    gid: int = -1


def replace_file(root: Path, name: str, content: bytes, access: FileAccess) -> None:
    """Write the file, and delete anything below `root` that is in its way.

    Every step uses a directory descriptor and not a path, because a running task could swap a directory for a link.
    """
    *parents, leaf = PurePosixPath(name).parts
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, directory := os.open(root, _DIRECTORY))
        for parent in parents:
            stack.callback(os.close, directory := _enter(directory, parent, access))
        draft = f".{secrets.token_hex(8)}"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
        stack.callback(_unlink, directory, draft)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            os.fchmod(descriptor, access.file_mode)
            os.fchown(descriptor, access.uid, access.gid)
        if _is_directory(directory, leaf):
            shutil.rmtree(leaf, dir_fd=directory)
        os.replace(draft, leaf, src_dir_fd=directory, dst_dir_fd=directory)


def _enter(directory: int, name: str, access: FileAccess) -> int:
    if _is_directory(directory, name):
        return os.open(name, _DIRECTORY, dir_fd=directory)
    _unlink(directory, name)
    os.mkdir(name, 0o700, dir_fd=directory)
    made = os.open(name, _DIRECTORY, dir_fd=directory)
    try:
        os.fchmod(made, access.directory_mode)
        os.fchown(made, access.uid, access.gid)
    except OSError:
        os.close(made)
        raise
    return made


def _is_directory(directory: int, name: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode)
    except FileNotFoundError:
        return False


def _unlink(directory: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=directory)
