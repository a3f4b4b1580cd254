"""Maps each port of each service address to the endpoints behind it."""

import contextlib
from ipaddress import IPv4Address

from packhorse.agent.discovery.bridge import Bridge
from packhorse.agent.discovery.catalogue import ServiceCatalogue
from packhorse.agent.discovery.nat import Target


def routes(catalogue: ServiceCatalogue, bridge: Bridge) -> dict[Target, list[Target]]:
    found: dict[Target, list[Target]] = {}
    for job, service in (catalogue.services or {}).items():
        if (address := catalogue.address_of(job)) is None:
            continue
        for instance in service.instances:
            for name, number in instance.service_ports.items():
                if target := as_target(bridge.way_to(instance, instance.ports[name])):
                    found.setdefault((IPv4Address(address), number), []).append(target)
    return found


def as_target(place: tuple[str, int] | None) -> Target | None:
    """Convert an address and port to a NAT target, or return None if the address is not IPv4."""
    with contextlib.suppress(ValueError):
        return (IPv4Address(place[0]), place[1]) if place else None
    return None
