"""Converts a service's secrets and configs, and decides whether a copied file becomes a secret."""

import os
import posixpath
import re
from pathlib import Path

from packhorse.formats.foreign.compose.project import Project
from packhorse.formats.foreign.importing.data import file_text
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.model.secret import MAX_SECRET_BYTES

_SENSITIVE = re.compile(r"(?i)(^|/)\.|\.env$|pass|secret|credential|token|key|acme")  # in a file's path


def read_configs(builder: JobBuilder, service: Entry, project: Project) -> None:
    for secret in service["secrets"]:
        name, path, value = _resolve(secret, project, "/run/secrets")
        builder.data.add_secret(name, value, secret, file=path)
    for config in service["configs"]:
        name, path, value = _resolve(config, project, "/")
        file = project.root["configs"][config.text() if config.is_text else config["source"].text()]["file"]
        origin = file.parsed(project.folder_of(file).find, None) if value is not None else None
        add_file_or_secret(
            builder, name, path, value, config, is_secret=origin is not None and looks_secret(origin, project)
        )


def add_file_or_secret(
    builder: JobBuilder, name: str, path: str, value: bytes | None, source: Entry, *, is_secret: bool
) -> None:
    """Give the task a file. It becomes a secret if it is sensitive, is not text, or has no known content."""
    text = None if value is None or is_secret else file_text(value)
    if text is None or "PRIVATE KEY" in text:
        builder.data.add_secret(name, value, source, file=path)
    else:
        builder.data.add_file(path, text, source)


def looks_secret(path: Path, project: Project) -> bool:
    declared = (each["file"] for each in project.root["secrets"].fields() if each["file"])
    is_declared = any(each.parsed(project.folder_of(each).find, None) == path for each in declared)
    return is_declared or _SENSITIVE.search(os.path.relpath(path, project.folder_of(project.root).here)) is not None


def _resolve(source: Entry, project: Project, directory: str) -> tuple[str, str, bytes | None]:
    """Return a secret's or config's name, its path in the container, and its content if that is available."""
    name = (source if source.is_text else source["source"]).required()
    path = posixpath.join(directory, name if source.is_text else source["target"].text(name))
    if not (found := project.root[source.key][name]).is_given:
        source.give_up(f"{name} is not defined; add it under the file's `{source.key}`")
    if found["external"]:
        found.skip("external")
        return found["name"].text(name), path, None
    if found["environment"]:
        value = project.variables_of(found).get(variable := found["environment"].text())
        if value is None and source.key == "configs":
            found["environment"].give_up(f"the variable {variable} is not set; give --var {variable}=VALUE")
        return name, path, None if value is None else os.fsencode(value)
    if found["content"].is_given:
        return name, path, found["content"].text().encode()
    folder, file = project.folder_of(found["file"]), found["file"].required()
    if not folder.has(file) or (source.key == "secrets" and not found["file"].parsed(folder.find, None)):
        found["file"].assume(f"it comes from a secret, since this file's folder has no {file}")
        return name, path, None
    return name, path, found["file"].parsed(lambda text: folder.bytes(text, MAX_SECRET_BYTES), None)
