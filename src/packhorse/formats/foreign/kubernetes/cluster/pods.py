"""Sorts a cluster's pods into groups that have the same controller, requests and placement rules."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from packhorse.formats.foreign.kubernetes.cluster.listing import ListedObject, PodContainer, Progress, Spec, canonical
from packhorse.formats.foreign.kubernetes.cluster.notes import Notes
from packhorse.formats.foreign.kubernetes.cluster.rule_cache import PlacementRules, RuleCache
from packhorse.model.job import DEFAULT_NAMESPACE, Kind

_STATIC = "Node"  # the owner of a static pod's mirror
_REPLACED_ONCE_GONE = ("StatefulSet", "DaemonSet", _STATIC)


class PodOwner(NamedTuple):
    """The controller of a pod, such as a Deployment."""

    namespace: str
    kind: str  # empty for pods that have none
    name: str


@dataclass
class PodGroup:
    """Interchangeable pods, which become the tasks of one job."""

    controller: PodOwner
    kind: Kind
    first: ListedObject
    rules: PlacementRules
    requests_json: bytes  # the pods' requests and limits, as canonical JSON
    host_ports: tuple[int, ...]
    labels: dict[str, str]  # the labels that all its pods have
    nodes: list[str] = field(default_factory=list)  # the node of each running pod
    waiting: list[str] = field(default_factory=list)  # for each waiting pod, the node that it is meant for, if any

    def __len__(self) -> int:
        return len(self.nodes) + len(self.waiting)


class _Pod(NamedTuple):
    item: ListedObject
    controller: PodOwner
    rules: PlacementRules
    node: str
    is_bound: bool


def grouped(items: list[ListedObject], nodes: Collection[str], notes: Notes, progress: Progress) -> list[PodGroup]:
    pods = list(_counted(items, nodes, notes, progress))
    selected: defaultdict[str, set[str]] = defaultdict(set)
    for pod in pods:
        selected[pod.controller.namespace] |= pod.rules.label_keys
    groups: dict[Hashable, PodGroup] = {}
    pods_on_node: Counter[tuple[PodOwner, str]] = Counter()
    for item, controller, rules, node, is_bound in sorted(pods, key=lambda pod: _is_terminating(pod.item)):
        spec, labels = item.spec, item.metadata.labels or {}
        kind = _kind(item, controller)
        earlier_on_node = 0
        if kind is Kind.SYSTEM:  # A system job has one task on a machine, so a second pod there makes another job.
            if (earlier_on_node := pods_on_node[controller, node]) and _is_terminating(item):
                notes.left_out("pod", "terminating", str(item))
                continue
            pods_on_node[controller, node] += 1
        if _is_terminating(item):
            notes.assumed("pod", "terminating, but counted, since a like pod will follow", str(item))
        requests_json, ports, keys = _requests_json(spec), _host_ports(spec), selected[controller.namespace]
        seen = frozenset(each for each in labels.items() if each[0] in keys)
        key = (
            controller,
            kind,
            rules,
            requests_json,
            ports,
            seen,
            spec.priority,
            spec.preemption_policy,
            earlier_on_node,
        )
        if (group := groups.get(key)) is None:
            group = groups[key] = PodGroup(controller, kind, item, rules, requests_json, ports, labels)
        elif group.labels != labels:
            group.labels = {key: value for key, value in group.labels.items() if labels.get(key) == value}
        (group.nodes if is_bound else group.waiting).append(node)
    return list(groups.values())


def _counted(items: list[ListedObject], nodes: Collection[str], notes: Notes, progress: Progress) -> Iterator[_Pod]:
    """Yield the pods that hold room or wait for it, and note the rest."""
    cache = RuleCache()
    for at, item in enumerate(items):
        if not at % 1000:
            progress("grouping pods", at, len(items))
        controller, spec = _controller(item), item.spec
        if item.status.phase in ("Succeeded", "Failed"):
            notes.left_out("pod", "Succeeded or Failed", str(item))
            continue
        if _is_terminating(item) and controller.kind not in _REPLACED_ONCE_GONE:
            notes.left_out("pod", "terminating", str(item))
            continue
        is_system = _kind(item, controller) is Kind.SYSTEM
        rules, meant_for = cache.of_daemon(spec) if is_system else (cache.of(spec), "")
        node = spec.node_name or meant_for
        if is_system and node not in nodes:
            notes.left_out("pod", "DaemonSet or static, for a node that is not listed", str(item))
            continue
        if not spec.node_name:
            notes.assumed("pod", "Pending on no node, so waiting for room", str(item))
        elif node not in nodes:
            notes.assumed("pod", "bound to a node that is not listed, so waiting for room", str(item))
        if any(each.persistent_volume_claim for each in spec.volumes or ()):
            notes.assumed("pod", "persistent volumes can follow to any node, in any zone", str(item))
        if spec.resource_claims:
            notes.add("not carried over", "pod", "claims on devices (`resourceClaims`)", str(item))
        yield _Pod(item, controller, rules, node, spec.node_name in nodes)


def _controller(pod: ListedObject) -> PodOwner:
    metadata = pod.metadata
    namespace, owners = metadata.namespace or DEFAULT_NAMESPACE, metadata.owner_references or []
    owner = next((each for each in owners if each.controller), owners[0] if owners else None)
    if (metadata.annotations and metadata.annotations.mirror) or (owner and owner.kind == _STATIC):
        return PodOwner(namespace, _STATIC, metadata.name.removesuffix(f"-{pod.spec.node_name}"))
    if owner is None:
        return PodOwner(namespace, "", metadata.generate_name.rstrip("-."))
    if owner.kind == "ReplicaSet" and (revision := (metadata.labels or {}).get("pod-template-hash")):
        return PodOwner(namespace, "Deployment", owner.name.removesuffix(f"-{revision}"))
    return PodOwner(namespace, owner.kind, owner.name)


def _kind(pod: ListedObject, controller: PodOwner) -> Kind:
    if controller.kind in ("DaemonSet", _STATIC):
        return Kind.SYSTEM
    return Kind.BATCH if controller.kind == "Job" or pod.spec.restart_policy in ("Never", "OnFailure") else Kind.SERVICE


def _is_terminating(pod: ListedObject) -> bool:
    return pod.metadata.deletion_timestamp is not None


def _requests_json(spec: Spec) -> bytes:
    def of(containers: list[PodContainer] | None) -> list[PodContainer]:
        return [PodContainer(each.resources, each.restart_policy) for each in containers or ()]

    parts = {"containers": of(spec.containers), "initContainers": of(spec.init_containers)}
    return canonical(parts | {"resources": spec.resources, "overhead": spec.overhead})


def _host_ports(spec: Spec) -> tuple[int, ...]:
    sidecars = (each for each in spec.init_containers or () if each.restart_policy == "Always")
    ports = (port for each in (*sidecars, *(spec.containers or ())) for port in each.ports or ())
    numbers = {port.host_port or (port.container_port if spec.host_network else 0) for port in ports}
    return tuple(sorted(each for each in numbers if 0 < each <= 65_535))
