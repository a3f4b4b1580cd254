"""Job files, checked on the client so that problems come with their lines."""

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
    """What some files hold. `jobs` and `secrets` are as `submit` and `plan` take them."""

    jobs: list[dict[str, Any]]
    secrets: list[api.GivenSecret] = field(repr=False)
    notes: list[Problem]  # what was not carried over, assumed or left out, and what the jobs need
    _specs: list[JobSpec] = field(repr=False)

    def filled_in(self) -> list[dict[str, Any]]:
        """The jobs with their defaults."""
        return [write_job(each) for each in self._specs]


def load(
    paths: Iterable[str | Path], policies: Collection[str], options: ImportOptions | None, namespace: str | None
) -> JobFiles:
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


def logged(files: JobFiles) -> JobFiles:
    for each in files.notes:
        log.warning("%s", each)
    return files


def as_documents(jobs: Sequence[Mapping[str, Any]], namespace: str) -> list[dict[str, Any]]:
    """`namespace` is for the jobs that name none."""
    if not all(isinstance(each, Mapping) for each in jobs):
        raise InvalidJobError([Problem("give each job as a mapping, in an argument of its own: submit(*jobs)")])
    return [{**each, "namespace": each.get("namespace") or namespace} for each in jobs]


def import_files(*paths: str | Path, namespace: str | None = None, options: ImportOptions | None = None) -> JobFiles:
    """The jobs in these files and folders, of any format, or InvalidJobError. Needs no cell."""
    return load(paths, Policies(), options, namespace)


def check_files(*paths: str | Path, options: ImportOptions | None = None) -> list[dict[str, Any]]:
    """The jobs of `import_files` with their defaults filled in. Notes are logged as warnings."""
    return logged(import_files(*paths, options=options)).filled_in()
