"""Serves the dashboard's files. They contain no data from the cell, so they need no token and no leader."""

import hashlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

_App = Callable[[Any, Any, Any], Awaitable[None]]
_ROOT = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# With no trusted type allowed, a browser refuses every way of turning text into markup or code.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class _File(NamedTuple):
    content: bytes
    tag: bytes
    headers: list[tuple[bytes, bytes]]

    @classmethod
    def read(cls, path: Path) -> "_File":
        content = path.read_bytes()
        tag = f'"{hashlib.sha256(content).hexdigest()[:16]}"'
        own = {"content-type": f"{_TYPES[path.suffix]}; charset=utf-8", "etag": tag}
        return cls(content, tag.encode(), [(name.encode(), value.encode()) for name, value in (_HEADERS | own).items()])


class DashboardSite:
    """Middleware that serves the dashboard's files, and passes every other request to the API."""

    def __init__(self, api: _App) -> None:
        paths = (each for each in _ROOT.rglob("*") if each.suffix in _TYPES)
        self._api = api
        self._files = {f"/static/{each.relative_to(_ROOT)}": _File.read(each) for each in paths}
        self._files["/"] = self._files.pop("/static/index.html")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if (file := self._files.get(scope["path"])) is None or scope["method"] not in ("GET", "HEAD"):
            await self._api(scope, receive, send)
            return
        is_known = (b"if-none-match", file.tag) in scope["headers"]
        length = [] if is_known else [(b"content-length", b"%d" % len(file.content))]
        await send(
            {"type": "http.response.start", "status": 304 if is_known else 200, "headers": file.headers + length}
        )
        await send({"type": "http.response.body", "body": b"" if is_known else file.content})
