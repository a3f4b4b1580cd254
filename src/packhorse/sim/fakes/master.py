"""A simulated master, with the real election, store and controller, driven by the virtual clock."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from packhorse.control.controller import Controller
from packhorse.model.change import Batch
from packhorse.model.event import Event, Now
from packhorse.model.order import Desired
from packhorse.sim.clock import VirtualClock
from packhorse.sim.invariants.placement import BrokenInvariantError

if TYPE_CHECKING:
    from packhorse.master.ha.standby import Standby

_MOST_STEPS = 100_000


class MasterEnvironment(Protocol):
    """What a simulated master needs from the rest of the simulation."""

    def commit(self, master: "FakeMaster", batch: Batch) -> bool:
        """Commit a batch, and return whether the master learns that the commit succeeded."""

    def deliver(self, master: "FakeMaster", messages: dict[str, Desired]) -> None: ...

    def at_rest(self, master: "FakeMaster") -> None: ...

    def hang_up(self, master: "FakeMaster") -> None: ...


class FakeMaster:
    """One master process, which can be up, down or frozen. It leads while it has a controller."""

    def __init__(self, name: str, clock: VirtualClock, now: Callable[[], Now], environment: MasterEnvironment) -> None:
        self.name = name
        self._clock = clock
        self._now = now
        self._environment = environment
        self.standby: Standby | None = None
        self.controller: Controller | None = None
        self.up, self.frozen = True, False
        self.commit_s = self._next_step_s = 0.0
        self._inbox: list[Callable[[], None]] = []

    @property
    def running(self) -> bool:
        return self.up and not self.frozen

    def soon(self, action: Callable[[], None]) -> None:
        """Run an action now, or when the master thaws if it is frozen."""
        self._inbox.append(action) if self.frozen else action()

    def tell(self, event: Event[object]) -> Any:
        return self.controller.handle(event, self._now()) if self.controller else None

    def thaw(self) -> None:
        """Resume exactly where the master froze. It does not yet know what has happened since."""
        self.frozen, inbox, self._inbox = False, self._inbox, []
        for action in inbox:
            action()
        self.settle()

    def step_down(self) -> None:
        self.controller, self._inbox = None, []
        if self.standby:
            self.standby.step_down()
        self._environment.hang_up(self)

    def delay_commits(self, duration_s: float) -> None:
        self._next_step_s = max(self._next_step_s, self._clock.now_s + duration_s)
        self._clock.at(self._next_step_s, self.settle)

    def settle(self) -> None:
        """Step the controller and commit its batches until it is idle, or until it must wait for a slow commit."""
        if not (self.running and self.controller and self.controller.busy) or self._clock.now_s < self._next_step_s:
            return
        for _ in range(_MOST_STEPS):
            step = self.controller.step(self._now())
            if not self._environment.commit(self, step.batch):
                self.step_down()
                return
            self._environment.deliver(self, step.messages)
            if self.commit_s and step.batch.changes:
                self.delay_commits(self.commit_s)
            if not self.controller.busy:
                self._environment.at_rest(self)
                return
            if self._clock.now_s < self._next_step_s:
                return
        raise BrokenInvariantError("the controller does not come to rest")
