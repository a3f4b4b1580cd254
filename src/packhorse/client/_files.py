"""Job files, checked on the client so that problems come with their lines."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from packhorse.client._errors import InvalidJobError
from packhorse.formats.jobs import FiledJob, read_job_files, write_job
from packhorse.formats.problems import InvalidInputError
from packhorse.plugins import Policies


def read_files(paths: Iterable[str | Path], policies: Collection[str]) -> list[FiledJob]:
    try:
        return read_job_files(paths, policies)
    except InvalidInputError as error:
        raise InvalidJobError(error.problems) from None


def check_files(*paths: str | Path) -> list[dict[str, Any]]:
    """The jobs in these files with their defaults filled in, or InvalidJobError. Needs no cell."""
    return [write_job(job.spec) for job in read_files(paths, Policies())]
