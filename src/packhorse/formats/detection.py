"""Finds the documents in the files and folders that a user names, and detects each one's format from its content."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from packhorse.formats.foreign.compose import stack
from packhorse.formats.foreign.compose.merging import TAGS
from packhorse.formats.foreign.ecs import definitions
from packhorse.formats.foreign.importing.report import ImportOptions, ImportReport
from packhorse.formats.foreign.kubernetes import manifests
from packhorse.formats.foreign.nomad import jobs as nomad
from packhorse.formats.foreign.nomad.document import read_hcl
from packhorse.formats.foreign.nomad.syntax import is_hcl
from packhorse.formats.jobfile.reading import SUFFIXES, check_count, job_nodes
from packhorse.formats.schema.problems import InvalidInputError, Problem, invalid
from packhorse.formats.schema.tree import Node, from_yaml

MAX_FOLDER_FILES = 1000

Importer = Callable[[Sequence[Node], ImportOptions, ImportReport], None]  # it converts all documents of one format

_IN_YAML: tuple[tuple[Callable[[Node], bool], Importer], ...] = (
    (manifests.is_manifest, manifests.convert),
    (stack.is_stack, stack.convert),
    (definitions.is_definition, definitions.convert),
)
_HCL_SUFFIXES = (".hcl", ".nomad", ".job")
_MAY_HOLD_JOBS = re.compile(r"""\b(kind|services|include|image|command|containerDefinitions|serviceName)["']? *:""")


def files_in(folder: str) -> list[str]:
    """List the files at any depth that may hold jobs, apart from hidden files and links that lead outside.

    The order puts compose.yaml before compose.prod.yaml.
    """

    def walk() -> Iterator[Path]:
        root = Path(folder).resolve()
        for parent, folders, names in os.walk(folder):
            folders[:] = [each for each in folders if not each.startswith(".") and each != "node_modules"]
            paths = (Path(parent, each) for each in names if each.lower().endswith(SUFFIXES) and each[0] != ".")
            yield from (each for each in paths if each.is_file() and each.resolve().is_relative_to(root))

    if not 0 < len(found := list(islice(walk(), MAX_FOLDER_FILES + 1))) <= MAX_FOLDER_FILES:
        raise invalid(f"a folder must hold 1 to {MAX_FOLDER_FILES:,} files that end in {', '.join(SUFFIXES)}")
    return [str(each) for each in sorted(found, key=lambda each: (each.parent, each.stem))]


def documents_in(
    text: str, path: str, options: ImportOptions, *, is_named: bool
) -> tuple[list[tuple[Node, Importer | None]], list[Problem]]:
    """Return each document with its importer, which is None for a Packhorse job, and the file's problems.

    A file that was found in a folder, and not named by the user, may hold no documents.
    """
    if is_hcl(text) or (is_named and path.endswith(_HCL_SUFFIXES)):
        return [(read_hcl(text, path, options), nomad.convert)], []
    if not is_named and (path.endswith(_HCL_SUFFIXES) or not _MAY_HOLD_JOBS.search(text)):
        return [], []
    documents, problems = from_yaml(text, TAGS if re.search("(?m)^services:", text) else ())
    nodes = job_nodes(documents)
    found = [(each, next((convert for knows, convert in _IN_YAML if knows(each)), None)) for each in nodes]
    if not is_named and not any(importer or _looks_like_a_job(each) for each, importer in found):
        return [], []
    check_count(len(found))
    if hints := [Problem(hint, each.line) for each, importer in found if not importer and (hint := _hint(each))]:
        raise InvalidInputError(hints)
    return found, problems


def _looks_like_a_job(node: Node) -> bool:
    return isinstance(node.value, dict) and "name" in node.value and bool({"command", "image"} & node.value.keys())


def _hint(node: Node) -> str:
    """Return advice if the node is in an unsupported relative of a supported format."""
    fields = node.plain() if isinstance(node.value, dict) else {}
    if fields.keys() & {"Job", "TaskGroups"}:
        return "this is the JSON of Nomad's API; give the job's HCL file"
    if fields.keys() & {"AWSTemplateFormatVersion", "Resources"}:
        return "this is CloudFormation; give what `aws ecs describe-task-definition` prints"
    if fields.keys() & {"portMappings", "essential", "logConfiguration"}:
        return 'this is a container of ECS; put the list in {"family": NAME, "containerDefinitions": ...}'
    if fields and all(isinstance(each, dict) and each.keys() & {"image", "build"} for each in fields.values()):
        return "this is Compose's first format; put it all under `services:`"
    return ""
