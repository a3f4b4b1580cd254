"""Chooses which master an agent tries next, and when. Pauses are jittered, so that agents do not all call at once."""

import random
from collections.abc import Sequence

from websockets.exceptions import InvalidStatus

from packhorse.model.backoff import Backoff
from packhorse.wire.api import LEADER_HEADER
from packhorse.wire.link import Poll

_BACKOFF = Backoff(first_s=0.25, longest_s=3.0, jitter=(0.2, 1.0))
_FIRST_MESSAGE_S = 30.0


class Redial:
    """The reconnection state of one agent. It tries each master once in a round, and pauses between rounds."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._urls = urls
        self.url = urls[0]
        self._untried = list(urls[1:])
        self._tried = {self.url}  # in this round
        self._failed_rounds = 0
        self._spread_s = 0.0
        self._was_linked = False
        self.silence_timeout_s = _FIRST_MESSAGE_S  # how long to wait for a message before reconnecting

    @property
    def dial_s(self) -> float:
        """The time-out for connecting. It is longer in a large cell, where the master has many agents to answer."""
        return 5 + self._spread_s / 2

    def polled(self, poll: Poll) -> None:
        self.silence_timeout_s, self._spread_s = max(2 * poll.interval_s + 1, 5), poll.spread_s
        self._failed_rounds, self._was_linked = 0, True

    def failed(self, error: Exception) -> float:
        """Move on to the next master, and return the pause before trying it.

        If a standby has named the leader, the leader is next. The master that has just failed is tried last.
        """
        hint = error.response.headers.get(LEADER_HEADER, "") if isinstance(error, InvalidStatus) else ""
        pause_s, self.silence_timeout_s = 0.0, _FIRST_MESSAGE_S
        if hint.startswith("https://") and hint not in self._tried:
            self._untried.insert(0, hint)
        if self._was_linked or not (set(self._untried) - self._tried):
            self._failed_rounds, self._was_linked = self._failed_rounds + 1, False
            pause_s = _BACKOFF.jittered_s(self._failed_rounds, random.random(), spread_s=self._spread_s)
            self._untried, self._tried = sorted(self._urls, key=lambda url: url == self.url), set()
        self.url = next(url for url in self._untried if url not in self._tried)
        self._tried.add(self.url)
        return pause_s
