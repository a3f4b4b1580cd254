"""Locks the directories of masters and agents, and writes their files atomically."""

import fcntl
import os
import resource
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class SetupError(Exception):
    """A master or agent cannot start or go on. The message says what to do."""


def write_private(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Atomically replace a file that only its owner can read. A `durable` write also survives a power cut."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        Path(draft).replace(path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
    if durable:
        sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    directory = os.open(path, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def allow_many_files() -> int:
    """Raise the limit on open files as far as possible, because each connection uses one. Return the new limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 10_240, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def is_claimed(path: Path, role: str) -> bool:
    """Return whether a process of this role is using the directory. Raises OSError."""
    with (path / f"{role}.lock").open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextmanager
def claim_directory(path: Path, role: str, mode: int = 0o700, refusal: str = "") -> Iterator[None]:
    """Create the directory if necessary, and lock it against a second process of the same role."""
    try:
        if not path.is_dir():
            path.mkdir(parents=True)
            path.chmod(mode)
        lock = os.open(path / f"{role}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise SetupError(f"cannot use {path}: {error.strerror}; choose another --dir") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(lock, 20).decode(errors="replace")
            raise SetupError(
                refusal or f"another {role} (process {holder}) is using {path}; stop it, or choose another --dir"
            ) from None
        with suppress(OSError):  # the disk may be full
            os.ftruncate(lock, 0)
            os.write(lock, str(os.getpid()).encode())
        yield
    finally:
        os.close(lock)
