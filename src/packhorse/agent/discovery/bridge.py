"""Tracks the addresses of this machine's containers on the engine's bridge network."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from ipaddress import IPv4Network, ip_address
from typing import TYPE_CHECKING

from packhorse.model.directory import Service, ServiceEndpoint
from packhorse.supervisor.local_assignment import LocalAssignment

if TYPE_CHECKING:
    from packhorse.drivers.containers.driver import ContainerDriver

_TIMEOUT_S = 2.0


class Bridge:
    """The container engine's bridge network. Its subnet is unknown until the engine has answered."""

    def __init__(
        self, containers: "ContainerDriver | None", assignments: Mapping[int, LocalAssignment], own_address: str
    ) -> None:
        self._containers = containers
        self._assignments = assignments
        self._own_address = own_address
        self._published: dict[int, tuple[str, int]] = {}
        self.has_neighbours = False  # whether other agents run tasks on this host, as under `packhorse dev`
        self._addresses = containers.addresses if containers else {}

    @property
    def gateway(self) -> str | None:
        return str(subnet[1]) if (subnet := self._subnet) else None

    @property
    def all_located(self) -> bool:
        healthy = (each for each in self._assignments.values() if each.template.image and each.progress.healthy)
        return all(each.id in self._addresses for each in healthy)

    def has_container_at(self, address: str) -> bool:
        return (subnet := self._subnet) is not None and ip_address(address) in subnet and address != self.gateway

    async def namespace_at(self, address: str) -> str | None:
        """Return the namespace of the container at this address.

        A container can send a query before the agent has learnt its address, so this waits for up to a second.
        """
        for _ in range(20):
            for assignment, known in self._addresses.items():
                if known == address and (local := self._assignments.get(assignment)):
                    return local.template.job.namespace
            await asyncio.sleep(0.05)
        return None

    async def find_neighbours(self, services: Iterable[Service]) -> None:
        """Look up the containers of other agents on this host. If the engine does not answer, keep its last answer."""
        self.has_neighbours = any(self._is_neighbour(each) for service in services for each in service.instances)
        if self.has_neighbours and self._containers and self._subnet:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_TIMEOUT_S):
                    self._published = await self._containers.published()

    def way_to(self, instance: ServiceEndpoint, published: int) -> tuple[str, int] | None:
        """Return the address and port to send an endpoint's traffic to, or None if they are not known yet.

        The kernel translates a connection only once on a machine, so a local container must be addressed directly and
        not through its published port.
        """
        assignment = self._assignments.get(instance.assignment)
        if assignment and assignment.template.image and self._containers:
            if (address := self._addresses.get(assignment.id)) is None:
                return None
            if address:
                return address, dict(assignment.port_pairs)[published]
        if self._is_neighbour(instance) and (way := self._published.get(published)):
            return way
        # A container cannot reach the machine's loopback address, so it uses the bridge's gateway.
        return (instance.address.startswith("127.") and self.gateway) or instance.address, published

    def _is_neighbour(self, instance: ServiceEndpoint) -> bool:
        return instance.address == self._own_address and instance.assignment not in self._assignments

    @property
    def _subnet(self) -> IPv4Network | None:
        facts = self._containers.engine.known_facts if self._containers else None
        return IPv4Network(facts.bridge) if facts and facts.bridge and not facts.is_rootless else None
