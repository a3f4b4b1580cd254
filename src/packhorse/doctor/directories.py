"""Checks the directory of a master or an agent."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from packhorse.doctor.dates import FIX_SERVER_CERTIFICATE, check_certificate
from packhorse.doctor.finding import Finding, Severity
from packhorse.files import is_claimed
from packhorse.model.quantities import GIB, MIB, format_size, round_size_down

_KEY = "secrets.key"
_PRIVATE = (_KEY, "client.toml", "join-token", "server.pem", "identity.json")
_LOW_BYTES, _FULL_BYTES = GIB, 64 * MIB


def role_of(home: Path) -> str | None:
    """Return "master" or "agent" if one has run in this directory. Raises OSError if this user may not read it."""
    return next((role for role in ("master", "agent") if (home / f"{role}.lock").exists()), None)


def check_process(home: Path, role: str) -> Finding:
    if is_claimed(home, role):
        return Finding("process", Severity.OK, f"the {role} of {home} is running")
    fix = f"Start it, and if it ends again, read its last words: `journalctl -u packhorse-{role}`."
    return Finding("process", Severity.FAILED, f"no {role} is running in {home}", fix)


def check_directory(home: Path) -> Iterator[Finding]:
    """Check that this user can write to the directory, that its secrets are private, and that its disk has space."""
    nearest = next(each for each in (home, *home.parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        fix = "Run this as the daemon's user, or choose another --dir."
        yield Finding("directory", Severity.FAILED, f"this user cannot make files in {nearest}", fix)
        return
    if exposed := [name for name in _PRIVATE if _is_exposed(home / name)]:
        fix = f"`chmod 600` them in {home}, and replace the tokens that others may have read."
        yield Finding("directory", Severity.FAILED, f"other users can read {', '.join(exposed)}", fix)
    free = shutil.disk_usage(nearest).free
    message = f"{home} has {format_size(round_size_down(free))} free"
    if free < _LOW_BYTES:
        status = Severity.FAILED if free < _FULL_BYTES else Severity.WARNING
        yield Finding("disk", status, message, "Make room. A master that cannot commit stops serving.")
    else:
        yield Finding("disk", Severity.OK, message)


def check_master_files(home: Path) -> Iterator[Finding]:
    """Check that a master's directory has the cell's key, and that its certificate is valid."""
    if not (home / _KEY).exists():
        fix = "Copy it from another master, or from where it is kept. No master starts and no backup opens without it."
        yield Finding("directory", Severity.FAILED, f"{home / _KEY} is missing", fix)
    if (served := home / "server.pem").exists():
        yield check_certificate(str(served), served.read_bytes(), FIX_SERVER_CERTIFICATE)


def _is_exposed(path: Path) -> bool:
    return path.exists() and bool(path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH))
