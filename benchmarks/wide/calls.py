"""The calls that rows of several topics make."""

from collections.abc import Sequence

from benchmarks.wide.cell import Cell
from benchmarks.wide.interfaces import Call, post
from benchmarks.workloads import Document


def job_path(name: str, tail: str = "") -> str:
    return f"/v1/jobs/default/{name}{tail}"


def submit(cell: Cell, jobs: Sequence[Document], *, again: bool = False) -> Call:
    return Call(
        ["run", *cell.job_files(jobs), *(["--again"] if again else [])],
        lambda sdk: sdk.submit(*jobs, again=again),
        post("/v1/jobs", {"jobs": jobs, "again": again}),
    )


def stop(name: str) -> Call:
    return Call(["stop", name], lambda sdk: sdk.stop(name), post(job_path(name, "/stop")))
