"""The private work directories of tasks. An assignment's attempts share one, so a retry can pick up from the last."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from packhorse.drivers.places import delete_tree, reachable_directory
from packhorse.drivers.users import User
from packhorse.files import write_private
from packhorse.model.parts import SCRATCH
from packhorse.supervisor.duty import Duty

NOTICES = "/.packhorse"  # inside a container


class Workspace:
    def __init__(self, home: Path, *, other_users: bool) -> None:
        self.root = reachable_directory(home / "work", "/var/tmp" if other_users else None)

    def for_processes(
        self, assignment_id: int, user: User, files: Mapping[str, bytes], links: Mapping[str, Path]
    ) -> Path:
        path = self.root / str(assignment_id)
        if not path.exists():
            with _drafting(path) as draft:
                for name in (*files, *links):
                    (draft / name).parent.mkdir(0o700, parents=True, exist_ok=True)
                for name, content in files.items():
                    write_private(draft / name, content, durable=False)
                made = [*draft.rglob("*"), draft]
                for name, target in links.items():
                    (draft / name).symlink_to(target)
                for each in made:
                    os.chown(each, user.uid, user.gid)
        return path

    def for_containers(self, assignment_id: int, files: Mapping[str, bytes]) -> dict[str, Path]:
        """What to mount where. Parts may run as any user, so all is open to all, inside a directory that is not."""
        path = self.root / str(assignment_id)
        names = {SCRATCH: "scratch", NOTICES: "notices"}
        names |= {name: f"file-{at}" for at, name in enumerate(sorted(files)) if name.startswith("/")}
        if not path.exists():
            with _drafting(path) as draft:
                for each in (SCRATCH, NOTICES):
                    (draft / names[each]).mkdir()
                for name, content in files.items():
                    file = draft / names.get(name, f"scratch/{name}")
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(content)
                for made in draft.rglob("*"):
                    made.chmod(0o777 if made.is_dir() else 0o644)
        return {inside: path / name for inside, name in names.items()}

    def shared(self, assignment_id: int, names: Mapping[str, str]) -> dict[str, Path]:
        """After `for_containers`. They lie beside the scratch directory, where no task can swap one for a link."""
        places = {inside: self.root / f"{assignment_id}/shared-{name}" for inside, name in names.items()}
        for path in places.values():
            if not path.exists():
                with _drafting(path) as draft:
                    draft.chmod(0o777)
        return places

    def directory(self, duty: Duty) -> Path:
        return self.root / str(duty.id)

    def notice_file(self, duty: Duty) -> Path:
        """Where the task cannot write, since it could turn the name into a link to anywhere."""
        return self.root / (f"{duty.id}/notices/notice" if duty.template.image else f"{duty.id}.notice")

    def give_notice(self, duty: Duty, user: User, text: bytes) -> None:
        write_private(path := self.notice_file(duty), text, durable=False)
        if duty.template.image:
            path.chmod(0o644)
        else:
            os.chown(path, user.uid, user.gid)

    def discard(self, duty: Duty) -> None:
        self.notice_file(duty).unlink(missing_ok=True)
        delete_tree(self.directory(duty))

    def close(self) -> None:
        """Leave nothing behind if no task needs it."""
        with contextlib.suppress(OSError):
            self.root.rmdir()


@contextlib.contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """It is filled under another name and given away last, so no task can plant a link in it meanwhile."""
    shutil.rmtree(draft := path.with_suffix(".new"), ignore_errors=True)
    draft.mkdir(0o700)
    yield draft
    draft.rename(path)
