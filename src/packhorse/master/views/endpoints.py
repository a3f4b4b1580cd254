"""Lists where a job can be reached: its healthy tasks. A task leaves the list in the commit that tells it to stop."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.master.encoding import to_json
from packhorse.model.attempt import Assignment
from packhorse.model.viewer import Viewer
from packhorse.wire import api


class Serving(NamedTuple):
    """A healthy assignment, with its address and its ports by name."""

    assignment: Assignment
    address: str
    ports: dict[str, int]

    def target(self, port: str) -> str:
        return f"[{self.address}]:{self.ports[port]}" if ":" in self.address else f"{self.address}:{self.ports[port]}"


def _reported_healthy(assignments: Iterable[Assignment]) -> list[Assignment]:
    return [each for each in assignments if each.progress.healthy and each.active]


def _healthy(cell: Cell, job: JobState) -> list[Assignment]:
    """Return the assignments that were healthy when last heard of, and have not been given up."""
    found = _reported_healthy(job.assignments.values())
    all_are_ready = cell.columns.ready.take(job.rows_of(job.specs, set())).all()
    return found if all_are_ready else [each for each in found if not cell.out_of_reach(each)]


def _split(cell: Cell, job: JobState) -> tuple[list[Assignment], list[Assignment]]:
    responsive, silent = list[Assignment](), list[Assignment]()
    for each in _healthy(cell, job):
        (silent if cell.machines[each.machine].unresponsive else responsive).append(each)
    return (responsive, silent) if responsive else (silent, [])


def _located(cell: Cell, job: JobState, assignments: list[Assignment]) -> list[Serving]:
    names = {version: sorted(spec.ports) for version, spec in job.specs.items()}
    return [
        Serving(
            each,
            cell.machines[each.machine].spec.address or each.machine,
            dict(zip(names[each.version], each.ports, strict=True)),
        )
        for each in sorted(assignments, key=attrgetter("task", "id"))
    ]


def healthy(cell: Cell, job: JobState) -> list[Serving]:
    return _located(cell, job, _healthy(cell, job))


def split_by_response(cell: Cell, job: JobState) -> tuple[list[Serving], list[Serving]]:
    """Return the healthy assignments that clients should be sent to, and the rest, whose machines are unresponsive.

    If all the machines are unresponsive, clients get them all, since only their agents may be away.
    """
    responsive, silent = _split(cell, job)
    return _located(cell, job, responsive), _located(cell, job, silent)


def serving(cell: Cell, job: JobState) -> list[Serving]:
    return _located(cell, job, _split(cell, job)[0])


def serving_by_version(cell: Cell, job: JobState) -> Counter[int]:
    """Count what `serving` returns. Each page of a job's status has these counts, so they come from a tally."""

    def of_task(task: int) -> tuple[tuple[int, bool], ...]:
        reached = (each for each in _reported_healthy(job.of_task(task)) if not cell.out_of_reach(each))
        return tuple((each.version, cell.machines[each.machine].unresponsive) for each in reached)

    terms = job.job.version  # The old versions would otherwise pile up among the values.
    tally = job.tally("serving", terms, tuple[tuple[int, bool], ...](), end=0)
    tally.update(of_task)
    responsive, silent = Counter[int](), Counter[int]()
    for value, tasks in tally.counts():
        for version, is_silent in value:
            (silent if is_silent else responsive)[version] += tasks
    return responsive or silent


def serving_stamp(job: JobState) -> object:
    """Return a value that changes whenever the result of `serving` may have changed."""
    return job, job.job.version, job.changes


def endpoints_of(cell: Cell, job: JobState, viewer: Viewer, *, with_unresponsive: bool = False) -> api.Endpoints:
    found = [
        api.Endpoint(
            task=assignment.task,
            version=assignment.version,
            machine=viewer.field(assignment.machine),
            zone=cell.machines[assignment.machine].spec.zone,
            address=viewer.address(address, assignment.machine),
            ports=ports,
        )
        for assignment, address, ports in (healthy if with_unresponsive else serving)(cell, job)
    ]
    tag = hashlib.sha256(to_json(found)).hexdigest()[:16]
    return api.Endpoints(name=job.key.name, namespace=job.key.namespace, tag=tag, endpoints=found)


def for_prometheus(job: api.Endpoints, port: str | None) -> list[dict[str, Any]]:
    """Convert endpoints to the format of Prometheus's HTTP service discovery."""
    return [
        {
            "targets": [endpoint.target(name)],
            "labels": {
                "__meta_packhorse_namespace": job.namespace,
                "__meta_packhorse_job": job.name,
                "__meta_packhorse_task": str(endpoint.task),
                "__meta_packhorse_version": str(endpoint.version),
                "__meta_packhorse_machine": str(endpoint.machine),
                "__meta_packhorse_zone": endpoint.zone,
                "__meta_packhorse_port": name,
            },
        }
        for endpoint in job.endpoints
        for name in endpoint.ports
        if port in (None, name)
    ]
