"""Work that the cell only places, and somebody else runs: virtual machines, and slots for functions."""

from enum import StrEnum

from msgspec import Struct

LONGEST_LEASE_S = 300.0  # a preemptor may have to wait this long


class Apart(StrEnum):
    FUNCTION = "function"
    TENANT = "tenant"


class SlotTerms(Struct, frozen=True):
    """They make a job a function. It has no replicas, and each of its assignments is a lease."""

    apart: Apart = Apart.FUNCTION
    busy_percent: float = 10.0  # of the time, for a slot that is called idle


class Lease(Struct, frozen=True, gc=False, array_like=True):
    until_s: float  # in cell time
    term_s: float  # what a renewal gives
    idle: bool = False
