"""The three ways to call a cell, and one operation written in each of them."""

import os
import ssl
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from benchmarks import rig
from packhorse.client import Client

INTERFACES = ("cli", "sdk", "api")
TIMEOUT_S = 600


class Api:
    """A plain HTTP client with the operator's token. It decodes every reply, as a program would."""

    def __init__(self, master: rig.Master) -> None:
        settings = master.settings
        self.http = httpx.Client(
            base_url=settings.url,
            verify=ssl.create_default_context(cafile=settings.ca_file),
            headers={"Authorization": f"Bearer {settings.token}"},
            trust_env=False,
            timeout=TIMEOUT_S,
        )

    def send(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        return _decoded(self.http.request(method, path, json=body, params=query or None))

    def pages(self, path: str, **query: Any) -> list[Any]:
        reply = self.http.get(path, params=query or None)
        pages = [_decoded(reply)]
        while following := reply.links.get("next"):
            pages.append(_decoded(reply := self.http.get(following["url"])))
        return pages

    def lines(self, path: str, **query: Any) -> Iterator[str]:
        with self.http.stream("GET", path, params=query) as reply:
            yield from filter(None, reply.raise_for_status().iter_lines())


def _decoded(reply: httpx.Response) -> Any:
    if not reply.is_success:
        raise rig.RigError(f"{reply.request.method} {reply.url.path} answered {reply.status_code}: {reply.text[:500]}")
    return reply.json() if reply.content and "json" in reply.headers.get("Content-Type", "") else reply.text


def get(path: str, **query: Any) -> Callable[[Api], object]:
    """Describe a request for all the pages of a reply."""
    return lambda api: api.pages(path, **query)


def post(path: str, body: object = None) -> Callable[[Api], object]:
    return send("POST", path, body)


def send(method: str, path: str, body: object = None) -> Callable[[Api], object]:
    return lambda api: api.send(method, path, body)


@dataclass(frozen=True)
class Call:
    """One operation in each interface that offers it.

    `cli` holds the arguments of `packhorse`. For a command that keeps running, it is a function that starts it.
    """

    cli: Sequence[str | int | Path] | Callable[[], object] | None = None
    sdk: Callable[[Client], object] | None = None
    api: Callable[[Api], object] | None = None


class Caller:
    """Makes calls to one master, as its operator."""

    def __init__(self, master: rig.Master) -> None:
        self._settings_file = master.directory / "client.toml"
        settings = master.settings
        self.client = Client(settings.url, settings.token, settings.ca_file, timeout_s=TIMEOUT_S)
        self.api = Api(master)

    def close(self) -> None:
        self.client.close()
        self.api.http.close()

    def connect(self) -> None:
        """Open the connections again if they have been idle for too long, so that no call pays for a handshake."""
        self.client.whoami()
        self.api.send("GET", "/v1/caller")

    def make(self, call: Call, interface: str) -> object:
        """Make a call, and return the whole reply."""
        if interface == "cli" and call.cli:
            return call.cli() if callable(call.cli) else self.run(*call.cli)
        if interface == "sdk" and call.sdk:
            reply = call.sdk(self.client)
        elif interface == "api" and call.api:
            reply = call.api(self.api)
        else:
            raise rig.RigError(f"the call has no form for the interface {interface}")
        return list(reply) if isinstance(reply, Iterator) else reply

    def run(self, *arguments: str | int | Path) -> str:
        """Run a command, and return what it printed for a person to read."""
        words = [str(each) for each in arguments]
        ended = subprocess.run(
            [rig.PACKHORSE, *words],
            env=os.environ | {"PACKHORSE_CONFIG": str(self._settings_file)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        if ended.returncode:
            raise rig.RigError(f"`packhorse {words[0]}` exited with {ended.returncode}: {ended.stderr[-500:]}")
        return ended.stdout + ended.stderr
