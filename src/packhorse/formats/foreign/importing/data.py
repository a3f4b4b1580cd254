"""Collects the files, secrets, volumes and mounts of a job that is being imported."""

import posixpath
from pathlib import PurePosixPath
from typing import Any

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.names import plain_name, with_hash
from packhorse.formats.foreign.importing.report import HeldSecret
from packhorse.formats.schema.scalars import MAX_TEXT_BYTES
from packhorse.model.secret import MAX_SECRET_BYTES


def file_text(data: bytes) -> str | None:
    """Return the data as text if a job's `files` can hold it, and otherwise None."""
    try:
        return data.decode() if len(data) <= MAX_TEXT_BYTES and b"\0" not in data else None
    except UnicodeDecodeError:
        return None


class TaskData:
    """The files, secrets, volumes, mounts and artifacts of one task.

    All of a task's parts see the same data. Identical requests from two parts are therefore kept once, and different
    requests for one path are refused.
    """

    def __init__(self, namespace: str | None) -> None:
        self._namespace = namespace
        self.files: dict[str, str] = {}
        self.secrets: dict[str, dict[str, str]] = {}
        self.volumes: dict[str, str] = {}
        self.mounts: dict[str, Any] = {}
        self.artifacts: dict[str, dict[str, Any]] = {}
        self.login = ""
        self.held: list[HeldSecret] = []
        self._shared: dict[str, tuple[str, Entry]] = {}
        self._claims: dict[str, object] = {}  # what is at each path, and in each secret variable

    def add_file(self, path: str, text: str, source: Entry) -> None:
        if self._claim(path := posixpath.normpath(path), text, source):
            self.files[path] = text

    def add_mount(self, path: str, host: str, source: Entry, *, writable: bool) -> None:
        if self._claim(path := posixpath.normpath(path), ("mount", host), source):
            self.mounts[path] = host
            source.note("needs: the grant host-mounts, and this path on the machine")
        if writable:
            self.mounts[path] = {"host": host, "writable": True}

    def add_volume(self, path: str, name: str, source: Entry, *, writable: bool = True) -> None:
        _note_if_read_only(source, writable)
        if self._claim(path := posixpath.normpath(path), ("volume", name := plain_name(name)), source):
            if name in self.volumes:
                source.refuse(f"the volume {name} is at {self.volumes[name]} too, and can be in one place; keep one")
            self.volumes[name] = path

    def add_shared(self, path: str, name: str, source: Entry, *, writable: bool = True) -> None:
        _note_if_read_only(source, writable)
        if self._claim(path := posixpath.normpath(path), ("shared", name := plain_name(name)), source):
            self._shared[path] = name, source

    def add_artifact(self, path: str, artifact: dict[str, Any], source: Entry) -> None:
        if self._claim(path, artifact, source):
            self.artifacts[path] = artifact

    def add_secret(
        self, foreign_name: str, value: bytes | None, source: Entry, *, env: str = "", file: str = ""
    ) -> None:
        """Give the task a secret as a variable or a file.

        `foreign_name` is the secret's unique name in the other system, and `value` is None if the imported files do not
        contain it.
        """
        way = "env" if env else "file"
        where = env or posixpath.normpath(file)
        if self._claim(f"${env}" if env else where, ("secret", foreign_name), source):
            name = self._name(foreign_name, source)
            if way in self.secrets.get(name, {}):  # a job can use a secret only once as a variable and once as a file
                name = self._name(f"{foreign_name}/{where}", source)
            if name not in self.secrets:
                self._provide(name, value, source)
            self.secrets.setdefault(name, {})[way] = where

    def add_login(self, foreign_name: str, value: bytes | None, source: Entry) -> None:
        if self.login:
            source.drop(f"a job has one login, {self.login}; put every registry in it, as in Docker's config.json")
            return
        self.login = self._name(foreign_name, source)
        self._provide(self.login, value, source)

    @property
    def paths(self) -> list[str]:
        return [each for each in self._claims if not each.startswith("$")]

    def shared(self) -> dict[str, str]:
        """Return the shared directories.

        Nothing can lie inside a shared directory, so one that overlaps another path is dropped, and each container uses
        its own file system there.
        """
        kept = {}
        for path, (name, source) in self._shared.items():
            others = (each for each in self.paths if each != path)
            if other := next((each for each in others if overlap(path, each)), None):
                source.note(f"not carried over: {path} overlaps {other}, so each container has its own")
            else:
                kept[path] = name
        return kept

    def _name(self, foreign_name: str, source: Entry) -> str:
        name = plain_name(foreign_name)
        return (
            name
            if source.report.owner("secret", name, asking=foreign_name) == foreign_name
            else with_hash(name, foreign_name)
        )

    def _provide(self, name: str, value: bytes | None, source: Entry) -> None:
        command = f"`packhorse secret set {name}{f' -n {self._namespace}' if self._namespace else ''}`"
        if value is None:
            source.note(f"needs: the secret {name}; make it with {command}")
        elif len(value) > MAX_SECRET_BYTES:
            source.refuse(f"the secret {name} is over the limit of {MAX_SECRET_BYTES:,} bytes; split it")
        else:
            self.held.append(HeldSecret(self._namespace, name, value))
            source.note(f"needs: the secret {name}; `run` of these files stores it, or make it with {command}")

    def _claim(self, place: str, content: object, source: Entry) -> bool:
        """Record what is at a path or in a variable, and return whether it is new. A conflict is refused."""
        if place not in self._claims:
            self._claims[place] = content
            return True
        if self._claims[place] != content:
            source.refuse(f"{place} is given twice, differently, and a task's parts all see the same; rename one")
        return False


def _note_if_read_only(source: Entry, writable: bool) -> None:
    if not writable:
        source.note("not carried over: it can be written to, as only a host mount can be read-only")


def refuse_volume(kind: str, source: Entry) -> None:
    source.refuse(
        f"Packhorse has no volumes of the type {kind}; mount it on the machines and bind it, or use a local one"
    )


def overlap(one: str, other: str) -> bool:
    return PurePosixPath(one).is_relative_to(other) or PurePosixPath(other).is_relative_to(one)
