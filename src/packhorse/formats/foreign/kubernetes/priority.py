"""Converts a pod's priority and preemption policy."""

import math

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.kubernetes.objects import Objects
from packhorse.model.priority import PRODUCTION_PRIORITY


def priority_for(value: int) -> int | None:
    """Map a Kubernetes priority to a Packhorse priority on a logarithmic scale, which keeps their order.

    Zero gives None, which stands for the job's default.
    """
    steps = min(round(11 * math.log10(abs(value) + 1)), 99)
    return PRODUCTION_PRIORITY + steps if value > 0 else 99 - steps if value < 0 else None


def read_priority(builder: JobBuilder, pod: Entry, objects: Objects) -> None:
    source = pod["priorityClassName"]
    defaults = (each for each in objects.of_kind("PriorityClass") if each.entry["globalDefault"].flag())
    found = objects.find("PriorityClass", name) if (name := source.text()) else next(defaults, None)
    if name.startswith("system-") and not found:
        pod.skip("priority")
        builder.set("priority", "highest")
    elif value := (found.entry["value"] if found else pod["priority"]):
        pod.skip("priority")
        if (priority := priority_for(value.number(least=-(2**31)))) is not None:
            builder.set("priority", priority)
            source.assume(f"priority {priority} for {value.text()}")
    elif name:
        source.drop(f"the PriorityClass {name} is not in these files, so the job has the usual priority")
    if pod["preemptionPolicy"].text(found.entry["preemptionPolicy"].text() if found else "") == "Never":
        builder.set("preemption.evict_others", False)
