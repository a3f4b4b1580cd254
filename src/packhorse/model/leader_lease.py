"""The lease that makes one of several masters the leader."""

from typing import NamedTuple

LEASE_S = 3.0
RENEW_EVERY_S = 0.5
LOOK_EVERY_S = 0.2


class LeaderLease(NamedTuple):
    epoch: int = 0
    holder: str = ""  # the leader's URL; empty if it has resigned, or there has been none
    beat: int = 0  # rises with each renewal
