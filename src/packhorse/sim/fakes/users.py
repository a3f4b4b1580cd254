"""Simulates a scenario's users. Like the SDK, they repeat a request under one key until it is acknowledged."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from packhorse.cell.cell import Cell
from packhorse.formats.scenario.events import ScenarioEvent
from packhorse.model import event as events
from packhorse.model.change import Batch
from packhorse.model.idempotency import IdempotencyRecord
from packhorse.model.job import JobKey
from packhorse.sim.fakes.master import FakeMaster
from packhorse.sim.invariants.placement import require

_HOLDER = "scenario"


@dataclass
class _Request:
    key: str
    event: ScenarioEvent
    sent_to: object = None  # the controller that last received it


class FakeUsers:
    """Sends requests, and checks that none is executed twice and that no acknowledged version is lost."""

    def __init__(self, execute: Callable[[FakeMaster, ScenarioEvent], bool]) -> None:
        """`execute` sends one request to the leader, and returns False if the leader refuses it."""
        self._execute = execute
        self._count = 0
        self.open = deque[_Request]()
        self._executed: set[str] = set()
        self._acknowledged: dict[JobKey, int] = {}  # each job's last acknowledged version

    def add(self, event: ScenarioEvent) -> None:
        self._count += 1
        self.open.append(_Request(str(self._count), event))

    def is_about(self, job: JobKey) -> bool:
        return any(each.event.job == job for each in self.open)

    def send(self, leader: FakeMaster) -> None:
        for request in [each for each in self.open if each.sent_to is not leader.controller]:
            request.sent_to = controller = leader.controller
            if not controller or controller.cell.idempotency.get(_HOLDER, request.key):
                self.open.remove(request)
            elif self._execute(leader, request.event):
                leader.tell(events.RequestCompleted(IdempotencyRecord(_HOLDER, request.key, "", b"")))
            else:
                self.open.remove(request)

    def committed(self, cell: Cell, batch: Batch, *, known: bool) -> None:
        keys = [each.key for each in batch.changes if isinstance(each, IdempotencyRecord)]
        require(self._executed.isdisjoint(keys), "a request that was sent again was carried out again")
        self._executed.update(keys)
        for request in [each for each in self.open if known and each.key in keys]:
            self.open.remove(request)
            if (key := request.event.job) and key in cell.jobs:
                self._acknowledged[key] = cell.jobs[key].job.version

    def check_nothing_is_lost(self, cell: Cell) -> None:
        for key, version in self._acknowledged.items():
            found = cell.jobs[key].job.version if key in cell.jobs else 0
            require(found >= version, f"version {version} of {key} was acknowledged, and is lost")
