"""Defines offers. An offer keeps a machine's free room for one framework, for a short time."""

from typing import NamedTuple

from msgspec import Struct

from packhorse.model.job import Resources

OFFER_POLICY = "offer@1"  # the policy that a decision names if it came from an offer


class OfferedRoom(NamedTuple):
    """An amount of room, in the resources that offers count."""

    cpu_milli: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0
    gpu_milli: int = 0

    @classmethod
    def of(cls, resources: Resources) -> "OfferedRoom":
        return cls(resources.cpu_milli, resources.memory_bytes, resources.disk_bytes, resources.gpu_milli)

    def holds(self, task: "OfferedRoom", at_most: int) -> int:
        """Return how many such tasks fit in this room, up to `at_most`."""
        return max(min([at_most, *(mine // each for mine, each in zip(self, task, strict=True) if each)]), 0)

    def less(self, task: "OfferedRoom", tasks: int) -> "OfferedRoom":
        """Return the room that is left after so many such tasks."""
        return OfferedRoom(*(mine - each * tasks for mine, each in zip(self, task, strict=True)))


class Offer(Struct, frozen=True):
    """One machine's free room, offered to one framework.

    An offer steers placement, so it is a recorded change. It is not stored in a table, and a new leader starts with no
    offers.
    """

    id: str
    scheduler: str
    machine: str
    priority: int  # while the offer is open, only work of a higher priority may take the room
    room: OfferedRoom
    expires_s: float  # in cell time
    since: int  # the cell's assignment counter when the offer was made


class OfferEnded(Struct, frozen=True):
    """A change that closes an offer."""

    id: str
