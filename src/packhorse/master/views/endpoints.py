"""Where a job can be reached: its healthy tasks. A task leaves this list in the commit that tells it to stop."""

import hashlib
from collections.abc import Iterator
from typing import Any

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.master.encoding import to_json
from packhorse.model.attempt import Assignment
from packhorse.wire import api


def serving(cell: Cell, job: JobState) -> Iterator[tuple[Assignment, str, dict[str, int]]]:
    """Each with its address and ports. A machine that is only unreachable keeps its own: the master may be cut off."""
    for each in sorted(job.live(), key=lambda each: (each.task, each.id)):
        machine = cell.machines[each.machine]
        if each.active and each.progress.healthy and not cell.out_of_reach(each):
            ports = dict(zip(sorted(job.specs[each.version].ports), each.ports, strict=True))
            yield each, machine.spec.address or machine.name, ports


def serving_stamp(cell: Cell, job: JobState) -> object:
    """While this stays the same, so does what `serving` gives."""
    return job, job.job.version, job.changes, cell.columns.derived_from_state.generation


def endpoints_of(cell: Cell, job: JobState) -> api.Endpoints:
    found = [
        api.Endpoint(
            task=each.task,
            version=each.version,
            machine=each.machine,
            zone=cell.machines[each.machine].spec.zone,
            address=address,
            ports=ports,
        )
        for each, address, ports in serving(cell, job)
    ]
    tag = hashlib.sha256(to_json(found)).hexdigest()[:16]
    return api.Endpoints(name=job.key.name, namespace=job.key.namespace, tag=tag, endpoints=found)


def for_prometheus(jobs: list[api.Endpoints], port: str | None) -> list[dict[str, Any]]:
    """As its HTTP service discovery wants them."""
    return [
        {
            "targets": [each.target(name)],
            "labels": {
                f"__meta_packhorse_{label}": str(value)
                for label, value in {
                    "namespace": job.namespace,
                    "job": job.name,
                    "task": each.task,
                    "version": each.version,
                    "machine": each.machine,
                    "zone": each.zone,
                    "port": name,
                }.items()
            },
        }
        for job in jobs
        for each in job.endpoints
        for name in each.ports
        if port in (None, name)
    ]


def for_traefik(jobs: list[api.Endpoints], port: str, domain: str | None) -> dict[str, Any]:
    """As its HTTP provider wants them. Jobs have no say in the rules, so none can take another's traffic."""
    services = {
        f"{job.name}.{job.namespace}": {"loadBalancer": {"servers": servers}}
        for job in jobs
        if (servers := [{"url": f"http://{each.target(port)}"} for each in job.endpoints if port in each.ports])
    }
    routers = {name: {"rule": f"Host(`{name}.{domain}`)", "service": name} for name in services if domain}
    # It refuses an empty section.
    sections = {name: section for name, section in (("routers", routers), ("services", services)) if section}
    return {"http": sections} if sections else {}
