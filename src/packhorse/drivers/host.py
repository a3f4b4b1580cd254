"""What the drivers have to work with."""

import errno
import hashlib
import socket
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packhorse.drivers.artifacts import Artifacts
from packhorse.drivers.cgroups import Cgroup
from packhorse.drivers.faults import Faults
from packhorse.drivers.logs import part_directory
from packhorse.drivers.sandbox import CannotStartError
from packhorse.drivers.stock import AssetCache
from packhorse.drivers.users import TaskUsers, User
from packhorse.drivers.volumes import Volumes
from packhorse.drivers.workspace import Workspace
from packhorse.model.parts import MAIN
from packhorse.supervisor.duty import LocalAssignment

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Host:
    machine: str
    address: str
    records: Path  # holds a directory for each assignment, out of the tasks' reach
    workspace: Workspace
    users: TaskUsers
    cgroups: Cgroup | None
    path: str = DEFAULT_PATH

    @cached_property
    def mark(self) -> str:
        """Tells this agent's processes, groups and containers from those of another on the same machine."""
        return "packhorse-" + hashlib.sha256(bytes(self.records)).hexdigest()[:8]

    @property
    def table(self) -> str:
        """Its name in nftables."""
        return self.mark.replace("-", "_")

    @cached_property
    def faults(self) -> Faults:
        return Faults()

    @cached_property
    def stock(self) -> AssetCache:
        return AssetCache(self.records.with_name("stock.json"))

    @cached_property
    def artifacts(self) -> Artifacts:
        return Artifacts(self.workspace.root / "artifacts", self.stock, self.users)

    @cached_property
    def volumes(self) -> Volumes:
        return Volumes(self.records.parent, other_users=self.users.can_switch)

    def user(self, duty: LocalAssignment) -> User:
        return self.users.of(duty.template.job.namespace)

    def attempt_name(self, duty: LocalAssignment) -> str:
        return f"{self.mark}-{duty.id}-{duty.progress.attempt}"

    def directory(self, duty: LocalAssignment, part: str = MAIN) -> Path:
        return part_directory(self.records / str(duty.id), part)

    def volumes_of(self, duty: LocalAssignment) -> dict[str, Path]:
        """By the path that the task knows."""
        if duty.slot.volume is None:
            return {}
        made = self.directory(duty) / "volume"
        found = self.volumes.open(duty, self.user(duty), must_exist=duty.slot.volume_made or made.exists())
        made.touch()
        self.stock.changed.set()
        return found


def check_ports_are_free(duty: LocalAssignment) -> None:
    for port in duty.slot.ports:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("", port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    detail = f"port {port} is in use by a program outside the cell"
                    raise CannotStartError(detail, displaced=True) from None
