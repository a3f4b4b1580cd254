"""Reads and validates job files on the client, so that each problem is reported with its file and line."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packhorse.client._errors import InvalidJobError
from packhorse.formats.foreign.importing.report import ImportOptions
from packhorse.formats.jobfile.reading import in_order, write_job
from packhorse.formats.schema.problems import InvalidInputError, Problem
from packhorse.model.job import DEFAULT_NAMESPACE, JobSpec
from packhorse.plugins import Policies
from packhorse.wire import api

log = logging.getLogger("packhorse.client")


@dataclass(frozen=True)
class JobFiles:
    """The contents of some job files, ready to pass to `Client.submit` or `Client.plan`.

    `jobs` and `secrets` have the form that those methods take. `notes` says what an import did not convert, what it
    assumed or left out, and what the jobs need.
    """

    jobs: list[dict[str, Any]]
    secrets: list[api.GivenSecret] = field(repr=False)
    notes: list[Problem]
    _specs: list[JobSpec] = field(repr=False)

    def filled_in(self) -> list[dict[str, Any]]:
        """Return the jobs with every default written out."""
        return [write_job(each) for each in self._specs]


def load(
    paths: Iterable[str | Path], policies: Collection[str], options: ImportOptions | None, namespace: str | None
) -> JobFiles:
    """Read files whose jobs may name any of `policies`, or raise InvalidJobError."""
    from packhorse.formats.sources import read_sources  # most commands read no file, and should start fast

    try:
        jobs, secrets, notes = read_sources(paths, policies, options or ImportOptions())
    except InvalidInputError as error:
        raise InvalidJobError(error.problems) from None
    documents = [each.document for each in jobs]
    return JobFiles(
        [in_order(each) for each in as_documents(documents, namespace)] if namespace else documents,
        [api.GivenSecret(each.namespace or namespace or DEFAULT_NAMESPACE, each.name, each.value) for each in secrets],
        notes,
        [each.spec for each in jobs],
    )


def log_notes(files: JobFiles) -> JobFiles:
    """Log each import note as a warning, and return `files`."""
    for note in files.notes:
        log.warning("%s", note)
    return files


def as_documents(jobs: Sequence[Mapping[str, Any]], namespace: str) -> list[dict[str, Any]]:
    """Copy the jobs, and set `namespace` on each job that names none."""
    if not all(isinstance(each, Mapping) for each in jobs):
        raise InvalidJobError([Problem("give each job as a mapping, in an argument of its own: submit(*jobs)")])
    return [{**each, "namespace": each.get("namespace") or namespace} for each in jobs]


def import_files(*paths: str | Path, namespace: str | None = None, options: ImportOptions | None = None) -> JobFiles:
    """Return the jobs, secrets and import notes in these files and folders, without contacting a cell.

    The files may be job files, or files of Kubernetes, Compose, Nomad or ECS. `namespace` applies to the jobs that name
    none. Raises InvalidJobError if a file has a problem.
    """
    return load(paths, Policies(), options, namespace)


def check_files(*paths: str | Path, options: ImportOptions | None = None) -> list[dict[str, Any]]:
    """Validate files as `import_files` does, and return their jobs with every default written out.

    Import notes are logged as warnings.
    """
    return log_notes(import_files(*paths, options=options)).filled_in()
