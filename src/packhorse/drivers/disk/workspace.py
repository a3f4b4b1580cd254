"""Manages the private work directories of tasks."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from packhorse.drivers.disk.directories import delete_tree, reachable_directory
from packhorse.drivers.disk.secret_files import FileAccess, replace_file
from packhorse.drivers.linux.users import User
from packhorse.files import write_private
from packhorse.model.parts import SCRATCH
from packhorse.supervisor.environment import files
from packhorse.supervisor.local_assignment import LocalAssignment

NOTICES = "/.packhorse"  # inside a container


class Workspace:
    """The directory that holds a work directory for each assignment.

    All attempts of an assignment share its work directory, so a retry can resume from what the last attempt left.
    """

    def __init__(self, home: Path, *, other_users: bool) -> None:
        self.root = home / "work"
        self._lock = contextlib.ExitStack()
        with contextlib.suppress(OSError):  # the agent starts on a full disk too, and says that it is full
            self.root = reachable_directory(self.root, "/var/tmp" if other_users else None)
            if (home / "work").is_symlink():  # systemd deletes old files in /var/tmp, but none in a locked directory
                self._lock.callback(os.close, descriptor := os.open(self.root, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def for_processes(self, assignment: LocalAssignment, user: User, links: Mapping[str, Path]) -> None:
        """Prepare the work directory for an attempt. If it exists already, only its secret files are rewritten."""
        path, contents = self.directory(assignment), files(assignment.template)
        if path.exists():
            for name in _secret_paths(assignment) & contents.keys():
                replace_file(path, name, contents[name], FileAccess(0o600, 0o700, user.uid, user.gid))
            return
        with _drafting(path) as draft:
            for name in (*contents, *links):
                (draft / name).parent.mkdir(0o700, parents=True, exist_ok=True)
            for name, content in contents.items():
                write_private(draft / name, content, durable=False)
            made = [*draft.rglob("*"), draft]
            for name, target in links.items():
                (draft / name).symlink_to(target)
            for each in made:
                os.chown(each, user.uid, user.gid)

    def for_containers(self, assignment: LocalAssignment, *, new_attempt: bool) -> dict[str, Path]:
        """Prepare the work directory, and return the paths to mount, by their paths inside the container.

        Parts may run as any user, so the mounted paths are open to all users. Their parent directory is private.
        """
        path, contents = self.directory(assignment), files(assignment.template)
        names = {SCRATCH: "scratch", NOTICES: "notices"}
        names |= {name: f"file-{at}" for at, name in enumerate(sorted(contents)) if name.startswith("/")}
        if not path.exists():
            with _drafting(path) as draft:
                for each in (SCRATCH, NOTICES):
                    (draft / names[each]).mkdir()
                for name, content in contents.items():
                    file = draft / names.get(name, f"scratch/{name}")
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(content)
                for made in draft.rglob("*"):
                    made.chmod(0o777 if made.is_dir() else 0o644)
        elif new_attempt:
            for name in _secret_paths(assignment) & contents.keys():
                replace_file(path, names.get(name, f"scratch/{name}"), contents[name], FileAccess(0o644, 0o777))
        return {inside: path / name for inside, name in names.items()}

    def assignments(self) -> set[int]:
        """Return the ids of the assignments that have a work directory."""
        return {int(each.name) for each in self.root.glob("*") if each.name.isdecimal()}

    def is_for_containers(self, assignment_id: int) -> bool:
        return all((self.root / f"{assignment_id}/{name}").exists() for name in ("scratch", "notices"))

    def shared(self, assignment_id: int, names: Mapping[str, str]) -> dict[str, Path]:
        """Create the directories that the parts share, and return them by mount point. Call `for_containers` first.

        They are beside the scratch directory and not inside it, so a task cannot swap one for a link.
        """
        places = {inside: self.root / f"{assignment_id}/shared-{name}" for inside, name in names.items()}
        for path in places.values():
            if not path.exists():
                with _drafting(path) as draft:
                    draft.chmod(0o777)
        return places

    def directory(self, assignment: LocalAssignment) -> Path:
        return self.root / str(assignment.id)

    def notice_file(self, assignment: LocalAssignment) -> Path:
        """Return the path of the eviction notice. The task cannot write there, or it could plant a link to any file."""
        return self.root / (
            f"{assignment.id}/notices/notice" if assignment.template.image else f"{assignment.id}.notice"
        )

    def give_notice(self, assignment: LocalAssignment, user: User, text: bytes) -> None:
        write_private(path := self.notice_file(assignment), text, durable=False)
        if assignment.template.image:
            path.chmod(0o644)
        else:
            os.chown(path, user.uid, user.gid)

    def discard(self, assignment: LocalAssignment) -> None:
        self.discard_assignment(assignment.id)

    def discard_assignment(self, assignment_id: int) -> None:
        with contextlib.suppress(OSError):
            (self.root / f"{assignment_id}.notice").unlink()
        for name in (f"{assignment_id}.new", str(assignment_id)):
            delete_tree(self.root / name)

    def close(self) -> None:
        """Release the lock, and remove the root directory if it is empty."""
        self._lock.close()
        with contextlib.suppress(OSError):
            self.root.rmdir()


def _secret_paths(assignment: LocalAssignment) -> set[str]:
    return {use.file for use in assignment.template.secrets.values() if use.file}


@contextlib.contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """Build a directory under a temporary name and rename it last, so that no task can plant a link in it meanwhile."""
    shutil.rmtree(draft := path.with_suffix(".new"), ignore_errors=True)
    draft.mkdir(0o700)
    yield draft
    draft.rename(path)
