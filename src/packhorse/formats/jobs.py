"""Reads jobs from files and from requests, and writes them back in the same form."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packhorse.formats.job_shape import job_shape
from packhorse.formats.problems import InvalidInputError, Problem, invalid
from packhorse.formats.text import read_text
from packhorse.formats.tree import Node, from_data, from_yaml
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.quantities import MIB

MAX_FILE_BYTES = MIB
MAX_JOBS = 5000

_WRITER = job_shape(())


class FiledJob(NamedTuple):
    spec: JobSpec
    document: dict[str, Any]  # as written: the master fills in the defaults, so they do not depend on the client


def read_job_files(paths: Iterable[str | Path], policies: Collection[str]) -> list[FiledJob]:
    """Every job in the files, or InvalidInputError with every problem in them."""
    jobs: list[FiledJob] = []
    problems: list[Problem] = []
    seen: dict[JobKey, str] = {}
    for path in paths:
        try:
            jobs += _read_file(path, policies, seen)
        except InvalidInputError as error:
            problems += error.in_file(str(path)).problems
    if problems:
        raise InvalidInputError(problems)
    return jobs


def _read_file(path: str | Path, policies: Collection[str], seen: dict[JobKey, str]) -> list[FiledJob]:
    documents, problems = from_yaml(read_text(path, MAX_FILE_BYTES))
    nodes = [node for each in documents for node in (each.value if isinstance(each.value, list) else [each])]
    _check_count(nodes)
    shape, jobs = job_shape(policies), []
    for node in nodes:
        try:
            jobs.append(FiledJob(_once(shape.read(node), node, seen, f"{path}:{node.line}"), node.plain()))
        except InvalidInputError as error:
            problems += error.problems
    if problems:
        raise InvalidInputError(problems)
    return jobs


def read_job_documents(documents: Sequence[object], policies: Collection[str]) -> list[JobSpec]:
    nodes = from_data(documents).value
    if not isinstance(nodes, list):
        raise invalid("expected a list of jobs")
    _check_count(nodes)
    shape, specs, problems = job_shape(policies), [], []
    seen: dict[JobKey, str] = {}
    for position, node in enumerate(nodes):
        try:
            specs.append(_once(shape.read(node), node, seen, f"jobs[{position}]"))
        except InvalidInputError as error:
            problems += error.under(f"jobs[{position}]")
    if problems:
        raise InvalidInputError(problems)
    return specs


def _check_count(nodes: list[Node]) -> None:
    if not nodes:
        raise invalid("there is no job here; the smallest has a name and a command")
    if len(nodes) > MAX_JOBS:
        raise invalid(f"{len(nodes):,} jobs at once is over the limit of {MAX_JOBS:,}; split them")


def _once(spec: JobSpec, node: Node, seen: dict[JobKey, str], place: str) -> JobSpec:
    if spec.key in seen:
        raise InvalidInputError([Problem(f"{spec.key} is already defined at {seen[spec.key]}", node.line, "name")])
    seen[spec.key] = place
    return spec


def write_job(spec: JobSpec) -> dict[str, Any]:
    return _WRITER.write(spec)
