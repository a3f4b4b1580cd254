"""Converts a cluster's nodes into machines."""

from packhorse.formats.foreign.kubernetes import quantities
from packhorse.formats.foreign.kubernetes.cluster.listing import ListedObject, NodeTaint
from packhorse.formats.foreign.kubernetes.cluster.notes import Notes
from packhorse.formats.foreign.kubernetes.placement import ATTRIBUTES, HOSTNAME
from packhorse.formats.foreign.kubernetes.resources import DISK, GPUS
from packhorse.formats.schema.problems import invalid
from packhorse.model.machine import BUILT_IN_ATTRIBUTES, MAX_GPUS, Driver, Machine, MachineSpec, MachineState
from packhorse.model.rules import HOST
from packhorse.model.taint import Effect, Taint

PODS = "pods"  # the custom resource that stands for a node's limit on pods
USUAL_PODS = 110
GPU_MAKE = "kubernetes/gpu"  # a label whose value is the resource name under which a node offers its GPUs

_EFFECTS = {"PreferNoSchedule": Effect.AVOID, "NoExecute": Effect.EVICT}
_SILENT = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_CORDONED = "node.kubernetes.io/unschedulable"
_NETWORK_BPS = 10**10  # no pod asks for any, but a job that is tried against the cluster may


def label_key(key: str) -> str:
    """Return the machine's key for a node label.

    A label with the name of a built-in attribute gets a prefix, because it may mean something else.
    """
    return f"label/{key}" if key == "host" or (key in BUILT_IN_ATTRIBUTES and key != "rack") else key


def taints_of(node: ListedObject) -> list[NodeTaint]:
    """Return the node's taints, without those that only repeat its state."""
    return [each for each in node.spec.taints or () if each.key not in (*_SILENT, _CORDONED)]


def machine_of(node: ListedObject, number: int, notes: Notes) -> Machine:
    try:
        spec = _spec(node, notes)
    except ValueError as error:
        raise invalid(f"the node {node}: {error}") from None
    tainted = {each.key for each in node.spec.taints or ()}
    stated = [each.status == "True" for each in node.status.conditions or () if each.type == "Ready"]
    is_ready = all(stated) if stated else tainted.isdisjoint(_SILENT)
    is_cordoned = bool(node.spec.unschedulable) or _CORDONED in tainted
    if not is_ready:
        notes.assumed("node", "not ready, so given nothing new; pods there count as running", spec.name)
    elif is_cordoned:
        notes.assumed("node", "cordoned, so given nothing new", spec.name)
    state = MachineState.READY if is_ready else MachineState.UNREACHABLE
    return Machine(spec=spec, number=number, state=state, cordoned=is_cordoned)


def _spec(node: ListedObject, notes: Notes) -> MachineSpec:
    name, labels = node.metadata.name, node.metadata.labels or {}
    if not node.status.allocatable:
        instead = "its capacity is used" if node.status.capacity else "it holds nothing"
        notes.assumed("node", f"no `allocatable`, so {instead}", name)
    offered = {key: str(value) for key, value in (node.status.allocatable or node.status.capacity or {}).items()}
    cpu_milli = quantities.thousandths(offered.pop("cpu", "0"))
    amounts = {key: amount for key, text in offered.items() if (amount := quantities.whole(text))}
    if PODS not in offered:
        notes.assumed("node", f"no limit on pods is stated, so it is {USUAL_PODS}", name)
        amounts[PODS] = USUAL_PODS
    devices = {key: amounts.pop(key) for key in GPUS if key in amounts}
    if (gpus := sum(devices.values())) > MAX_GPUS:
        notes.assumed("node", f"over {MAX_GPUS} GPUs, of which {MAX_GPUS} are used", name)
    # The beta labels sort first, so the stable labels override them.
    known = {ATTRIBUTES[key]: labels[key] for key in sorted(ATTRIBUTES) if key in labels and ATTRIBUTES[key] != HOST}
    return MachineSpec(
        name=name,
        cpu_milli=cpu_milli,
        memory_bytes=amounts.pop("memory", 0),
        disk_bytes=amounts.pop(DISK, 0),
        network_bps=_NETWORK_BPS,
        gpus=min(gpus, MAX_GPUS),
        gpu_model=known.get("gpu_model", ""),
        region=known.get("region", ""),
        zone=known.get("zone", ""),
        rack=labels.get("rack", ""),
        arch=known.get("arch", ""),
        os=known.get("os", ""),
        labels={label_key(key): value for key, value in labels.items() if key not in (HOSTNAME, "rack")}
        | ({GPU_MAKE: next(iter(devices))} if devices else {}),
        custom=amounts,
        taints=tuple(
            Taint(f"{each.key}={each.value}" if each.value else each.key, _EFFECTS.get(each.effect, Effect.BLOCK))
            for each in taints_of(node)
        ),
        drivers=tuple(Driver),
    )
