"""Takes one attempt through its parts, in any driver's sandbox: fetch, start in order, stop in reverse.

An agent that restarts runs this again from the top. Starting a part that has begun only finds it, and a part's
exit is kept until the attempt is over, so that is all there is to resuming.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from itertools import zip_longest

import msgspec

from packhorse.drivers import probes
from packhorse.drivers.host import Host
from packhorse.drivers.logs import remark
from packhorse.drivers.places import tree_bytes
from packhorse.drivers.sandbox import CANNOT_START, CannotStartError, PartExit, Sandbox
from packhorse.logbook import event
from packhorse.model.attempt import Phase
from packhorse.model.health import Check
from packhorse.model.parts import Part, Role
from packhorse.model.quantities import format_duration
from packhorse.supervisor.duty import Broken, Checked, Duty, Exited, Observation, Preparing, Ready, Started, Verb
from packhorse.supervisor.meter import Reading

_TOGETHER_S = 0.5  # a sidecar that ends this close to the main part is not blamed
_READY_POLL_S = 0.1
_SIDECAR_GRACE_S = 2.0  # the least that they get, if the main part uses up the job's

log = logging.getLogger(__name__)


class _InterruptedError(Exception):
    """It was told to stop before its main part began."""


class Attempt:
    def __init__(self, duty: Duty, sandbox: Sandbox, host: Host, notify: Callable[[Observation], None]) -> None:
        self.sandbox, self.duty, self._host, self._notify = sandbox, duty, host, notify
        self._key = duty.id, duty.progress.attempt
        self._started: dict[str, tuple[Part, asyncio.Task[PartExit]]] = {}
        self._lead: Part | None = None  # the init step or the main part that runs now
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._pinned = asyncio.Event()
        self._signalled = self._killed = self._closed = False
        self._told_to_stop: set[str] = set()  # sidecars
        self._pull_s = 0.0
        self._ailment: str | None = None
        sandbox.on_trouble = self._take_trouble
        if duty.progress.phase is Phase.STOPPING:
            self._stopping.set_result(None)

    async def run(self) -> None:
        try:
            exited = await self._in_order()
        except _InterruptedError:
            exited = Exited(*self._key, None)
        except Exception as error:  # one task's trouble must not bring down the agent
            exited = self._failure(error)
        await self._wind_down()
        if self.duty.ousted:
            remark(self._host.directory(self.duty), f"evicted: {self.duty.ousted}")
        self._notify(exited)
        await self.sandbox.close()
        self._closed = True

    def read(self, disk_bytes: int) -> Reading | None:
        if (counters := self.sandbox.read()) is None:
            return None
        memory_bytes, cpu_s, *delays_s = counters
        return Reading(*self._key, cpu_s, memory_bytes, disk_bytes, *delays_s)

    async def disk_bytes(self) -> int:
        """It takes as long as there are files. Volumes and artifacts are only linked or mounted, and do not count."""
        scratch_bytes = await asyncio.to_thread(tree_bytes, self._host.workspace.directory(self.duty))
        return scratch_bytes + await self.sandbox.layer_bytes()

    @property
    def holds_disk(self) -> bool:
        return not self._closed or self._host.workspace.directory(self.duty).exists()

    def running_part(self, name: str) -> Part | None:
        part, ending = self._started.get(name, (None, None))
        return part if ending and not ending.done() else None

    def proceed(self) -> None:
        self._pinned.set()

    def terminate(self) -> None:
        duty, self._signalled = self.duty, True
        if not self._stopping.done():
            self._stopping.set_result(None)
        if duty.evicted_s is not None and duty.kill_at_s is not None:
            deadline = round(time.time() + duty.kill_at_s - time.monotonic(), 3)
            text = msgspec.json.encode({"notice_s": duty.template.notice_s, "deadline": deadline}) + b"\n"
            with contextlib.suppress(OSError):  # on a full disk the signal is still sent
                self._host.workspace.give_notice(duty, self._host.user(duty), text)
        if self._lead:
            self.sandbox.signal(self._lead, kill=False)

    def kill(self) -> None:
        self._killed = True
        if not self._stopping.done():
            self._stopping.set_result(None)
        # The end of a notice is a promise, and a shortage cannot wait.
        at_once = self.duty.evicted_s is not None or self.duty.ousted
        for part, ending in reversed(self._started.values()):
            if ending.done():
                continue
            if part.role is Role.SIDECAR and not at_once:
                self._ask_to_stop(part)
                asyncio.get_running_loop().call_later(_SIDECAR_GRACE_S, self._kill_if_running, part)
            else:
                self.sandbox.signal(part, kill=True)

    async def check(self, verb: Verb, check: Check) -> None:
        self._notify(Checked(*self._key, verb, await self._probe(self.duty.template.parts[-1], check)))

    async def _in_order(self) -> Exited:
        parts = self.duty.template.parts
        begun = {each.name for each in parts if self.duty.started_s is not None or self.sandbox.has_begun(each)}
        if len(begun) < len(parts) and self.duty.template.supplies and not self._stopping.done():
            await self._unless_stopped(self._fetch())
        for part, following in zip_longest(parts, parts[1:]):
            if part.name not in begun and self._stopping.done():
                raise _InterruptedError
            pid = await self._start(part)
            if following and following.name in begun:
                continue
            if part.role is Role.SIDECAR:
                await self._await_ready(part)
                continue
            if part.role is Role.INIT:
                self._tell(f"running {part.title}")
            elif pid is not None:
                self._notify(Started(*self._key, pid, pull_s=self._pull_s))
            ended = await self._follow(part)
            if part.role is Role.INIT and (ended.code != 0 or ended.out_of_memory):
                return Exited(*self._key, ended.code, ended.out_of_memory, _ending(part, ended))
        return Exited(*self._key, ended.code, ended.out_of_memory, ended.detail)

    async def _fetch(self) -> None:
        duty, began_s = self.duty, time.monotonic()
        self._tell("getting ready")
        if resolved := await self.sandbox.resolve(self._tell):
            self._notify(Preparing(*self._key, "waiting for the master to pin its image", resolved))
        while duty.template.supplies and duty.template.supplies.unpinned:
            await self._pinned.wait()
            self._pinned.clear()
        await self.sandbox.fetch(self._tell)
        for artifact in duty.template.artifacts.values():
            await self._host.artifacts.fetch(duty.template.job.namespace, artifact, self._tell)
        self._pull_s = round(time.monotonic() - began_s, 3)

    async def _start(self, part: Part) -> int | None:
        pid = await self.sandbox.start(part)
        self._started[part.name] = part, asyncio.create_task(self.sandbox.wait(part))
        if self._killed:
            self.sandbox.signal(part, kill=True)
        return pid

    async def _await_ready(self, sidecar: Part) -> None:
        if (check := sidecar.ready) is None:
            return

        async def poll() -> None:
            deadline_s, ending = time.monotonic() + check.startup_s, self._started[sidecar.name][1]
            while fault := await self._probe(sidecar, check):
                await asyncio.wait([ending], timeout=min(max(_READY_POLL_S, check.interval_s / 4), check.interval_s))
                if ending.done():
                    raise CannotStartError(_ending(sidecar, ending.result()), displaced=ending.result().with_the_rest)
                if time.monotonic() > deadline_s:
                    raise CannotStartError(
                        f"{sidecar.title} was not ready in {format_duration(check.startup_s)}: {fault}"
                    )

        self._tell(f"waiting for {sidecar.title}")
        await self._unless_stopped(poll())

    async def _follow(self, lead: Part) -> PartExit:
        """A sidecar that ends first breaks the attempt. The supervisor then stops it, and remembers why."""
        self._lead, ending = lead, self._started[lead.name][1]
        if self._signalled:
            self.sandbox.signal(lead, kill=False)
        if sidecars := {task: part for part, task in self._started.values() if part.role is Role.SIDECAR}:
            done, _ = await asyncio.wait([ending, *sidecars], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([ending], timeout=_TOGETHER_S)
            first = done.pop()
            if not (ending.done() or self._stopping.done() or first.result().with_the_rest):
                self._notify(Broken(*self._key, _ending(sidecars[first], first.result())))
        ended = await ending
        self._lead = None
        return ended

    async def _wind_down(self) -> None:
        deadline_s = time.monotonic() + max(self.duty.template.stop_grace_s, _SIDECAR_GRACE_S)
        for part, ending in reversed(self._started.values()):
            if not ending.done():
                self._ask_to_stop(part)
                await asyncio.wait([ending], timeout=max(deadline_s - time.monotonic(), 0))
            if not ending.done():
                self.sandbox.signal(part, kill=True)
                await asyncio.wait([ending])

    def _ask_to_stop(self, part: Part) -> None:
        """Once, since many programs take a second signal as an order to quit at once."""
        if part.name not in self._told_to_stop:
            self._told_to_stop.add(part.name)
            self.sandbox.signal(part, kill=False)

    def _kill_if_running(self, part: Part) -> None:
        if self.running_part(part.name):
            self.sandbox.signal(part, kill=True)

    def _take_trouble(self, ailment: str) -> None:
        if ailment != self._ailment:
            self._ailment = ailment
            self._notify(Ready(*self._key, not ailment, ailment))

    async def _unless_stopped(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self._stopping], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise _InterruptedError
            task.result()
        finally:
            task.cancel()

    async def _probe(self, part: Part, check: Check) -> str:
        if check.port:
            probe = probes.over_network(self.sandbox.addresses(check.port), check.http)
        else:  # what a command says goes on record, so it must not be a secret
            session = self.sandbox.run_beside(part, check.command, None)
            probe = probes.by_command(session, quote_output=not self.duty.template.secrets)
        return await probes.within(check.timeout_s, probe)

    def _tell(self, doing: str) -> None:
        self._notify(Preparing(*self._key, doing))

    def _failure(self, error: Exception) -> Exited:
        if not isinstance(error, CannotStartError | OSError):
            log.error(
                "assignment %s failed",
                self.duty.id,
                exc_info=error,
                extra=event(
                    "attempt.failed",
                    job=self.duty.template.job,
                    task=self.duty.slot.task,
                    attempt=self.duty.progress.attempt,
                ),
            )
        displaced = isinstance(error, CannotStartError) and error.displaced
        detail = (str(error) if isinstance(error, CannotStartError) else f"could not set up the task: {error}")[:1000]
        remark(self._host.directory(self.duty), detail)
        return Exited(*self._key, None if displaced else CANNOT_START, detail=detail, displaced=displaced)


def _ending(part: Part, ended: PartExit) -> str:
    if ended.out_of_memory:
        return f"{part.title} ran out of memory"
    return f"{part.title} ended: {ended.detail}" if ended.detail else f"{part.title} exited with code {ended.code}"
