"""Decides when a master may take the leader's lease, how long it may act on it, and when it should give it up.

No clocks are compared. The leader keeps changing the lease row. A standby that has seen the same row for the length of
a lease, by its own clock, takes the lease on condition that the row is still the same. This bounds stale reads and the
time without a leader. Safety does not depend on it, because every commit and every agent checks the epoch.

A master may reach the database while agents cannot reach that master. So each master counts the machines that have
contacted it lately. The leader yields to a standby with a higher count, and the standby with the highest count goes
first.
"""

import math

from packhorse.model.leader_lease import LEASE_S, LeaderLease
from packhorse.model.settings import Settings

_LONGEST_REDIAL_S = 15.0  # for an agent to try two masters that do not answer, and pause
_OUTDONE_FOR_S = LEASE_S + 1  # by then a standby that has died is known to be silent


class Election:
    """One master's view of the lease: since when the row has been unchanged, and until when it holds the lease."""

    def __init__(self) -> None:
        self.seen: LeaderLease | None = None
        self._seen_since_s = 0.0
        self._own_epoch = -1
        self._held_until_s = -math.inf

    def may_take(self, lease: LeaderLease, now_s: float, *, deferring: bool = False) -> bool:
        """Return whether this master may try to take the lease.

        `now_s` must be read after the row. A master that is `deferring` waits twice as long, so that a master which
        more agents can reach goes first.
        """
        if lease != self.seen:
            self.seen, self._seen_since_s = lease, now_s
        if deferring:
            return now_s - self._seen_since_s >= 2 * LEASE_S
        return not lease.holder or lease.epoch == self._own_epoch or now_s - self._seen_since_s >= LEASE_S

    def lost_sight(self) -> None:
        """Note that the database is unreachable.

        The leader cannot renew in that time either, so it gets the length of a whole lease once the database is back.
        """
        self.seen = None

    def renewed(self, epoch: int, asked_s: float) -> None:
        """Note that this master has written the lease row. `asked_s` must be read before the write."""
        self._own_epoch, self._held_until_s = epoch, asked_s + LEASE_S

    def holds(self, now_s: float) -> bool:
        """Return whether this master's lease is still valid. If it is, no other master has taken over."""
        return now_s < self._held_until_s


def contact_window_s(settings: Settings, machines: int) -> float:
    """Return the time within which a machine that can reach a master does so, to answer a poll or find a leader."""
    return max(2 * settings.poll_interval_s + 1, _LONGEST_REDIAL_S) + 2 * settings.redial_within_s(machines)


class LeaderHandover:
    """Decides, for one term, when the leader should yield to a standby that more agents can reach.

    Agents call a standby only while they have no link to the leader. If all agents are down, or there are none, no
    standby's count is higher than the leader's. The machines that called a standby will also reach it when it leads, so
    each handover is a gain.
    """

    def __init__(self, began_s: float) -> None:
        self._began_s = began_s
        self._outdone_since_s = math.inf

    def is_due(self, own: int, best_standby: int, window_s: float, now_s: float) -> bool:
        """Return whether to yield, given the counts of machines. Agents get a whole window to find a new leader."""
        outdone = best_standby > own and now_s - self._began_s >= window_s
        self._outdone_since_s = min(self._outdone_since_s, now_s) if outdone else math.inf
        return now_s - self._outdone_since_s >= _OUTDONE_FOR_S
