"""Reads jobs from requests, and writes them back in the same form."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from packhorse.formats.jobfile.job import job_shape
from packhorse.formats.schema.json_schema import Schema
from packhorse.formats.schema.problems import InvalidInputError, Problem, invalid
from packhorse.formats.schema.tree import Node, from_data, from_yaml
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.quantities import MIB

MAX_FILE_BYTES = MIB
MAX_JOBS = 5000
SUFFIXES = (".yaml", ".yml", ".json", ".hcl", ".nomad", ".job")  # of the files that may hold jobs, in any format

_FOREIGN = {"apiVersion", "services", "containerDefinitions", "taskDefinition"}
_WRITER = job_shape(())


def read_job_documents(documents: Sequence[object], policies: Collection[str]) -> list[JobSpec]:
    return list(filter(None, read_each_job(documents, policies)))


def read_each_job(documents: Sequence[object], policies: Collection[str]) -> Iterator[JobSpec | None]:
    """Yield each job, or None for one that has problems. Those are all raised at the end."""
    nodes = from_data(documents).value
    if not isinstance(nodes, list):
        raise invalid("expected a list of jobs")
    check_count(len(nodes))
    shape, problems = job_shape(policies), []
    seen: dict[JobKey, str] = {}
    for position, node in enumerate(nodes):
        try:
            yield check_unique(shape.read(node), node, seen, f"jobs[{position}]")
        except InvalidInputError as error:
            problems += error.under(f"jobs[{position}]")
            yield None
    if problems:
        raise InvalidInputError(problems)


def job_nodes(documents: list[Node]) -> list[Node]:
    """Return the node of each job. A document is either a job or a list of jobs."""
    return [node for each in documents for node in (each.value if isinstance(each.value, list) else [each])]


def read_job_text(text: str, policies: Collection[str]) -> list[dict[str, Any]]:
    """Validate the text of a job file, and return its jobs as written.

    Other systems' formats are refused, because they may refer to files and variables that only the client has.
    """
    documents, problems = from_yaml(text)
    check_count(len(nodes := job_nodes(documents)))
    if any(isinstance(each.value, dict) and each.value.keys() & _FOREIGN for each in nodes):
        raise invalid("this is another system's file; give what `packhorse import` prints for it")
    shape, seen = job_shape(policies), dict[JobKey, str]()
    for node in nodes:
        try:
            check_unique(shape.read(node), node, seen, f"line {node.line}")
        except InvalidInputError as error:
            problems += error.problems
    if problems:
        raise InvalidInputError(problems).in_file("")
    return [each.plain() for each in nodes]


def check_count(jobs: int) -> None:
    if not jobs:
        raise invalid("there is no job here; the smallest has a name and a command")
    if jobs > MAX_JOBS:
        raise invalid(f"{jobs:,} jobs at once is over the limit of {MAX_JOBS:,}; split them")


def check_unique(spec: JobSpec, node: Node, seen: dict[JobKey, str], place: str) -> JobSpec:
    """Return `spec`, after checking that no earlier job in `seen` has the same name and namespace."""
    if spec.key in seen:
        raise InvalidInputError([Problem(f"{spec.key} is already defined at {seen[spec.key]}", node.line, "name")])
    seen[spec.key] = place
    return spec


def write_job(spec: JobSpec) -> dict[str, Any]:
    return _WRITER.write(spec)


def job_file_schema() -> Schema:
    """Return the JSON Schema for editors, in draft 7 because they all read it.

    It leaves the rules that span fields to `packhorse check`.
    """
    job = {"$ref": "#/definitions/job"}
    runs = [{"required": [name], "properties": {name: {"not": {"type": "null"}}}} for name in ("command", "image")]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Packhorse job file",
        "anyOf": [job, {"type": "array", "items": job, "maxItems": MAX_JOBS}, {"type": "null"}],
        "definitions": {"job": _WRITER.schema() | {"anyOf": runs}},
    }


def in_order(document: dict[str, Any]) -> dict[str, Any]:
    """Return the job with its fields in the usual order."""
    return {name: document[name] for name in _WRITER.fields if name in document} | document
