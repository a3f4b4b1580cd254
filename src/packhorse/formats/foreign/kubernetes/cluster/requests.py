"""What a group's pods ask for, read as a manifest's would be."""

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
    resources: Resources
    gpu_make: str  # the name under which it asks for GPUs


def read_request(asks: bytes) -> PodRequest:
    """A request that is missing is nothing, as it is to Kubernetes. Raises InvalidInputError."""
    spec, report = msgspec.json.decode(asks), ImportReport()
    containers = [*spec["initContainers"], *spec["containers"]]
    for number, each in enumerate(containers):
        each["name"] = f"c{number}"
    stated = [side for each in (spec, *containers) for side in (each.get("resources") or {}).values()]
    for side in stated:
        _drop_slip(side)
    template = Entry(from_data({"spec": spec}), report)
    draft = JobBuilder("pod", template)
    with contextlib.suppress(GivenUpError):
        draft.programs = programs_of(template)
        read_resources(draft, template["spec"])
    if not (draft.cpu_milli and draft.memory_bytes):
        raise invalid(str(report.refusals[-1]))
    resources = Resources(
        draft.cpu_milli.request,
        draft.memory_bytes.request,
        SIZE.parse(draft.get("resources.disk", "0")),
        gpu_milli=draft.get("resources.gpu", 0) * WHOLE_GPU_MILLI,
        custom=tuple(sorted((draft.get("resources.custom", {}) | {PODS: 1}).items())),
    )
    makes = (name for name in GPUS for side in stated if str(side.get(name, 0)) != "0")
    return PodRequest(resources, next(makes, ""))


def _drop_slip(amounts: dict[str, Any]) -> None:
    """A manifest with `memory: 100m` is refused, but here the pod already runs."""
    with contextlib.suppress(KeyError, ValueError):
        if quantities.whole(str(amounts["memory"])) < MIB:
            amounts["memory"] = "0"
