"""Keeps the agent's copy of the master's directory of services."""

import asyncio
import contextlib
import socket
from ipaddress import IPv4Network, ip_address

from msgspec import structs

from packhorse.agent.discovery.addresses import AddressBook
from packhorse.agent.state import AgentState
from packhorse.model.directory import Service
from packhorse.model.job import JobKey
from packhorse.wire import link as wire


class ServiceCatalogue:
    """The cell's services, each with its endpoints and its virtual address on this machine."""

    def __init__(self, state: AgentState, network: IPv4Network | None) -> None:
        self._state = state
        self.book = AddressBook(network, state.service_addresses() or {}) if network else None
        self.services: dict[JobKey, Service] | None = None  # None until the master has sent the directory
        self.aliases: dict[JobKey, JobKey] = {}  # from each alias to its job

    def take(self, news: wire.Directory) -> None:
        services = {} if news.whole or self.services is None else self.services
        for job in news.removed:
            services.pop(job, None)
        services |= {each.job: each for each in news.services}
        if self.book and self.book.cover([job for job, each in services.items() if each.wants_address]):
            self._state.save_service_addresses(self.book.given)
        self.services = services
        self.aliases = {JobKey(job.namespace, name): job for job, each in services.items() for name in each.aliases}

    def find(self, name: JobKey) -> Service | None:
        """Return the service with this job name or alias."""
        return (self.services or {}).get(self.aliases.get(name, name))

    def address_of(self, name: JobKey) -> str | None:
        service = self.find(name)
        return self.book.of(service.job) if self.book and service and service.wants_address else None

    async def resolve_host_names(self) -> None:
        """Replace host names in the endpoints with IP addresses, since a machine's address may be a name."""
        services = self.services or {}
        names = {each.address for service in services.values() for each in service.instances}
        for name in [each for each in names if not _is_numeric(each)]:
            with contextlib.suppress(OSError, UnicodeError):
                number = await asyncio.to_thread(socket.gethostbyname, name)
                for key, service in services.items():
                    found = (structs.replace(e, address=number) if e.address == name else e for e in service.instances)
                    services[key] = structs.replace(service, instances=tuple(found))


def _is_numeric(address: str) -> bool:
    try:
        return ip_address(address) is not None
    except ValueError:
        return False
