"""Lets a browser act for a token that it never sees. A single-use link gets it a session that lasts 12 hours.

A session is the token's digest and an expiry time, sealed with the cell's key. So every master accepts it, nothing is
stored, and it ends when its token does. The browser sends it as a bearer token, never as a cookie. Another site
therefore cannot make the browser send it, and it does not reach tasks that listen on other ports of the same host.
"""

import base64
import secrets
import time
from typing import NamedTuple

from packhorse.master.crypto.keys import Keys
from packhorse.master.crypto.vault import WrongKeyError
from packhorse.master.http.asgi import HttpError
from packhorse.model.event import BusyError
from packhorse.wire.api import SESSIONS_PATH
from packhorse.wire.tokens import digest

LINK_LIFE_S = 600.0
SESSION_LIFE_S = 12 * 3600.0
_MOST_LINKS = 100  # the most unused links that one token may have
_PREFIX = "session."


def is_session(authorization: str) -> bool:
    return authorization.partition(" ")[2].strip().startswith(_PREFIX)


class _Link(NamedTuple):
    holder: str
    until_s: float


class BrowserSessions:
    """Issues sign-in codes and sessions. A `holder` is the digest of the token that a code or session acts for."""

    def __init__(self, keys: Keys, plain_url: str | None = None) -> None:
        self._keys = keys
        self.plain_url = plain_url
        self._links: dict[str, _Link] = {}  # by the digest of the code

    def new_code(self, holder: str) -> str:
        now_s = time.monotonic()
        self._links = {key: each for key, each in self._links.items() if each.until_s > now_s}
        if sum(each.holder == holder for each in self._links.values()) >= _MOST_LINKS:
            raise BusyError(f"the token has {_MOST_LINKS} sign-in links that have not been used", 60)
        self._links[digest(code := secrets.token_urlsafe(24))] = _Link(holder, now_s + LINK_LIFE_S)
        return code

    def begin(self, code: str, until_wall_s: float) -> str:
        """Use up a sign-in code, and return a session."""
        holder = self._holder_of_code(code)
        del self._links[digest(code)]
        sealed = self._keys.vault.seal(_PREFIX, f"{holder} {until_wall_s:.0f}".encode())
        return _PREFIX + base64.urlsafe_b64encode(sealed).decode()

    def holder(self, token: str, path: str) -> str:
        """Return the digest of the real token behind a token, session or sign-in code that was sent to this path."""
        if path == SESSIONS_PATH:
            return self._holder_of_code(token)
        if not token.startswith(_PREFIX):
            return digest(token)
        try:
            sealed = base64.urlsafe_b64decode(token.removeprefix(_PREFIX))
            holder, until_wall_s = self._keys.vault.open(_PREFIX, sealed).decode().split()
        except (WrongKeyError, ValueError):
            return digest(token)
        if time.time() > float(until_wall_s):
            raise HttpError(401, "the session is over; get a new link with `packhorse ui`")
        return holder

    def _holder_of_code(self, code: str) -> str:
        if (link := self._links.get(digest(code))) is None or link.until_s < time.monotonic():
            raise HttpError(401, "this link has been used, or has expired; get a new one with `packhorse ui`")
        return link.holder
