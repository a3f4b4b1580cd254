"""Gives each job a virtual address. The address is valid only on this machine, so agents need not agree on it."""

from collections.abc import Collection
from ipaddress import IPv4Address, IPv4Network

from packhorse.model.job import JobKey


class AddressBook:
    """The virtual address of each job.

    Containers cache addresses, so even a removed job keeps its address until the range runs out.
    """

    def __init__(self, network: IPv4Network, saved: dict[str, str]) -> None:
        self.network = network
        self.resolver = str(network[1])
        self.given = {name: each for name, each in saved.items() if network[1] < IPv4Address(each) < network[-1]}

    def of(self, job: JobKey) -> str | None:
        return self.given.get("/".join(job))

    def cover(self, jobs: Collection[JobKey]) -> bool:
        """Give an address to each job that has none, and return whether there was any such job."""
        if not (new := [job for job in jobs if not self.of(job)]):
            return False
        taken, current = set(self.given.values()), {"/".join(job) for job in jobs}
        unused = (
            text for at in range(2, self.network.num_addresses - 1) if (text := str(self.network[at])) not in taken
        )
        oldest_first = (name for name in list(self.given) if name not in current)
        for job in new:
            if address := next(unused, None) or self.given.pop(next(oldest_first, ""), None):
                self.given["/".join(job)] = address
        return True
