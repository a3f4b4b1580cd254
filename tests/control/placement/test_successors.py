import pytest

from packhorse.control.election import Election, LeaderHandover, contact_window_s
from packhorse.model.leader_lease import LEASE_S, LeaderLease
from packhorse.model.settings import Settings

WINDOW_S = contact_window_s(Settings(), 10)


def first_due_s(counts):
    """`counts` gives how many machines reach the leader and the best standby, at each second of an hour's term."""
    handover = LeaderHandover(0)
    return next((now_s for now_s in range(3600) if handover.is_due(*counts(now_s), WINDOW_S, now_s)), None)


@pytest.mark.parametrize("counts", [(0, 0), (10, 0), (5, 5), (6, 4)])
def test_a_leader_stays_when_no_standby_is_reached_by_more_machines(counts):
    assert first_due_s(lambda _: counts) is None


def test_a_leader_yields_before_the_machines_that_cannot_reach_it_are_called_lost():
    assert WINDOW_S < first_due_s(lambda _: (1, 9)) < Settings().lost_after_s / 2


def test_a_standby_that_is_ahead_only_for_moments_does_not_replace_the_leader():
    assert first_due_s(lambda now_s: (5, 6 * (now_s % 10 < 3))) is None


def test_a_master_that_defers_to_a_better_one_still_takes_a_lease_that_stays_free():
    election, free = Election(), LeaderLease(epoch=3)
    answers = [election.may_take(free, now_s, deferring=True) for now_s in (0, LEASE_S, 2 * LEASE_S)]
    assert answers == [False, False, True]
