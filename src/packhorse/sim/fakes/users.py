"""A scenario's users. Like the SDK, they send a request again, under the same key, until it is acknowledged."""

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
    sent_to: object = None  # a controller


class FakeUsers:
    def __init__(self, carry_out: Callable[[FakeMaster, ScenarioEvent], bool]) -> None:
        """`carry_out` returns False for a refusal."""
        self._carry_out, self._count = carry_out, 0
        self.open = deque[_Request]()
        self._carried_out: set[str] = set()
        self._acknowledged: dict[JobKey, int] = {}  # versions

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
            elif self._carry_out(leader, request.event):
                leader.tell(events.RequestCompleted(IdempotencyRecord(_HOLDER, request.key, "", b"")))
            else:
                self.open.remove(request)

    def committed(self, cell: Cell, batch: Batch, *, known: bool) -> None:
        keys = [each.key for each in batch.changes if isinstance(each, IdempotencyRecord)]
        require(self._carried_out.isdisjoint(keys), "a request that was sent again was carried out again")
        self._carried_out.update(keys)
        for request in [each for each in self.open if known and each.key in keys]:
            self.open.remove(request)
            if (key := request.event.job) and key in cell.jobs:
                self._acknowledged[key] = cell.jobs[key].job.version

    def check_nothing_is_lost(self, cell: Cell) -> None:
        for key, version in self._acknowledged.items():
            found = cell.jobs[key].job.version if key in cell.jobs else 0
            require(found >= version, f"version {version} of {key} was acknowledged, and is lost")
