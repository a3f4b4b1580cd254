"""Groups Compose files into projects."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.report import ImportReport
from packhorse.formats.schema.tree import Node


def projects_of(documents: Sequence[Node], report: ImportReport) -> list[list[Node]]:
    """Return each project as its base file, followed by the files that are merged over it.

    Among files found in a folder, only the `.override` file is merged, as in Compose.
    """
    projects: list[list[Node]] = []
    for document in documents:
        entry, is_named = Entry(document, report), document.file not in report.found_files
        beside = [files for files in projects if _folder(files[0]) == _folder(document)]
        namesakes = [files for files in beside if Path(document.file).stem.startswith(f"{Path(files[0].file).stem}.")]
        files = next(
            iter(namesakes or [files for files in beside if _amends(document, files[0], is_named=is_named)]), None
        )
        if files is None:
            projects.append([document])
        elif is_named or Path(document.file).stem.endswith(".override"):
            files.append(document)
            entry.assume(f"this is laid over {files[0].file}, as with `docker compose -f`")
        else:
            entry.note(f"skipped: it is a variant of {files[0].file}; to use it, name the two files")
    for first, *rest in projects:
        path = Path(first.file)
        if not rest and path.suffix and (override := path.with_stem(f"{path.stem}.override")).exists():
            Entry(first, report).note(f"not carried over: {override}; to use it, name it too")
    return projects


def _folder(document: Node) -> Path:
    return Path(document.file).absolute().parent


def _amends(document: Node, base: Node, *, is_named: bool) -> bool:
    """Return whether `document` looks like changes to `base`, and not like a project of its own."""
    services = _services(document)
    is_incomplete = any(not {"image", "build", "extends"} & set(each or ()) for each in services.values())
    return is_incomplete or (is_named and services.keys() <= _services(base).keys())


def _services(document: Node) -> dict[str, Any]:
    services = document.plain().get("services", {})
    return {name: each if isinstance(each, dict) else None for name, each in services.items()}
