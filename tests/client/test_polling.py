from itertools import islice

import pytest

from packhorse.client import RefusedError, UnavailableError, poll


class FakeTime:
    now_s = 0.0

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("packhorse.client._polling.time", clock := FakeTime())
    return clock


def master(clock, down_from_s, down_until_s):
    def fetch():
        if down_from_s <= clock.now_s < down_until_s:
            raise UnavailableError("the master is down")
        return clock.now_s

    return fetch


def test_polling_continues_through_a_short_outage(clock):
    assert list(islice(poll(master(clock, 2, 30), every_s=1), 4)) == [0, 1, 30, 31]


def test_a_long_outage_is_raised(clock):
    with pytest.raises(UnavailableError):
        list(poll(master(clock, 2, 100), every_s=1))
    assert clock.now_s == 32


def test_the_timeout_ends_polling_even_during_an_outage(clock):
    assert list(poll(master(clock, 2, 100), every_s=1, timeout_s=5)) == [0, 1]
    assert clock.now_s == 5


def test_a_refusal_is_raised_at_once(clock):
    def refuse():
        raise RefusedError("the token is revoked")

    with pytest.raises(RefusedError):
        next(poll(refuse))
