"""Namespaces that are limited to a catalogue of shapes. A task gets its shape, and can use no more."""

from collections.abc import Iterator

from msgspec import structs

from packhorse.model.job import JobSpec, Limits
from packhorse.model.namespace import InstanceShape, NamespaceSpec
from packhorse.model.quantities import WHOLE_GPU_MILLI, format_size

_SHOWN = 8


def limited_to_shape(spec: JobSpec) -> Limits:
    limits, asked = spec.limits, spec.resources
    cpu_milli, memory_bytes = limits.cpu_milli or asked.cpu_milli, limits.memory_bytes or asked.memory_bytes
    return structs.replace(limits, cpu_milli=cpu_milli, memory_bytes=memory_bytes)


def off_catalogue(namespace: NamespaceSpec, spec: JobSpec) -> Iterator[str]:
    if not (shapes := namespace.shapes):
        return
    asked = InstanceShape(spec.resources.cpu_milli, spec.resources.memory_bytes, spec.resources.gpu_milli)
    if spec.resources.gpu_memory_bytes:
        yield "the namespace's shapes give GPUs by share; remove resources.gpu_memory"
    elif asked not in shapes:
        larger = [each for each in shapes if all(map(int.__ge__, structs.astuple(each), structs.astuple(asked)))]
        if nearest := min(larger, key=lambda each: (each.gpu_milli, each.cpu_milli, each.memory_bytes), default=None):
            advice = f"the smallest that holds it is {_text(nearest)}"
        else:
            advice = f"they are {', '.join(map(_text, shapes[:_SHOWN]))}" + ", ..." * (len(shapes) > _SHOWN)
        yield f"{_text(asked)} is not among the namespace's shapes, and {advice}"
    elif (spec.limits.cpu_milli or 0) > asked.cpu_milli or (spec.limits.memory_bytes or 0) > asked.memory_bytes:
        yield "its limits are above its shape; remove them, or ask for a larger shape"


def _text(shape: InstanceShape) -> str:
    gpu = f", gpu: {shape.gpu_milli / WHOLE_GPU_MILLI:g}" if shape.gpu_milli else ""
    return f"{{cpu: {shape.cpu_milli / 1000:g}, memory: {format_size(shape.memory_bytes)}{gpu}}}"
