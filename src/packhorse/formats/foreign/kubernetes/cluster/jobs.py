"""Converts groups of pods into jobs."""

from collections.abc import Iterator
from functools import cache

from msgspec import structs

from packhorse.formats.foreign.importing.names import plain_name, with_hash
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
            request = request_for(group.requests_json)
            template, rule_notes = rules.read(group, has_gpus=bool(request.resources.gpu_milli))
        except InvalidInputError as error:
            raise invalid(f"the pod {group.first}: {error}") from None
        for heading, text in (*rule_notes, *_unrequested(request)):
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
    """Return a distinct job key for each group. If groups would share a name, the largest keeps it."""
    keys: dict[int, JobKey] = {}
    taken: set[JobKey] = set()
    for at, group in sorted(enumerate(groups), key=lambda each: -len(each[1])):
        original = JobKey(group.controller.namespace, group.controller.name or group.first.metadata.name)
        namespace = original.namespace
        if (plain := plain_name(namespace)) != namespace:  # the hash keeps two namespaces distinct
            namespace = with_hash(plain, namespace)
        if (key := JobKey(namespace, plain_name(original.name))) in taken:
            key = JobKey(namespace, with_hash(key.name, str(group.first)))
        if key != original:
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
