"""Reads the requests of a group's pods, with the same code that reads a manifest's."""

import contextlib
from typing import Any, NamedTuple

import msgspec

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.report import GivenUpError, ImportReport
from packhorse.formats.foreign.kubernetes import quantities
from packhorse.formats.foreign.kubernetes.cluster.nodes import PODS
from packhorse.formats.foreign.kubernetes.pods import programs_of
from packhorse.formats.foreign.kubernetes.resources import GPUS, read_resources
from packhorse.formats.schema.problems import invalid
from packhorse.formats.schema.scalars import SIZE
from packhorse.formats.schema.tree import from_data
from packhorse.model.job import Resources
from packhorse.model.quantities import MIB, WHOLE_GPU_MILLI


class PodRequest(NamedTuple):
    """What each pod of a group requests."""

    resources: Resources
    gpu_make: str  # the resource name under which it asks for GPUs


def read_request(requests_json: bytes) -> PodRequest:
    """Read a pod's requests, or raise InvalidInputError. A missing request counts as zero, as in Kubernetes."""
    spec, report = msgspec.json.decode(requests_json), ImportReport()
    containers = [*spec["initContainers"], *spec["containers"]]
    for number, each in enumerate(containers):
        each["name"] = f"c{number}"
    stated = [side for each in (spec, *containers) for side in (each.get("resources") or {}).values()]
    for side in stated:
        _ignore_tiny_memory(side)
    template = Entry(from_data({"spec": spec}), report)
    builder = JobBuilder("pod", template)
    with contextlib.suppress(GivenUpError):
        builder.programs = programs_of(template)
        read_resources(builder, template["spec"])
    if not (builder.cpu_milli and builder.memory_bytes):
        raise invalid(str(report.refusals[-1]))
    resources = Resources(
        builder.cpu_milli.request,
        builder.memory_bytes.request,
        SIZE.parse(builder.get("resources.disk", "0")),
        gpu_milli=builder.get("resources.gpu", 0) * WHOLE_GPU_MILLI,
        custom=tuple(sorted((builder.get("resources.custom", {}) | {PODS: 1}).items())),
    )
    makes = (name for name in GPUS for side in stated if str(side.get(name, 0)) != "0")
    return PodRequest(resources, next(makes, ""))


def _ignore_tiny_memory(amounts: dict[str, Any]) -> None:
    """Count memory under 1 MiB as zero. A manifest with `memory: 100m` is refused, but this pod already runs."""
    with contextlib.suppress(KeyError, ValueError):
        if quantities.whole(str(amounts["memory"])) < MIB:
            amounts["memory"] = "0"
