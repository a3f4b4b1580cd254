"""Where jobs can be reached, as agents need it for DNS and service addresses."""

from msgspec import Struct

from packhorse.model.job import JobKey


class ServiceEndpoint(Struct, frozen=True, array_like=True):
    """A healthy task."""

    assignment: int
    task: int
    address: str
    ports: dict[str, int]  # on its machine
    service_ports: dict[str, int]  # on the service address, for those to which its own version gives a number


class Service(Struct, frozen=True, array_like=True):
    job: JobKey
    wants_address: bool  # whether a service address would lead anywhere
    instances: tuple[ServiceEndpoint, ...]
    aliases: tuple[str, ...] = ()  # those of its own that no other job has a better right to
