"""Tells the agents that serve DNS or service addresses where jobs can be reached."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.master.core.leader import Leader, LeaderUnavailableError
from packhorse.master.encoding import to_msgpack
from packhorse.master.views.endpoints import serving, serving_stamp
from packhorse.model.directory import Service, ServiceEndpoint
from packhorse.model.job import JobKey, JobSpec
from packhorse.wire import link as wire

_SOONEST_S = 0.05  # changes that come closer together than this share a message


class DirectoryPublisher:
    def __init__(self, leader: Leader) -> None:
        self._leader, self._wanted = leader, asyncio.Event()
        self._known: dict[JobKey, tuple[object, Service]] = {}
        self._readers: dict[Callable[[bytes], None], bool] = {}  # with whether each has had the whole

    def subscribe(self, send: Callable[[bytes], None]) -> None:
        self._readers.setdefault(send, False)
        self._wanted.set()

    def unsubscribe(self, send: Callable[[bytes], None]) -> None:
        self._readers.pop(send, None)

    async def serve(self) -> None:
        """It begins by sending everybody the whole, so it can be started again after a failure."""
        self._known, self._readers = {}, dict.fromkeys(self._readers, False)
        self._wanted.set()
        while await self._wanted.wait():
            self._wanted.clear()
            while self._readers:
                next_commit = self._leader.next_commit()
                with contextlib.suppress(LeaderUnavailableError):  # every link is then dropped, and starts again whole
                    self._publish(await self._leader.ask(self._changes))
                await asyncio.sleep(_SOONEST_S)
                if all(self._readers.values()):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(1):
                            await next_commit.wait()

    def _changes(self, cell: Cell) -> wire.Directory:
        jobs = {key: job for key, job in cell.jobs.items() if job.has_ports}
        news = wire.Directory(False, [], [key for key in self._known if key not in jobs])
        for key in news.removed:
            del self._known[key]
        aliases = _aliases(cell, jobs.values())
        for key, job in jobs.items():
            stamp, before = self._known.get(key, (None, None))
            if stamp != (latest := (serving_stamp(cell, job), aliases.get(key, ()))):
                self._known[key] = latest, (service := _service(cell, job, aliases.get(key, ())))
                news.services += [service] if service != before else []
        return news

    def _publish(self, news: wire.Directory) -> None:
        changes, whole = to_msgpack(news) if news.services or news.removed else b"", b""
        for send, has_whole in list(self._readers.items()):
            if not has_whole:
                whole = whole or to_msgpack(wire.Directory(True, [service for _, service in self._known.values()]))
                self._readers[send] = True
                send(whole)
            elif changes:
                send(changes)


def _aliases(cell: Cell, jobs: Iterable[JobState]) -> dict[JobKey, tuple[str, ...]]:
    """Agents cannot settle who has each, since they never hear of the jobs without ports, whose names also win."""
    won, taken = dict[JobKey, tuple[str, ...]](), set[JobKey]()
    for job in sorted((each for each in jobs if each.spec.aliases), key=lambda each: (each.job.stopped, each.key)):
        for alias in (JobKey(job.key.namespace, name) for name in job.spec.aliases):
            if alias not in cell.jobs and alias not in taken:
                taken.add(alias)
                won[job.key] = (*won.get(job.key, ()), alias.name)
    return won


def _service(cell: Cell, job: JobState, aliases: tuple[str, ...]) -> Service:
    numbers = {version: _service_ports(spec) for version, spec in job.specs.items()}
    instances = tuple(
        ServiceEndpoint(each.id, each.task, address, ports, numbers[each.version])
        for each, address, ports in serving(cell, job)
    )
    wants_address = bool(numbers[job.job.version]) or any(each.service_ports for each in instances)
    return Service(job.key, wants_address, instances, aliases)


def _service_ports(spec: JobSpec) -> dict[str, int]:
    return {name: number for name, port in spec.ports.items() if (number := port.on_service_address)}
