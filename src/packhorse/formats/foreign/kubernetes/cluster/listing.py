"""Decodes the output of `kubectl get nodes,pods -A -o json`. Only the fields named here are ever decoded."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from packhorse.formats.foreign.kubernetes.cluster.notes import Notes
from packhorse.formats.schema.problems import invalid
from packhorse.model.quantities import count

COMMAND = "kubectl get nodes,pods -A -o json"

Progress = Callable[[str, int, int], None]  # it is given the stage's name, the amount done and the total
Amounts = dict[str, str | int | float]

canonical = msgspec.json.Encoder(order="sorted").encode  # equal values give equal bytes

_NOT_GIVEN = Raw(b"null")


class _Part(Struct, rename="camel", gc=False, omit_defaults=True):
    pass


class Owner(_Part):
    """One of an object's `ownerReferences`."""

    kind: str = ""
    name: str = ""
    controller: bool | None = None


class _Annotations(Struct, gc=False):
    mirror: str | None = msgspec.field(default=None, name="kubernetes.io/config.mirror")


class Metadata(_Part):
    """An object's `metadata`."""

    name: str = ""
    namespace: str = ""
    generate_name: str = ""
    labels: dict[str, str] | None = None
    annotations: _Annotations | None = None
    owner_references: list[Owner] | None = None
    deletion_timestamp: str | None = None


class Requirements(_Part):
    """The `resources` of a container or a pod."""

    requests: Amounts | None = None
    limits: Amounts | None = None


class _Port(_Part):
    host_port: int = 0
    container_port: int = 0


class PodContainer(_Part):
    """The fields of a container that affect placement."""

    resources: Requirements | None = None
    restart_policy: str | None = None
    ports: list[_Port] | None = None


class _Volume(_Part):
    persistent_volume_claim: _Part | None = None


class NodeTaint(_Part):
    """One of a node's `taints`."""

    key: str = ""
    value: str | None = None
    effect: str = ""


class Spec(_Part):
    """The `spec` of a pod or a node. Placement rules stay raw JSON, since each distinct set is decoded only once."""

    node_name: str | None = None
    containers: list[PodContainer] | None = None
    init_containers: list[PodContainer] | None = None
    resources: Requirements | None = None
    overhead: Amounts | None = None
    node_selector: Raw = _NOT_GIVEN
    affinity: Raw = _NOT_GIVEN
    tolerations: Raw = _NOT_GIVEN
    topology_spread_constraints: Raw = _NOT_GIVEN
    host_network: bool | None = None
    priority: int | None = None
    preemption_policy: str | None = None
    restart_policy: str | None = None
    volumes: list[_Volume] | None = None
    resource_claims: list[_Part] | None = None
    taints: list[NodeTaint] | None = None
    unschedulable: bool | None = None


class _Condition(_Part):
    type: str = ""
    status: str = ""


class ObjectStatus(_Part):
    """The `status` of a pod or a node."""

    phase: str = ""
    allocatable: Amounts | None = None
    capacity: Amounts | None = None
    conditions: list[_Condition] | None = None


class ListedObject(_Part):
    """A node or a pod."""

    kind: str = ""
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    spec: Spec = msgspec.field(default_factory=Spec)
    status: ObjectStatus = msgspec.field(default_factory=ObjectStatus)

    def __str__(self) -> str:
        return "/".join(filter(None, (self.metadata.namespace, self.metadata.name)))[:200]


class _Page(Struct):
    more: str | None = msgspec.field(default=None, name="continue")


class _Head(Struct):
    kind: str = ""


class _List(_Head):
    metadata: _Page | None = None
    items: list[Raw] | None = None


class Listing(NamedTuple):
    """The nodes and pods of a cluster."""

    nodes: list[ListedObject]
    pods: list[ListedObject]


def read_listing(text: bytes | bytearray, notes: Notes, progress: Progress) -> Listing:
    whole = _list(text)
    decode = msgspec.json.Decoder(ListedObject).decode
    if whole.metadata and whole.metadata.more:
        raise invalid(f"this is one page of a longer list; save all of it with `{COMMAND}`")
    items, usual = whole.items or [], whole.kind.removesuffix("List")
    found: dict[str, dict[tuple[str, str], ListedObject]] = {"Node": {}, "Pod": {}}
    for at, raw in enumerate(items):
        if not at % 1000:
            progress("decoding objects", at, len(items))
        try:
            item = decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if (item := ListedObject(_kind_of(raw) or usual)).kind in found:
                raise invalid(f"items[{at}] is no valid {item.kind} ({error}); save it with `{COMMAND}`") from None
        name = item.metadata.namespace, item.metadata.name
        if (kind := item.kind or usual) not in found:
            notes.left_out("object", "neither node nor pod", kind[:60])
        elif not item.metadata.name:
            raise invalid(f"items[{at}] is a {kind} without a name; save it with `{COMMAND}`")
        elif found[kind].setdefault(name, item) is not item:
            notes.left_out("object", "listed a second time", str(item))
    nodes, pods = (list(each.values()) for each in found.values())
    if not nodes:
        raise invalid(f"this lists {count(len(pods), 'pod')} and no nodes; save both with `{COMMAND}`")
    return Listing(nodes, pods)


def _list(text: bytes | bytearray) -> _List:
    try:
        whole = msgspec.json.decode(text, type=_List)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        fault = f"this is not the JSON that kubectl prints ({error})"
        if "truncated" in str(error):
            fault = "the JSON is cut short"
        elif "trailing characters" in str(error):
            fault = "more follows the first list, as when two outputs are joined"
        raise invalid(f"{fault}; save it again with `{COMMAND}`") from None
    if whole.items is None:
        raise invalid(f"this is not a snapshot, since it has no `items`; save one with `{COMMAND}`")
    return whole


def _kind_of(raw: Raw) -> str:
    try:
        return msgspec.json.decode(raw, type=_Head).kind
    except (msgspec.DecodeError, UnicodeDecodeError):
        return "not an object"
