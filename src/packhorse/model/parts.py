"""What a task is made of: its programs, what they are given, and how they are contained."""

import hashlib
import re
from enum import StrEnum
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Struct, field

from packhorse.model.health import Check
from packhorse.model.marks import Mark

MAIN = "main"
SCRATCH = "/scratch"  # the work directory, inside a container
MAX_SIDE_PARTS = 8  # each of init steps and sidecars
UNCHECKED = "unchecked"  # in place of an artifact's checksum
BY_URL = "url-"  # how the identity of such an artifact begins
_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh"}
_PACKAGES = (".jar", ".war", ".ear", ".whl", ".pyz")

Command = tuple[str, ...] | str  # a string is for the shell


def script_position(command: tuple[str, ...]) -> int | None:
    """A shell expands its own script. Doing it for it would turn the value of a variable into code."""
    shell = next((at for at, word in enumerate(command) if word.rpartition("/")[2] in _SHELLS), len(command))
    flags = (at for at in range(shell + 1, len(command)) if re.fullmatch(r"-[a-z]*c[a-z]*", command[at]))
    return next((at + 1 for at in flags), None)


class PartRole(StrEnum):
    INIT = "init"  # it must succeed before the next part starts
    SIDECAR = "sidecar"  # it runs until the main part has ended
    MAIN = "main"


class Part(Struct, frozen=True, omit_defaults=True):
    name: str
    role: PartRole
    image: str | None = None
    command: Annotated[Command, Mark.SECRET] = ()
    args: Annotated[tuple[str, ...], Mark.SECRET] = ()
    env: Annotated[dict[str, str], Mark.SECRET] = field(default_factory=dict)
    user: str | None = None
    ready: Check | None = None  # a sidecar's, which the next part waits for
    early: bool = False  # a sidecar that starts before the init steps

    @property
    def title(self) -> str:
        return {PartRole.INIT: "its init step ", PartRole.SIDECAR: "its sidecar "}.get(
            self.role, "the part "
        ) + self.name


class Mount(Struct, frozen=True):
    host: str
    writable: bool = False


class Network(StrEnum):
    OWN = "own"
    HOST = "host"


class Container(Struct, frozen=True):
    user: str | None = None
    workdir: str | None = None
    login: str | None = None  # a secret's name
    runtime: str | None = None
    network: Network = Network.OWN
    privileged: bool = False
    mounts: dict[str, Mount] = field(default_factory=dict)  # by the path inside
    shared: dict[str, str] = field(default_factory=dict)  # path inside: the name of a directory of the task's own
    image_defaults: bool = False  # a command gets the user and the directory that the image's entrypoint would


class Artifact(Struct, frozen=True):
    url: Annotated[str, Mark.SECRET]
    sha256: str
    unpack: bool | None = None

    @property
    def unpacks(self) -> bool:
        """If it is an archive. Some zip files are meant to be used as they are."""
        is_package = urlsplit(self.url).path.lower().endswith(_PACKAGES)
        return not is_package if self.unpack is None else self.unpack

    @property
    def identity(self) -> str:
        """What it is cached by: its checksum, or else a hash of its URL."""
        return BY_URL + hashlib.sha256(self.url.encode()).hexdigest() if self.sha256 == UNCHECKED else self.sha256

    def cache_name(self, namespace: str) -> str:
        """Namespaces share no artifact: knowing a checksum must not be enough to get the file."""
        return f"{namespace}/{self.identity}" + ("" if self.unpacks else ".whole")
