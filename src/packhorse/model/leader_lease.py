"""Defines the lease that makes one of several masters the leader."""

from typing import NamedTuple

LEASE_S = 3.0  # a standby may take over once the lease has not been renewed for this long
RENEW_EVERY_S = 0.5
LOOK_EVERY_S = 0.2  # how often a standby reads the lease


class LeaderLease(NamedTuple):
    """The lease, as the database holds it."""

    epoch: int = 0  # rises each time a master becomes the leader
    holder: str = ""  # the leader's URL; empty if the leader has resigned, or there has never been one
    beat: int = 0  # rises with each renewal
