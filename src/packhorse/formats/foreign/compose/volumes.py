"""Converts a service's volumes and bind mounts."""

import os
import posixpath
import re
from itertools import islice
from pathlib import Path

from packhorse.formats.foreign.compose.configs import add_file_or_secret, looks_secret
from packhorse.formats.foreign.compose.project import Project
from packhorse.formats.foreign.importing.data import file_text, refuse_volume
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.folder import Folder
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.schema.scalars import MAX_TEXT_BYTES

_MOST_COPIED = 50  # files of one directory


def read_volumes(builder: JobBuilder, service: Entry, project: Project) -> None:
    for each in service["volumes"]:
        _volume(builder, each, project)
    for each in service["tmpfs"].one_or_more():
        _temporary(builder, each.text().partition(":")[0], each)
    if service["volumes_from"]:
        service["volumes_from"].refuse("a volume is one task's; make the two services parts of one job")


def _volume(builder: JobBuilder, source: Entry, project: Project) -> None:
    if source.is_text:
        if re.match(r"[A-Za-z]:[\\/].*:/", text := source.text()):
            source.give_up("this is a Windows path; write one from this file's folder, such as ./data")
        origin, target, modes = [*text.split(":", 2), ""][:3] if ":" in text else ("", text, "")
        kind, is_writable = "bind" if origin.startswith((".", "/", "~")) else "volume", "ro" not in modes.split(",")
    else:
        kind, origin, target = source["type"].text("volume"), source["source"].text(), source["target"].required()
        is_writable = not source["read_only"].flag()
    if kind == "bind":
        _bind(builder, origin, target, source, project, is_writable=is_writable)
    elif kind == "tmpfs" or (kind == "volume" and not origin):
        _temporary(builder, target, source)
    elif kind == "volume":
        _named(builder, origin, target, source, project, is_writable=is_writable)
    else:
        refuse_volume(kind, source)


def _temporary(builder: JobBuilder, path: str, source: Entry) -> None:
    source.assume("an empty directory on disk, which goes with the task")
    builder.data.add_shared(path, path, source)


def _named(builder: JobBuilder, name: str, path: str, source: Entry, project: Project, *, is_writable: bool) -> None:
    found = project.root["volumes"][name]
    options, driver = found["driver_opts"], found["driver"].text("local")
    if driver == "local" and "bind" in options["o"].text().split(","):
        options.skip("type")
        _bind(builder, options["device"].required(), path, source, project, is_writable=is_writable)
    elif driver == "local" and options["type"].text() == "tmpfs":
        _temporary(builder, path, source)
    elif driver != "local" or options["type"]:
        kind = options["type"].text() if driver == "local" else driver
        refuse_volume(kind, options["type"] or found["driver"])
    elif other_job := builder.other_owner(f"volume {name} of {project.root.node.file}"):
        why = f"{other_job} has the volume {name} too, and a volume is one task's"
        source.refuse(f"{why}; bind a path on the machine in both, or make them parts of one job")
    else:
        whose = "each task has one of its own" if builder.replicas > 1 else "it is on the task's machine"
        source.assume(f"the volume starts empty, and {whose}")
        builder.data.add_volume(path, name, source, writable=is_writable)


def _bind(builder: JobBuilder, origin: str, path: str, source: Entry, project: Project, *, is_writable: bool) -> None:
    """Convert a bind mount.

    Files beside the Compose file are on no machine of the cell, so they are copied into the job if that does not change
    the meaning.
    """
    folder = project.folder_of(source)
    try:
        host = os.path.expanduser(origin)  # noqa: PTH111, which raises for an unknown user
        host = posixpath.normpath(host) if host.startswith("/") else str(folder.absolute(origin))
        own = None if origin.startswith(("/", "~")) else folder.find(origin)
        copies = _copies(folder, own, is_writable=is_writable) if own else None
    except (ValueError, OSError) as error:
        source.give_up(str(error))
    if own and copies:
        source.assume(f"a read-only copy of {origin}, as it is now")
        for file, content in copies.items():
            inside = posixpath.normpath(posixpath.join(path, file.relative_to(own)))
            add_file_or_secret(
                builder, f"{builder.name}{inside}", inside, content, source, is_secret=looks_secret(file, project)
            )
    elif own and not own.exists() and not own.suffix and not builder.other_owner(f"directory {own}"):
        source.assume(f"a volume on the task's machine, since there is no {origin} yet")
        builder.data.add_volume(path, origin, source)
    elif own and not own.exists() and not own.suffix:
        source.refuse(f"two services share {origin}, which is not there; make it, and it is mounted from the machine")
    else:
        builder.data.add_mount(path, host, source, writable=is_writable)


def _copies(folder: Folder, path: Path, *, is_writable: bool) -> dict[Path, bytes] | None:
    """Return the contents of a file or a small read-only directory, if all are text and none is a program."""
    found = [path] if path.is_file() else [] if is_writable else list(islice(path.rglob("*"), _MOST_COPIED + 1))
    files = [each for each in found if each.is_symlink() or not each.is_dir()]
    if len(found) > _MOST_COPIED or not all(map(_is_plain, files)):
        return None
    copies = {each: folder.bytes(str(each), MAX_TEXT_BYTES) for each in sorted(files)}
    is_text = all(file_text(each) is not None for each in copies.values())
    return copies if is_text and sum(map(len, copies.values())) <= 2 * MAX_TEXT_BYTES else None


def _is_plain(path: Path) -> bool:
    """Return whether a file can be copied. An empty file cannot, because the service presumably writes to it."""
    if path.is_symlink() or not path.is_file():
        return False
    status = path.stat()
    # Some file systems mark every file as executable, so the suffix is checked too.
    is_program = status.st_mode & 0o111 and path.suffix in ("", ".sh", ".py")
    return not is_program and 0 < status.st_size <= MAX_TEXT_BYTES
