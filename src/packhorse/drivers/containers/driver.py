"""What a machine's containers have in common: the engine, whether it can be used, and their addresses."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from packhorse.drivers.containers.config import AGENT_LABEL, ATTEMPT_LABEL
from packhorse.drivers.containers.engine import EngineClient, EngineDownError, EngineError
from packhorse.drivers.containers.images import Images
from packhorse.drivers.host import Host
from packhorse.drivers.sandbox import CannotStartError, DnsConfig
from packhorse.logbook import event
from packhorse.supervisor.local_assignment import LocalAssignment

_PING_S, _RETRY_S = 2.0, 0.5
_ENGINE_WAIT_S = 15.0
_PROMPT_S = 1.0

log = logging.getLogger(__name__)


class ListedContainer(NamedTuple):
    name: str
    attempt: str  # its name
    runs: bool


class ContainerDriver:
    def __init__(self, host: Host, socket: Path, runtime: str | None = None) -> None:
        """With `runtime`, every container here runs under that one."""
        self.host, self.engine, self.runtime = host, EngineClient(socket), runtime
        self.images = Images(self.engine, host.cache)
        self.trouble = f"the container engine at {socket} has not been tried yet"
        self.addresses: dict[int, str] = {}  # of running assignments; empty if only its published ports can be reached
        self.on_move: Callable[[], None] = lambda: None
        self.naming: Callable[[str], DnsConfig | None] = lambda namespace: None
        self.needs_hairpin = False
        self.spared: Collection[int] = ()  # assignments that may yet be adopted, and so are not swept up
        self.stats_lock = asyncio.Lock()
        self._usable = asyncio.Event()

    @property
    def runtimes(self) -> tuple[str, ...]:
        return () if self.trouble else (self.runtime,) if self.runtime else self.engine.facts.runtimes

    async def look(self) -> bool:
        """Return whether the engine has come or gone."""
        before = self.trouble
        try:
            await (self.engine.greet() if self.trouble else self.engine.ping())
            self.trouble = ""
            if self.runtime and self.runtime not in (known := self.engine.facts.runtimes):
                self.trouble = f"the container engine cannot use the runtime {self.runtime}; it has {', '.join(known)}"
        except (EngineDownError, EngineError) as error:
            self.trouble = f"the container engine at {self.engine.socket} cannot be used: {error}"
        (self._usable.clear if self.trouble else self._usable.set)()
        if self.trouble != before:
            log.info(
                "%s",
                self.trouble or f"the container engine at {self.engine.socket} is ready",
                extra=event("engine.changed", usable=not self.trouble),
            )
            self.on_move()  # its bridge may be new
        return self.trouble != before

    async def watch(self, on_change: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(_RETRY_S if self.trouble else _PING_S)
            if await self.look():
                on_change()

    async def answers_promptly(self) -> bool:
        began_s = time.monotonic()
        with contextlib.suppress(OSError):
            if not self.trouble:
                await self.engine.ping()
                return time.monotonic() - began_s < _PROMPT_S
        return False

    @contextlib.asynccontextmanager
    async def needing_engine(self) -> AsyncIterator[None]:
        """For an attempt that has yet to start anything, and so can as well go to another machine."""
        try:
            async with asyncio.timeout(_ENGINE_WAIT_S):
                await self._usable.wait()
            yield
        except (TimeoutError, EngineDownError) as error:
            reason = self.trouble or f"the container engine failed: {error}"
            raise CannotStartError(reason, displaced=True) from None

    def note_address(self, assignment: LocalAssignment, address: str | None) -> None:
        if address is None:
            self.addresses.pop(assignment.id, None)
        else:
            self.addresses[assignment.id] = address
        self.on_move()

    async def remove(self, container: str) -> bool:
        """Returns whether it has gone."""
        try:
            await self.engine.call("DELETE", f"/containers/{container}", force=1, v=1)
        except (EngineDownError, EngineError) as error:
            return isinstance(error, EngineError) and error.status == 404
        return True

    async def published(self) -> dict[int, tuple[str, int]]:
        """The address and port behind each port that the container of any agent has on this computer."""
        labelled = msgspec.json.encode({"label": [AGENT_LABEL]}).decode()
        return {
            port["PublicPort"]: (network["IPAddress"], port["PrivatePort"])
            for each in await self.engine.call("GET", "/containers/json", filters=labelled) or ()
            for network in ((each.get("NetworkSettings") or {}).get("Networks") or {}).values()
            for port in each.get("Ports") or ()
            if network.get("IPAddress") and port.get("PublicPort")
        }

    async def sweep(self, attempts: Callable[[], Collection[str]]) -> None:
        """Remove this agent's containers of other attempts. `attempts` is asked after the engine has answered."""
        spared = tuple(f"{self.host.mark}-{each}-" for each in self.spared)
        for each in await self.listed():
            if each.attempt not in attempts() and not each.attempt.startswith(spared):
                await self.remove(each.name)

    async def listed(self) -> list[ListedContainer]:
        """This agent's containers, running or not."""
        ours = msgspec.json.encode({"label": [f"{AGENT_LABEL}={self.host.mark}"]}).decode()
        return [
            ListedContainer(each["Names"][0].lstrip("/"), labels.get(ATTEMPT_LABEL, ""), each["State"] == "running")
            for each in await self.engine.call("GET", "/containers/json", all=1, filters=ours) or ()
            if (labels := each.get("Labels") or {}).get(AGENT_LABEL) == self.host.mark and each.get("Names")
        ]
