"""Offers: a machine's free room, kept for a moment for one framework."""

from typing import NamedTuple

from msgspec import Struct

from packhorse.model.job import Resources

OFFER_POLICY = "offer@1"  # in the decisions that come of one


class OfferedRoom(NamedTuple):
    cpu_milli: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0
    gpu_milli: int = 0

    @classmethod
    def of(cls, resources: Resources) -> "OfferedRoom":
        return cls(resources.cpu_milli, resources.memory_bytes, resources.disk_bytes, resources.gpu_milli)

    def holds(self, task: "OfferedRoom", at_most: int) -> int:
        """How many such tasks."""
        return max(min([at_most, *(mine // each for mine, each in zip(self, task, strict=True) if each)]), 0)

    def less(self, task: "OfferedRoom", tasks: int) -> "OfferedRoom":
        return OfferedRoom(*(mine - each * tasks for mine, each in zip(self, task, strict=True)))


class Offer(Struct, frozen=True):
    """It is recorded, since it steers placement, but not stored: a new leader has made none."""

    id: str
    scheduler: str
    machine: str
    priority: int  # only a higher one may have the machine meanwhile
    room: OfferedRoom
    expires_s: float
    since: int  # the count of assignments when it was made


class OfferEnded(Struct, frozen=True):
    id: str
