"""One attempt's containers. The first part that stays holds the network, and the others join it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from packhorse.drivers.containers.config import AGENT_LABEL, ATTEMPT_LABEL, Setting, container_config, environment
from packhorse.drivers.containers.driver import ContainerDriver
from packhorse.drivers.containers.engine import EngineDownError, EngineError, Json
from packhorse.drivers.containers.hairpin import allow_hairpin
from packhorse.drivers.containers.output import OutputCopy
from packhorse.drivers.containers.processes import Process, locate
from packhorse.drivers.containers.running import RunningContainer
from packhorse.drivers.containers.session import ContainerSession
from packhorse.drivers.containers.trace import Trace
from packhorse.drivers.counters import Counters, Tally
from packhorse.drivers.host import check_ports_are_free
from packhorse.drivers.sandbox import CannotStartError, PartExit, Session, Tell
from packhorse.drivers.standing import Standing
from packhorse.logbook import event
from packhorse.model.parts import SCRATCH, Command, Container, Network, Part, Role
from packhorse.model.supplies import Supplies
from packhorse.supervisor.duty import Duty
from packhorse.supervisor.environment import arguments, files

_T = TypeVar("_T")
_RETRY_S = 0.5
_RETURN_S = 5.0  # for an engine that was only out of reach to say how a container ended
_SIGKILL = 137
_STOPPED_WITH_ENGINE = PartExit(None, detail="it was stopped with its container engine", with_the_rest=True)

log = logging.getLogger(__name__)


class ContainerSandbox:
    def __init__(self, driver: ContainerDriver, duty: Duty) -> None:
        self._driver, self._engine, self._host, self._duty = driver, driver.engine, driver.host, duty
        self._attempt, self._name = duty.progress.attempt, driver.host.attempt_name(duty)
        self._network_owner = next(each for each in duty.template.parts if each.role is not Role.INIT)
        self._copies: dict[str, OutputCopy] = {}
        self._containers: dict[str, RunningContainer] = {}  # by part; one that has ended still holds its layer
        self._tally = Tally()
        self._stop_signals: dict[str, str] = {}
        self._signalling: set[asyncio.Task[None]] = set()
        self._away_since_s: dict[str, float] = {}  # by part, while the engine does not answer
        self._killed, self._inner_address = False, ""
        self.on_trouble: Tell = lambda ailment: None

    def has_begun(self, part: Part) -> bool:
        with contextlib.suppress(OSError):
            return (self._host.directory(self._duty, part.name) / "created").read_text() == str(self._attempt)
        return False

    async def resolve(self, tell: Tell) -> dict[str, str]:
        supplies, images = self._supplies, self._driver.images
        async with self._driver.needing_engine():
            return {each: await images.resolve(supplies, each, tell) for each in supplies.unpinned}

    async def fetch(self, tell: Tell) -> None:
        async with self._driver.needing_engine():
            for image in self._supplies.images:
                await self._driver.images.fetch(self._supplies, image, tell)

    async def start(self, part: Part) -> int | None:
        container, directory = self._container(part), self._host.directory(self._duty, part.name)
        directory.mkdir(0o700, exist_ok=True)
        if not self.has_begun(part):
            async with self._driver.needing_engine():
                await self._create(part)
            (directory / "created").write_text(str(self._attempt))
        copy = self._copies[part.name] = OutputCopy(self._engine, container, directory)
        try:
            found = await self._while_it_may_run(part, partial(self._bring_up, part, copy))
        except EngineError as error:
            copy.close()
            taken = "already in use" in str(error) or "already allocated" in str(error)
            raise CannotStartError(f"the engine could not start it: {error}", displaced=taken) from None
        if found is None or not found["State"]["Running"]:
            return None
        self._stop_signals[part.name] = str(found["Config"].get("StopSignal") or "SIGTERM")
        process = await self._locate(part, found)
        self._containers[part.name] = RunningContainer(self._driver, found, process)
        self._containers[part.name].weigh(Standing.of(self._duty))
        if self._network_of(part) is None:
            await self._take_network(part, found, process)
        return int(found["State"]["Pid"])

    async def wait(self, part: Part) -> PartExit:
        while True:
            try:
                ended = await self._while_it_may_run(part, partial(self._await_exit, part))
            except EngineError:
                await asyncio.sleep(_RETRY_S)
            else:
                if part.name in self._containers:
                    self._containers[part.name].close()
                await self._copies[part.name].finish()
                return ended or _STOPPED_WITH_ENGINE

    def signal(self, part: Part, *, kill: bool) -> None:
        """The supervisor keeps the time, so the engine's own stop, with its time-out, is never used."""

        async def send() -> None:
            name = "SIGKILL" if kill else self._stop_signals.get(part.name, "SIGTERM")
            with contextlib.suppress(EngineError):  # it has ended already
                await _patiently(
                    partial(self._engine.call, "POST", f"/containers/{self._container(part)}/kill", signal=name)
                )

        self._killed |= kill
        if kill and self._duty.ousted and part.name in self._containers:
            self._containers[part.name].kill()
        self._signalling.add(asyncio.create_task(send()))

    def read(self) -> Counters | None:
        parts = {name: found for name, each in self._containers.items() if each.runs and (found := each.gauge.read())}
        return self._tally.add(parts) if parts else None

    async def layer_bytes(self) -> int:
        return sum([await each.layer_bytes() for each in list(self._containers.values())])

    def weigh(self) -> None:
        for each in self._containers.values():
            if each.runs:
                each.weigh(Standing.of(self._duty))

    def addresses(self, port: str) -> list[tuple[str, int]]:
        """Docker's proxy accepts a connection to a published port whether or not anything is behind it."""
        outer, inner = self._duty.port_pairs[self._duty.template.port_names.index(port)]
        if self._inner_address:
            return [(self._inner_address, inner)]
        return [(each, outer) for each in dict.fromkeys(filter(None, ("127.0.0.1", self._host.address)))]

    async def run_beside(self, part: Part, command: Command, terminal: str | None) -> Session:
        argv = arguments(command, environment(self._duty, part, self._host.machine, self._host.address))
        return await ContainerSession.open(self._engine, self._container(part), argv, terminal)

    async def close(self) -> None:
        """What the engine is not there to remove now is swept up later."""
        for each in self._signalling:
            each.cancel()
        for container in self._containers.values():
            container.close()
        self._driver.note_address(self._duty, None)
        for part in reversed(self._duty.template.parts):
            await self._driver.remove(self._container(part))

    @property
    def _supplies(self) -> Supplies:
        return self._duty.template.supplies or Supplies(self._duty.template.job.namespace)

    def _container(self, part: Part) -> str:
        return f"{self._name}-{part.name}"

    def _network_of(self, part: Part) -> str | None:
        parts, options = self._duty.template.parts, self._duty.template.container
        joins = parts.index(part) > parts.index(self._network_owner)
        on_host = options and options.network is Network.HOST
        return self._container(self._network_owner) if joins and not on_host else None

    async def _create(self, part: Part) -> None:
        if part == self._network_owner and self._attempt == self._duty.slot.attempt:
            check_ports_are_free(self._duty)
        _check_mounts(self._duty.template.container or Container())
        await self._driver.remove(self._container(part))  # an agent may have died just after making it
        try:
            image = await self._engine.call("GET", f"/images/{self._supplies.pin_of(part.image or '')}/json")
            config = container_config(self._setting, part, image, self._network_of(part))
            await self._engine.call("POST", "/containers/create", config, name=self._container(part))
        except EngineError as error:
            raise CannotStartError(f"the engine could not make its container: {error}") from None

    async def _bring_up(self, part: Part, copy: OutputCopy) -> Json | None:
        container = self._container(part)
        found = await self._engine.find(f"/containers/{container}/json")
        if found and found["State"]["StartedAt"].startswith("0001-"):
            Trace(self._attempt, await self._engine.incarnation()).save(self._host.directory(self._duty, part.name))
            await copy.from_the_start()
            await self._engine.call("POST", f"/containers/{container}/start")
            return await self._engine.find(f"/containers/{container}/json")
        await copy.resume(running=bool(found and found["State"]["Running"]))
        return found

    async def _locate(self, part: Part, found: Json) -> Process | None:
        process = await asyncio.to_thread(locate, found["State"]["Pid"], found["Id"])
        if process and (trace := self._trace(part)):
            with contextlib.suppress(OSError):  # a full disk is no reason to end what runs
                structs.replace(trace, process=process).save(self._host.directory(self._duty, part.name))
        return process

    async def _take_network(self, part: Part, found: Json, process: Process | None) -> None:
        networks = found["NetworkSettings"].get("Networks")
        if networks and not self._engine.facts.is_rootless:
            self._inner_address = next(iter(networks.values())).get("IPAddress", "")
        self._driver.note_address(self._duty, self._inner_address)
        serves = part == self._network_owner and self._inner_address and self._duty.slot.ports
        if serves and process and self._driver.needs_hairpin:
            try:
                await asyncio.to_thread(allow_hairpin, process.pid)
            except OSError as error:
                if not process.has_ended:
                    log.warning(
                        "%s may not reach its own service address: %s",
                        self._duty.template.job,
                        error,
                        extra=event("hairpin.failed", job=self._duty.template.job, task=self._duty.slot.task),
                    )

    async def _await_exit(self, part: Part) -> PartExit:
        """The state is the truth. A wait can answer 0 for a container that was removed, or never started."""
        path = f"/containers/{self._container(part)}"
        while True:
            found = await self._engine.find(f"{path}/json")
            running = bool(found and (found["State"]["Running"] or found["State"]["Status"] == "stopping"))
            if part.name in self._away_since_s:
                await self._copies[part.name].resume(running=running)
                del self._away_since_s[part.name]
            if not running:
                return await self._exit(part, found)
            if part.role is Role.MAIN:
                self.on_trouble("")
            await self._engine.call("POST", f"{path}/wait", slow=True)

    async def _while_it_may_run(self, part: Part, request: Callable[[], Awaitable[_T]]) -> _T | None:
        """None if it has gone with its engine. One that hangs or was killed leaves its containers running."""
        while True:
            with contextlib.suppress(EngineDownError):
                return await request()
            away_s = time.monotonic() - self._away_since_s.setdefault(part.name, time.monotonic())
            if (trace := self._trace(part)) and (trace.incarnation or trace.has_ended):
                if part.role is not Role.INIT:
                    self.on_trouble("its container engine has stopped")
                if trace.incarnation and trace.has_ended and away_s >= _RETURN_S:
                    return None
            await asyncio.sleep(_RETRY_S)

    def _trace(self, part: Part) -> Trace | None:
        return Trace.load(self._host.directory(self._duty, part.name), self._attempt)

    @cached_property
    def _setting(self) -> Setting:
        duty, host, template = self._duty, self._host, self._duty.template
        volumes, own = host.volumes_of(duty), host.workspace.for_containers(duty.id, files(template))
        shared = host.workspace.shared(duty.id, (template.container or Container()).shared)
        labels = {AGENT_LABEL: host.mark, ATTEMPT_LABEL: self._name}
        labels["packhorse.task"] = f"{template.job.namespace}/{template.job.name}/{duty.slot.task}"
        return Setting(
            duty=duty,
            machine=host.machine,
            address=host.address,
            labels=labels,
            facts=self._engine.facts,
            user=host.user(duty),
            runtime=self._driver.runtime,
            writable={SCRATCH: own.pop(SCRATCH)} | volumes | shared,
            read_only=own | host.artifacts.places(template),
            naming=self._driver.naming(template.job.namespace),
        )

    async def _exit(self, part: Part, found: Json | None) -> PartExit:
        facts, trace = self._engine.facts, self._trace(part)
        if found is None or found["State"]["Status"] in ("removing", "dead"):
            return PartExit(None, detail="its container was removed by something else")
        if trace and trace.incarnation != await self._engine.incarnation():
            return _STOPPED_WITH_ENGINE  # even a code of 0 may say only that it obeyed SIGTERM
        state: dict[str, Any] = found["State"]
        if state["ExitCode"] < 0 or state["Status"] == "created":
            return PartExit(None, detail="it ended unobserved, as in a reboot")
        unexplained = state["ExitCode"] == _SIGKILL and not self._killed and self._duty.template.limits.memory_bytes
        return PartExit(state["ExitCode"], bool(state["OOMKilled"] or (unexplained and not facts.reports_oom)))


def _check_mounts(options: Container) -> None:
    """Podman would make what is missing."""
    for mount in options.mounts.values():
        try:
            Path(mount.host).stat()
        except (FileNotFoundError, NotADirectoryError):
            raise CannotStartError(f"its machine has no {mount.host}; make it, or correct container.mounts") from None
        except PermissionError:  # the engine may see more than the agent
            continue


async def _patiently(request: Callable[[], Awaitable[_T]]) -> _T:
    """Nothing can be said of a container that may be running until its engine is back."""
    while True:
        with contextlib.suppress(EngineDownError):
            return await request()
        await asyncio.sleep(_RETRY_S)
