"""Defines the terms of a function's slots. The cell places slots and leases them out, and the holder runs them."""

from enum import StrEnum

from msgspec import Struct

LONGEST_LEASE_S = 300.0  # a task that preempts a slot may have to wait this long


class Apart(StrEnum):
    """Which other slots a new slot keeps away from: those of its function, or those of its whole namespace."""

    FUNCTION = "function"
    TENANT = "tenant"


class SlotTerms(Struct, frozen=True):
    """The settings that make a job a function. A function has no replicas, and each assignment is a leased slot."""

    apart: Apart = Apart.FUNCTION
    busy_percent: float = 10.0  # the share of the time that an idle slot is expected to work


class Lease(Struct, frozen=True, gc=False, array_like=True):
    """The lease on one slot."""

    until_s: float  # in cell time
    term_s: float  # how long it lasts from each renewal
    idle: bool = False  # an idle slot counts for only a part of its CPU; see `cell/slots.py`
