"""A master with the real election, store and controller, and a virtual clock in place of its loop."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from packhorse.control.controller import Controller
from packhorse.model.change import Batch
from packhorse.model.event import Event, Now
from packhorse.model.order import Desired
from packhorse.sim.fakes.clock import Clock
from packhorse.sim.invariants.placement import BrokenInvariantError

if TYPE_CHECKING:
    from packhorse.master.ha.standby import Standby

_MOST_STEPS = 100_000


class Surroundings(Protocol):
    def commit(self, master: "FakeMaster", batch: Batch) -> bool:
        """Returns whether the master learns that it took."""

    def deliver(self, master: "FakeMaster", messages: dict[str, Desired]) -> None: ...

    def at_rest(self, master: "FakeMaster") -> None: ...

    def hang_up(self, master: "FakeMaster") -> None: ...


class FakeMaster:
    def __init__(self, name: str, clock: Clock, now: Callable[[], Now], around: Surroundings) -> None:
        self.name, self._clock, self._now, self._around = name, clock, now, around
        self.candidate: Standby | None = None
        self.controller: Controller | None = None
        self.up, self.frozen = True, False
        self.commit_s = self._next_step_s = 0.0
        self._inbox: list[Callable[[], None]] = []

    @property
    def running(self) -> bool:
        return self.up and not self.frozen

    def soon(self, action: Callable[[], None]) -> None:
        """Now, or when it thaws."""
        self._inbox.append(action) if self.frozen else action()

    def tell(self, event: Event[object]) -> Any:
        return self.controller.handle(event, self._now()) if self.controller else None

    def thaw(self) -> None:
        """It carries on where it stood, and has yet to find out what has happened meanwhile."""
        self.frozen, inbox, self._inbox = False, self._inbox, []
        for action in inbox:
            action()
        self.settle()

    def step_down(self) -> None:
        self.controller, self._inbox = None, []
        if self.candidate:
            self.candidate.step_down()
        self._around.hang_up(self)

    def settle(self) -> None:
        if not (self.running and self.controller and self.controller.busy) or self._clock.now_s < self._next_step_s:
            return
        for _ in range(_MOST_STEPS):
            step = self.controller.step(self._now())
            if not self._around.commit(self, step.batch):
                self.step_down()
                return
            self._around.deliver(self, step.messages)
            if self.commit_s and step.batch.changes:
                self._next_step_s = self._clock.now_s + self.commit_s
                self._clock.at(self._next_step_s, self.settle)
            if not self.controller.busy:
                self._around.at_rest(self)
                return
            if self._clock.now_s < self._next_step_s:
                return
        raise BrokenInvariantError("the controller does not come to rest")
