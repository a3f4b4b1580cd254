"""Keeps named volumes at `volumes/ID/NAME` in the agent's directory. A volume is deleted only on the master's order."""

import contextlib
import os
from pathlib import Path

import msgspec

from packhorse.drivers.disk.directories import delete_tree, reachable_directory, tree_bytes
from packhorse.drivers.linux.users import User
from packhorse.drivers.sandbox import CannotStartError
from packhorse.files import write_private
from packhorse.model.inventory import VolumeLabel, owner_text
from packhorse.supervisor.local_assignment import LocalAssignment

_OWNER, _MADE = "owner.txt", "made.txt"  # no volume's name has a dot


class Volumes:
    """The volumes on this machine. Each has files that record its owner and the directories that were made in it."""

    def __init__(self, home: Path, *, other_users: bool) -> None:
        self._root = home / "volumes"
        self._other_users = other_users

    def ids(self) -> tuple[int, ...]:
        return tuple(sorted(int(each.name) for each in self._root.glob("*") if each.name.isdecimal()))

    def labels(self) -> tuple[VolumeLabel, ...]:
        """Return the readable labels. They tell a master that has no record of a volume which task owns it."""
        found = []
        for volume in self.ids():
            path = self._root / str(volume)
            with contextlib.suppress(OSError, msgspec.ValidationError):
                owner, names = ((path / name).read_text(errors="replace") for name in (_OWNER, _MADE))
                found.append(msgspec.convert((volume, owner.strip(), names.split()), VolumeLabel))
        return tuple(found)

    def size_bytes(self, volume: int) -> int:
        return tree_bytes(self._root / str(volume))

    def open(self, assignment: LocalAssignment, user: User, *, must_exist: bool) -> dict[str, Path]:
        """Create or check the assignment's volume, and return its directories by the paths that the task uses."""
        template, path = assignment.template, self._root / str(assignment.info.volume)
        owner = f"{assignment.info.volume_owner or owner_text(template.job, assignment.info.task)}\n"
        if not (path / _OWNER).exists():
            if must_exist:
                raise _missing(path)
            reachable_directory(self._root, "/var/lib" if self._other_users else None)
            path.mkdir(exist_ok=True)
            os.chown(path, -1, user.gid)
            path.chmod(0o710)
            write_private(path / _OWNER, owner.encode())
        elif (path / _OWNER).read_text() != owner:  # a master that is restored from a backup reuses ids
            raise CannotStartError(f"{path} holds another task's data; move it away")
        made = set((path / _MADE).read_text().split()) if (path / _MADE).exists() else set()
        for directory in (path / name for name in template.volumes if not (path / name).exists()):
            if directory.name in made:
                raise _missing(directory)
            directory.mkdir()
            os.chown(directory, user.uid, user.gid)
            directory.chmod(0o777 if template.image else 0o700)  # an image may run as anybody
        if not made.issuperset(template.volumes):
            write_private(path / _MADE, "\n".join(sorted(made.union(template.volumes))).encode())
        return {place: (path / name).resolve() for name, place in template.volumes.items()}

    def discard(self, volume: int) -> None:
        delete_tree(self._root / str(volume))


def _missing(path: Path) -> CannotStartError:
    return CannotStartError(
        f"its volume is missing from {path}; restore it, or start afresh with `packhorse volume release`"
    )
