"""Converts a pod's resource requests and limits."""

from collections import Counter
from collections.abc import Callable

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Amount, Program, peak, task_amount
from packhorse.formats.foreign.kubernetes import quantities
from packhorse.formats.schema.scalars import SIZE
from packhorse.model.names import did_you_mean

GPUS = ("nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915")
DISK = "ephemeral-storage"
_USUAL = ("cpu", "memory", DISK, *GPUS)


def read_resources(builder: JobBuilder, pod: Entry) -> None:
    """Add the pod's resources to a job that already has its programs."""
    for program in builder.programs:
        program.cpu_milli = _amount(program.source, "cpu", quantities.thousandths)
        program.memory_bytes = _amount(program.source, "memory", quantities.memory)
    cpu = task_amount(builder.programs, lambda each: each.cpu_milli)
    memory = task_amount(builder.programs, lambda each: each.memory_bytes)
    builder.cpu_milli = _of_pod(pod, "cpu", quantities.thousandths, cpu)
    builder.memory_bytes = _of_pod(pod, "memory", quantities.memory, memory)
    others = _others(builder.programs)
    for stated in (each.source["resources"] for each in builder.programs):
        if stated["requests"][DISK] and stated["limits"][DISK].text() not in ("", stated["requests"][DISK].text()):
            stated["limits"][DISK].drop("disk is limited only when a machine runs short")
    if disk := others.pop(DISK, 0):
        builder.set("resources.disk", SIZE.spell(disk), pod)
    for name in (each for each in GPUS[1:] if others[each]):
        pod.assume(f"any GPU will do for {name}; a container gets its devices through NVIDIA's toolkit")
    builder.set("resources.gpu", sum(others.pop(each, 0) for each in GPUS) or None, pod)
    builder.set("resources.custom", dict(+others), pod)
    for name in +others:
        pod.note(f"needs: machines whose agents have --resource {name}=COUNT")


def _amount(container: Entry, name: str, parse: Callable[[str], int]) -> Amount:
    """Return a container's request and limit. A missing request defaults to the limit."""
    resources = container["resources"]
    limit = resources["limits"][name].parsed(parse, 0)
    request = resources["requests"][name].parsed(parse, limit)
    if 0 < limit < request:
        resources["limits"][name].refuse("this is less than the request; raise it")
    return Amount(request, limit)


def _of_pod(pod: Entry, name: str, parse: Callable[[str], int], summed: Amount) -> Amount:
    """Return the pod's amount. Its own `resources` override its containers' sum, and its overhead is added."""
    own, overhead = _amount(pod, name, parse), pod["overhead"][name].parsed(parse, 0)
    request = own.request if pod["resources"]["requests"][name] else summed.request or own.request
    limit = own.limit or summed.limit
    return Amount(request + overhead, limit and limit + overhead)


def _others(programs: list[Program]) -> Counter[str]:
    stated = (each.source["resources"][side] for each in programs for side in ("requests", "limits"))
    names = dict.fromkeys(field.key for side in stated for field in side.fields() if field.key not in ("cpu", "memory"))

    for name in (each for each in names if "/" not in each and each != DISK and not each.startswith("hugepages-")):
        programs[-1].source["resources"].refuse(
            f"there is no resource {name}; {did_you_mean(name, _USUAL) or 'remove it'}"
        )

    def total(name: str) -> int:
        return peak(programs, lambda each: _amount(each.source, name, quantities.whole).request)

    return Counter({name: total(name) for name in names})
