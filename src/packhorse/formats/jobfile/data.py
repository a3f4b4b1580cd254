"""Defines the job fields that give a task files, secrets, artifacts and volumes."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from packhorse.formats.schema import json_schema, scalars
from packhorse.formats.schema.scalars import BOOLEAN, TEXT
from packhorse.formats.schema.shapes import Field, Findings, MapOf, Record, Scalar
from packhorse.formats.schema.tree import Node
from packhorse.model.names import JOB_NAME, VARIABLE_NAME
from packhorse.model.parts import SCRATCH, UNCHECKED, Artifact, Container
from packhorse.model.secret import SecretUse


def _path(text: str) -> str:
    path = PurePosixPath("/" + text.lstrip("/") if text.startswith("/") else text)
    if not path.name or ".." in path.parts or ":" in text or not text.isprintable() or len(text.encode()) > 255:
        raise ValueError(f"{text[:60]!r} is not a path under the work directory; write one such as conf/app.ini")
    return str(path)


def _absolute_path(text: str) -> str:
    if not text.startswith("/") or ".." in text.split("/") or ":" in text or not text.isprintable() or len(text) > 1000:
        raise ValueError(f"{text[:60]!r} will not do; write a path from the root, without `:` or `..`")
    return str(PurePosixPath("/", text.lstrip("/")))


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or not text.isprintable() or " " in text:
        raise ValueError("write an http or https URL")
    if parts.password:
        raise ValueError("every viewer of the job would see this password; use a signed URL")
    return text


def _checksum(text: str) -> str:
    if text == UNCHECKED:
        return text
    if not re.fullmatch(r"[0-9a-f]{64}", checksum := text.lower().removeprefix("sha256:")):
        raise ValueError("write the 64 digits that sha256sum prints, or `unchecked` to take whatever the URL gives")
    return checksum


def _review_use(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if not given:
        yield "", "say how the task gets it: {env: NAME} or {file: PATH}"


ABSOLUTE_PATH = Scalar(_absolute_path, str, "a path", json_schema.ABSOLUTE_PATH)

_MOUNTS = "container.mounts"
_PATH = Scalar(_path, str, "a path", {"type": "string"})
_USE = Record(
    SecretUse,
    {
        "env": Field(scalars.name(VARIABLE_NAME), "The environment variable that receives the secret."),
        "file": Field(_PATH, "The path of the file that receives the secret."),
    },
    review=_review_use,
)
_ARTIFACT = Record(
    Artifact,
    {
        "url": Field(
            Scalar(_url, str, "a URL", {"type": "string"}), "The HTTP or HTTPS address to download from.", required=True
        ),
        "sha256": Field(
            Scalar(_checksum, str, "a checksum", {"type": "string"}),
            "The checksum of the download, or `unchecked` to accept any content.",
            required=True,
        ),
        "unpack": Field(
            BOOLEAN,
            "Whether an archive is unpacked.",
            default="`true`, except for `.jar`, `.war`, `.ear`, `.whl` and `.pyz` files",
        ),
    },
    hints={"checksum": "unknown field; did you mean `sha256`?"},
)
DATA_FIELDS = {
    "files": Field(MapOf(_PATH, TEXT, 100, "{app.ini: TEXT}"), "Maps paths to the text of files that each task gets."),
    "secrets": Field(
        MapOf(scalars.name(JOB_NAME), _USE, 100, "{password: {env: PASSWORD}}"),
        "Maps names of the namespace's secrets to the way that each task gets them.",
    ),
    "artifacts": Field(
        MapOf(_PATH, _ARTIFACT, 16, "{app: {url: URL, sha256: SUM}}"),
        "Maps paths to files that are downloaded before a task starts.",
    ),
    "volumes": Field(
        MapOf(scalars.name(JOB_NAME), _PATH, 16, "{data: PATH}"),
        "Maps names to the paths of directories that outlive the task.",
    ),
}


def review_data(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    uses: dict[str, SecretUse] = values.get("secrets", {})
    variables = set(values.get("env", {}))
    for name, use in ((name, use) for name, use in uses.items() if use.env):
        if use.env in variables or (use.env or "").startswith(("PACKHORSE_", "PORT_")):
            yield f"secrets.{name}.env", f"{use.env} is set already; choose another name"
        variables.add(use.env)
    wanted = [(field, path) for field in ("files", "artifacts") for path in values.get(field, {})]
    wanted += [(f"secrets.{name}.file", use.file) for name, use in uses.items() if use.file]
    wanted += [(f"volumes.{name}", path) for name, path in values.get("volumes", {}).items()]
    container: Container = values.get("container", Container())
    wanted += [("container.shared", path) for path in container.shared]
    wanted += [(_MOUNTS, path) for path in container.mounts]
    yield from _review_paths(wanted, in_container="image" in given)
    if values.get("volumes") and values.get("gang"):
        yield "volumes", "a gang moves as one, so its tasks cannot each keep to a machine; remove this, or `gang`"


def _review_paths(wanted: list[tuple[str, str]], *, in_container: bool) -> Findings:
    """Report paths that overlap. Host mounts may nest, so they must come last and are compared only with the rest."""
    paths: list[PurePosixPath] = []
    for field, text in wanted:
        path = PurePosixPath(SCRATCH, text) if in_container else PurePosixPath(text)
        if path.is_absolute() and not in_container:
            yield field, f"{path} is not a path under the work directory, and only a container has others of its own"
        elif PurePosixPath(SCRATCH).is_relative_to(path):
            yield field, f"{path} would hide the task's scratch space; choose another path"
        elif clash := next((each for each in paths if each.is_relative_to(path) or path.is_relative_to(each)), None):
            yield field, f"{path} and {clash} overlap; move one of them"
        if field != _MOUNTS:
            paths.append(path)
