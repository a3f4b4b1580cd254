"""When a master may take the lease, and for how long it may act on one.

No clocks are compared. The leader keeps changing the lease row, and a standby that has seen the same row for a
lease's length, by its own clock, takes it on condition that it is still the same. That bounds stale reads and the
time without a leader. Safety needs none of it: every commit checks its epoch, and so does every agent.

A master may reach the database while agents cannot reach it. So each master counts the machines that have reached it
lately. The leader yields to a standby with a higher count, and standbys let the one with the highest go first.
"""

import math

from packhorse.model.leader_lease import LEASE_S, LeaderLease
from packhorse.model.settings import Settings

_LONGEST_REDIAL_S = 15.0  # for an agent to try two masters that do not answer, and pause
_OUTDONE_FOR_S = LEASE_S + 1  # by then a standby that has died is known to be silent


class Election:
    def __init__(self) -> None:
        self.seen: LeaderLease | None = None
        self._seen_since_s, self._own_epoch, self._held_until_s = 0.0, -1, -math.inf

    def may_take(self, lease: LeaderLease, now_s: float, *, deferring: bool = False) -> bool:
        """`now_s` is from after the row was read. One that is `deferring` gives a better master time to go first."""
        if lease != self.seen:
            self.seen, self._seen_since_s = lease, now_s
        if deferring:
            return now_s - self._seen_since_s >= 2 * LEASE_S
        return not lease.holder or lease.epoch == self._own_epoch or now_s - self._seen_since_s >= LEASE_S

    def lost_sight(self) -> None:
        """While the database is away the leader cannot renew, so it gets a whole lease's time when that is back."""
        self.seen = None

    def renewed(self, epoch: int, asked_s: float) -> None:
        """`asked_s` is from before the row was written."""
        self._own_epoch, self._held_until_s = epoch, asked_s + LEASE_S

    def holds(self, now_s: float) -> bool:
        """If so, no other master has taken over."""
        return now_s < self._held_until_s


def contact_window_s(settings: Settings, machines: int) -> float:
    """A machine that can reach a master does so within this time, be it to answer a poll or in search of a leader."""
    return max(2 * settings.poll_interval_s + 1, _LONGEST_REDIAL_S) + 2 * settings.redial_within_s(machines)


class LeaderHandover:
    """Decides, for one term, when the leader should yield.

    Agents call a standby only while they have no link to the leader. If they are all down, or there are none, no count
    is higher than the leader's. The machines that called a standby reach it when it leads, so each handover is a gain.
    """

    def __init__(self, began_s: float) -> None:
        self._began_s, self._outdone_since_s = began_s, math.inf

    def is_due(self, own: int, best_standby: int, window_s: float, now_s: float) -> bool:
        """A new leader has a whole window in which to be found."""
        outdone = best_standby > own and now_s - self._began_s >= window_s
        self._outdone_since_s = min(self._outdone_since_s, now_s) if outdone else math.inf
        return now_s - self._outdone_since_s >= _OUTDONE_FOR_S
