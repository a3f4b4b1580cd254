"""Groups of pods, as jobs."""

from collections.abc import Iterator
from functools import cache

from msgspec import structs

from packhorse.formats.foreign.importing.names import marked, plain_name
from packhorse.formats.foreign.kubernetes.cluster.listing import ListedObject, Progress
from packhorse.formats.foreign.kubernetes.cluster.nodes import GPU_MAKE
from packhorse.formats.foreign.kubernetes.cluster.notes import Notes
from packhorse.formats.foreign.kubernetes.cluster.pods import PodGroup
from packhorse.formats.foreign.kubernetes.cluster.requests import PodRequest, read_request
from packhorse.formats.foreign.kubernetes.cluster.rules import RuleReader
from packhorse.formats.foreign.kubernetes.priority import priority_for
from packhorse.formats.schema.problems import InvalidInputError, invalid
from packhorse.model.constraint import Constraint, Test
from packhorse.model.job import JobKey, JobSpec, Kind, Limits, Port, Preemption
from packhorse.model.machine import Machine
from packhorse.model.priority import MAX_PRIORITY, NAMESPACES_HIGHEST

_SYSTEM_CRITICAL = 2_000_000_000


def specs_of(
    groups: list[PodGroup], nodes: list[ListedObject], machines: list[Machine], notes: Notes, progress: Progress
) -> Iterator[JobSpec]:
    rules, request_for = RuleReader(nodes), cache(read_request)
    makes = {each.spec.labels[GPU_MAKE] for each in machines if each.spec.gpus}
    for at, (group, key) in enumerate(zip(groups, _keys(groups, notes), strict=True)):
        if not at % 100:
            progress("converting workloads", at, len(groups))
        try:
            request = request_for(group.asks)
            template, told = rules.read(group, has_gpus=bool(request.resources.gpu_milli))
        except InvalidInputError as error:
            raise invalid(f"the pod {group.first}: {error}") from None
        for heading, text in (*told, *_unrequested(request)):
            notes.add(heading, "pod", text, str(group.first), len(group))
        one_make = Constraint((Test(GPU_MAKE, "==", (request.gpu_make,)),))
        yield structs.replace(
            template,
            name=key.name,
            namespace=key.namespace,
            replicas=1 if group.kind is Kind.SYSTEM else len(group),
            priority=_priority(group.first.spec.priority or 0, template.priority),
            preemption=Preemption(evict_others=group.first.spec.preemption_policy != "Never"),
            labels={name: value for name, value in group.labels.items() if value},
            resources=request.resources,
            limits=Limits(),
            ports={f"p{number}": Port(number) for number in group.host_ports},
            constraints=template.constraints + (one_make,) * bool(request.gpu_make and makes - {request.gpu_make}),
        )


def _keys(groups: list[PodGroup], notes: Notes) -> list[JobKey]:
    """Of groups that would share a name, the largest has it."""
    keys: dict[int, JobKey] = {}
    taken: set[JobKey] = set()
    for at, group in sorted(enumerate(groups), key=lambda each: -len(each[1])):
        theirs = JobKey(group.controller.namespace, group.controller.name or group.first.metadata.name)
        namespace = theirs.namespace
        if (plain := plain_name(namespace)) != namespace:  # and two namespaces must stay two
            namespace = marked(plain, namespace)
        if (key := JobKey(namespace, plain_name(theirs.name))) in taken:
            key = JobKey(namespace, marked(key.name, str(group.first)))
        if key != theirs:
            notes.assumed("job", "renamed, since the name is taken or not allowed", f"{key}, for {group.first}")
        taken.add(key)
        keys[at] = key
    return [keys[at] for at in range(len(groups))]


def _priority(value: int, usual: int) -> int:
    priority = MAX_PRIORITY if value >= _SYSTEM_CRITICAL else priority_for(value)
    return priority if priority is not None else MAX_PRIORITY if usual == NAMESPACES_HIGHEST else usual


def _unrequested(request: PodRequest) -> list[tuple[str, str]]:
    amounts = {"CPU": request.resources.cpu_milli, "memory": request.resources.memory_bytes}
    missing = " or ".join(name for name, amount in amounts.items() if not amount)
    return [("assumed", f"no request for {missing}, so none is counted, whatever is used")] if missing else []
