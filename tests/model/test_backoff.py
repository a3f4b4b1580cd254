import pytest

from packhorse.model.backoff import Backoff

DOUBLING = Backoff(first_s=0.5, longest_s=5.0)


def test_the_pause_grows_with_each_failure_up_to_the_longest():
    assert [DOUBLING.pause_s(failures) for failures in range(7)] == [0, 0.5, 1, 2, 4, 5, 5]
    tenfold = Backoff(first_s=1.0, longest_s=500.0, growth=10.0)
    assert [tenfold.pause_s(failures) for failures in (1, 2, 3, 4)] == [1, 10, 100, 500]


def test_any_number_of_failures_can_be_counted():
    assert DOUBLING.pause_s(10**9) == 5


def test_going_on_from_the_last_pause_gives_the_same_pauses_as_counting():
    for failures in range(10):
        assert DOUBLING.after_s(DOUBLING.pause_s(failures)) == DOUBLING.pause_s(failures + 1)


def test_the_callers_random_number_picks_a_point_in_the_range_of_the_jitter():
    jittered = Backoff(first_s=4.0, longest_s=8.0, jitter=(0.75, 1.5))
    assert [jittered.jittered_s(1, fraction) for fraction in (0, 0.5, 1)] == [3, 4.5, 6]
    assert jittered.jittered_s(9, 1) == 12
    assert DOUBLING.jittered_s(2, 0.3) == 1


def test_a_spread_extends_the_range_and_never_shortens_it():
    jittered = Backoff(first_s=1.0, longest_s=8.0, jitter=(0.2, 1.0))
    assert [jittered.jittered_s(1, fraction, spread_s=20) for fraction in (0, 1)] == pytest.approx([0.2, 20])
    assert jittered.jittered_s(4, 1, spread_s=2) == pytest.approx(8)
