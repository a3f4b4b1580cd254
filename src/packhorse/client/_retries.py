"""Decides whether a failed call is retried, for how long, and after what pause."""

import random
import time

import httpx

from packhorse.model.backoff import Backoff

_CONNECT_S = 5.0
# The timeout of a first try when there are other masters to try. It doubles after each timeout, so that a master
# which is only slow can still answer.
_FIRST_TRY_S = 2.0
_NEVER_SENT = httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout


class RetryState:
    """Tracks the tries of one call.

    `after_refusal` and `after_error` return the pause before the next try, or None if the call should fail.
    """

    def __init__(self, masters: int, timeout_s: float, retry_s: float, *, repeatable: bool) -> None:
        self._masters = masters
        self._repeatable = repeatable
        self._end_s = time.monotonic() + timeout_s
        self._retry_until_s = time.monotonic() + min(retry_s, timeout_s)
        self._try_s = _FIRST_TRY_S if masters > 1 and repeatable else timeout_s
        self._unreachable: set[str] = set()
        self.in_doubt = False  # whether a master may have carried out one of the tries
        self._answered = False

    def timeout(self, slow_s: float) -> httpx.Timeout:
        """Return the timeouts for the next try. `slow_s` is extra time for a call that is expected to take long."""
        left_s = max(self._end_s - time.monotonic(), 0.1)
        connect_s = _FIRST_TRY_S if self._masters > 1 else _CONNECT_S
        return httpx.Timeout(min(self._try_s + slow_s, left_s), connect=min(connect_s, left_s))

    def after_refusal(self, reply: httpx.Response) -> float | None:
        """Handle an error reply. A 429 is retried, and so is a 502, 503 or 504 if the call is repeatable."""
        self._answered = True
        self.in_doubt |= reply.is_server_error
        wait_s = int(text) if (text := reply.headers.get("Retry-After", "")).isdecimal() else 1
        if reply.status_code == 429:
            return self._pause(wait_s, self._retry_until_s)
        if self._repeatable and reply.status_code in (502, 503, 504):
            return self._pause(wait_s if wait_s > 1 else 0.1, self._retry_until_s)
        return None

    def after_error(self, url: str, error: httpx.HTTPError) -> float | None:
        """Handle a try that got no reply.

        If no master has even accepted a connection, the cell is down or the address is wrong, so the call fails at
        once.
        """
        if isinstance(error, _NEVER_SENT):
            self._unreachable.add(url)
            if len(self._unreachable) < self._masters:
                return self._pause(0, self._end_s)
            return self._pause(0.1, self._retry_until_s) if self._answered or self.in_doubt else None
        self.in_doubt = True
        if not self._repeatable:
            return None
        if isinstance(error, httpx.TimeoutException):
            self._try_s *= 2
            return self._pause(0.05, self._end_s)
        return self._pause(0.05, self._retry_until_s)

    def _pause(self, pause_s: float, until_s: float) -> float | None:
        backoff = Backoff(first_s=pause_s, longest_s=pause_s, jitter=(1.0, 1.5))
        return backoff.jittered_s(1, random.random()) if time.monotonic() + pause_s < until_s else None
