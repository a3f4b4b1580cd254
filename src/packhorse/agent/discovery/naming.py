"""Builds the DNS settings of a new container."""

from ipaddress import ip_address
from itertools import chain, islice

from packhorse.agent.discovery.catalogue import ServiceCatalogue
from packhorse.agent.discovery.records import DOMAIN
from packhorse.drivers.sandbox import DnsConfig

_MOST_HOSTS = 500


def naming(namespace: str, catalogue: ServiceCatalogue, resolver: str, upstreams: list[str]) -> DnsConfig:
    """Return the settings for a namespace.

    The hosts file and upstream servers keep names working if the agent is down.
    """
    names = (each for each in chain(catalogue.services or (), catalogue.aliases) if each.namespace == namespace)
    hosts = ((each.name, address) for each in names if (address := catalogue.address_of(each)))
    others = [each for each in upstreams if not ip_address(each).is_loopback]
    return DnsConfig([resolver, *others[:2]], [f"{namespace}.{DOMAIN}"], dict(islice(hosts, _MOST_HOSTS)))
