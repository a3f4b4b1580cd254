"""Chooses which of a machine's GPUs and host ports a task gets."""

from collections.abc import Set
from itertools import chain

from packhorse.cell.need import Need
from packhorse.model.job import JobSpec


def choose_devices(gpu_free: list[int], need: Need, share: int) -> tuple[int, ...]:
    """Choose the fullest devices that still have room, which keeps idle devices whole."""
    with_room = sorted((free, device) for device, free in enumerate(gpu_free) if free >= share)
    return tuple(sorted(device for _, device in with_room[: need.devices]))


def choose_ports(spec: JobSpec, port_range: range, taken: Set[int], turn: int) -> tuple[int, ...]:
    """Choose a host port for each of the spec's port names, in sorted order.

    The search starts at a point that advances with `turn`. So a port that was just released is not reused at once, and
    agents that share a host do not hand out the same numbers.
    """
    fixed = {port.host for port in spec.ports.values()}
    start = turn * len(spec.ports) % max(len(port_range), 1)
    unused = (port for port in chain(port_range[start:], port_range[:start]) if port not in taken and port not in fixed)
    return tuple([spec.ports[name].host or next(unused) for name in sorted(spec.ports)])
