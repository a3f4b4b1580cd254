"""Which master an agent tries next, and when. The pauses are random, so that a whole cell never calls at once."""

import random
from collections.abc import Sequence

from websockets.exceptions import InvalidStatus

from packhorse.model.backoff import Backoff
from packhorse.wire.api import LEADER_HEADER
from packhorse.wire.link import Poll

_BACKOFF = Backoff(first_s=0.25, longest_s=3.0, jitter=(0.2, 1.0))
_FIRST_MESSAGE_S = 30.0


class Redial:
    def __init__(self, urls: Sequence[str]) -> None:
        self._urls, self.url, self._untried = urls, urls[0], list(urls[1:])
        self._tried = {self.url}  # in this round
        self._failed_rounds, self._spread_s, self._was_linked = 0, 0.0, False
        self.silence_timeout_s = _FIRST_MESSAGE_S  # with a link that has gone quiet

    @property
    def dial_s(self) -> float:
        """The longest wait for a master to pick up. In a large cell it may have many others to answer."""
        return 5 + self._spread_s / 2

    def polled(self, poll: Poll) -> None:
        self.silence_timeout_s, self._spread_s = max(2 * poll.interval_s + 1, 5), poll.spread_s
        self._failed_rounds, self._was_linked = 0, True

    def failed(self, error: Exception) -> float:
        """Move on, and return the pause. A standby names the leader, and the one that has just failed is tried last."""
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
