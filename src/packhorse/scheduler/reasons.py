"""Turns funnels into sentences. Scheduling stores only the numbers, and this code runs when somebody asks why."""

from collections.abc import Callable

from packhorse.cell.need import WHOLE_DEVICE
from packhorse.model.decision import Funnel, Obstacle, Refusal
from packhorse.model.namespace import HIDDEN_MACHINE
from packhorse.model.quantities import format_bandwidth, format_size, format_thousandths, round_size_down
from packhorse.model.viewer import Viewer


def _cores(milli: int) -> str:
    return f"{format_thousandths(milli)} core{'' if milli == 1000 else 's'}"


def _devices(millionths: int) -> str:
    return format_thousandths(millionths * 1000 // WHOLE_DEVICE)


_AMOUNTS: dict[str, tuple[str, Callable[[int], str]]] = {
    "cpu": ("CPU", _cores),
    "memory": ("memory", format_size),
    "disk": ("disk", format_size),
    "network": ("network bandwidth", format_bandwidth),
    "gpu": ("GPU", _devices),
    "gpu_memory": ("GPU memory on one device", format_size),
    "ports": ("free ports", str),
}
_VOLUME = "volume"  # the one filter whose detail is a machine's name
_RULES = {
    "ready": "not ready",
    "driver": "no {}",
    "runtime": "no container runtime named {}",
    _VOLUME: "not where its volume is{}",
    "gpu_model": "wrong GPU model (needs {})",
    "host_port": "port {} is taken",
    "draining": "draining",
    "cordoned": "cordoned",
    "faulty": "out of service for a fault (see `packhorse machines`)",
    "barred": "avoided, since its tasks keep failing there and do well elsewhere",
    "removed": "removed from the cell",
    "own_machines": "not dedicated to its namespace",
    "dedicated": "dedicated to another namespace",
    "bound": "serving another namespace, and unable to keep two apart (see `packhorse machines`)",
    "constraint": "ruled out by a constraint (needs {})",
    "taint": "tainted with {}",
    "affinity": "not near what it needs (affinity to {})",
    "anti_affinity": "too near what it avoids (anti-affinity to {})",
    "repelled": "too near {}, which has an anti-affinity to it",
    "host_spread": "already at their share of its replicas, {} each (spread: {{host: prefer}} would allow more)",
    "max_per_machine": "already at its max_per_machine of {}",
    "spread": "would leave it in a single {0} (spread: {{{0}: prefer}} would allow that)",
    "max_skew": "would exceed its max_skew for {}",
    "no_domain": "without a {} attribute, which its max_skew or together needs",
    "own_anti_affinity": "already run a replica, and it has an anti-affinity to itself",
    "together": "not in the one {} that must hold all its tasks",
    "together_room": "in no {} with room for all its tasks together",
    "headroom": "without the headroom that its peaks and the others' need, for the cell's compliance goal",
    "offered": "on offer to a framework, for a few seconds",
    "booked": "kept for a job that is ahead in the queue",
    "reserved": "kept as reserved room",
    "unreserved": "without reserved room for its namespace",
    "own_reserved": "with its namespace's reserved room in use",
}


_CURABLE_RULES = "host_port", "together_room", "headroom", "anti_affinity", "repelled"
_OBSTACLES = {
    Obstacle.BUDGET: "the preemption budget of their namespace does not allow it",
    Obstacle.ERROR_RATE: "their namespace's error rate is elevated",
    Obstacle.DECLINES: "it has preemption: {evict_others: false}",
    Obstacle.MOVES: "tasks are being moved to make room for it",
}


def curable(refusal: Refusal) -> bool:
    """Return whether the refusal could end when other tasks leave."""
    return refusal.needs is not None or refusal.filter in _CURABLE_RULES


def shown_cause(cause: str, viewer: Viewer) -> str:
    """Return the cause of a decision as the viewer may see it. A filter's cause is its name and its detail."""
    return cause if viewer.sees_machines or not cause.startswith(f"{_VOLUME} ") else f"{_VOLUME} {HIDDEN_MACHINE}"


def refusal_text(refusal: Refusal, viewer: Viewer) -> str:
    if refusal.needs is None:
        if refusal.filter not in _RULES:  # An outside scheduler's own filter may have anything as its detail.
            return f"refused by {refusal.filter} {viewer.aside(refusal.detail)}".strip()
        detail = viewer.aside(f", on {refusal.detail}") if refusal.filter == _VOLUME else refusal.detail
        return _RULES[refusal.filter].format(detail).strip()
    noun, spell = _AMOUNTS.get(refusal.filter, (refusal.detail, str))
    facts = f"needs {spell(refusal.needs)}"
    if refusal.most:
        most = round_size_down(refusal.most) if spell is format_size else refusal.most
        facts += f"; the most free is {spell(most)}" + viewer.aside(f", on {refusal.on}")
    elif refusal.most == 0:
        facts += "; none is free"
    return f"not enough {noun} ({facts})"


def headline(funnel: Funnel, viewer: Viewer) -> str:
    """Summarise in one clause why a task is waiting."""
    if funnel.error:
        return "the scheduler failed on this job" + viewer.aside(f": {funnel.error}")
    if funnel.declined:
        return "its scheduler declined to place it" + viewer.aside(f": {funnel.declined}")
    if not funnel.machines:
        return "the cell has no machines yet"
    if funnel.obstacle:
        return f"it could preempt tasks of lower priority, but {_OBSTACLES[funnel.obstacle]}"
    if funnel.gang and funnel.gang[0] < funnel.gang[1]:
        room = "even the empty cell would hold only" if funnel.hopeless else "there is room for only"
        return f"its gang starts as one, and {room} {funnel.gang[0]:,} of its {funnel.gang[1]:,} tasks"
    if funnel.gang:
        return "its gang starts as one, and its spread does not allow that in the room that is free"
    if sum(refusal.removed for refusal in funnel.refusals) < funnel.examined:
        return "it is waiting for its turn"
    if funnel.examined == 1:
        return "its machine does not fit" if funnel.machines > 1 else "the only machine does not fit"
    return f"none of {funnel.examined:,} machines fits"


def funnel_text(funnel: Funnel, viewer: Viewer) -> str:
    """Describe the whole funnel on one line."""
    counted = [f"{each.removed:,} " * (funnel.examined > 1) + refusal_text(each, viewer) for each in funnel.refusals]
    refusals = "; ".join(counted)
    return f"{headline(funnel, viewer)}: {refusals}" if refusals else headline(funnel, viewer)
