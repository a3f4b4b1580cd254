"""Carries out the supervisor's decisions on this machine, with or without a master."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from packhorse import background
from packhorse.agent.disk_faults import DiskFaults
from packhorse.agent.disk_watch import DiskWatch
from packhorse.agent.housekeeping import Housekeeping
from packhorse.agent.recovery import Recovery, without_outdated
from packhorse.agent.sampler import Sampler
from packhorse.agent.state import AgentState
from packhorse.agent.survey import boot, installation
from packhorse.drivers.attempt import Attempt
from packhorse.drivers.disk.logs import part_directory, read_log
from packhorse.drivers.host import Host
from packhorse.drivers.leftovers import Leftover
from packhorse.drivers.process.driver import ProcessDriver, ProcessSandbox
from packhorse.drivers.sandbox import Sandbox
from packhorse.model.health import Check
from packhorse.model.machine import MachineSpec
from packhorse.model.order import Desired
from packhorse.supervisor.local_assignment import Checked, Exited, LocalAssignment, Observation, Verb
from packhorse.supervisor.supervisor import Supervisor

if TYPE_CHECKING:
    from packhorse.drivers.containers.driver import ContainerDriver


class Runner:
    """Connects the supervisor to the clock, the agent's saved state and the drivers.

    It runs a supervisor step after every input. Each step saves the changed assignments before it acts on them, and an
    attempt whose record could not be saved is never started.
    """

    def __init__(
        self,
        machine: MachineSpec,
        state: AgentState,
        host: Host,
        containers: "ContainerDriver | None" = None,
        leftovers: Sequence[Leftover] = (),
    ) -> None:
        self._boot = f"{installation(state.home)} {boot()}"
        rebooted = state.synced_boot() not in (None, self._boot)
        assignments = without_outdated(state.assignments(), leftovers)
        self.supervisor = Supervisor(machine, assignments, state.fence(), time.monotonic(), rebooted=rebooted)
        self._to_find = {each.id for each in self.supervisor.assignments.values() if each.launched}
        self.recovery = Recovery(leftovers, self.supervisor.assignments, state, host, containers, self._release)
        self.disk_faults = DiskFaults(state, host, containers)
        self.news = asyncio.Event()  # set when there is something to report
        self.attempts: dict[int, Attempt] = {}  # by assignment
        self.housekeeping = Housekeeping(machine, state, host, containers, self.supervisor.assignments, self.news.set)
        self._disk = DiskWatch(machine.disk_bytes, host, self.attempts, self.supervisor.monitor, self.housekeeping)
        self._state = state
        self._host = host
        self._processes = ProcessDriver(host)
        self._containers = containers
        self._timer: asyncio.TimerHandle | None = None
        self._broken = asyncio.Future[None]()
        self._running: set[asyncio.Task[None]] = set()

    async def serve(self, *, measuring: bool = True) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(self._processes.serve())
            if measuring:
                sampler = Sampler(self.supervisor, self.attempts, self._disk, self._step)
                self._tasks.create_task(background.restarting("measuring tasks", sampler.serve))
                self._tasks.create_task(background.restarting("measuring tasks' files", self._disk.serve))
                self._tasks.create_task(background.restarting("watching the free disk", self.disk_faults.serve))
            self._tasks.create_task(background.restarting("tidying the disk", self.housekeeping.serve))
            self._step()
            await self._broken

    async def recover(self, desired: Desired) -> None:
        """Adopt or kill leftovers. Call this before `apply_order`, so that no task with a leftover starts twice."""
        if not desired.whole or (desired.epoch, desired.revision) < self.supervisor.fence:
            return
        self.recovery.kill_unwanted(desired)
        for assignment, killing in self.recovery.adopt_wanted(desired, time.monotonic()):
            self.supervisor.adopt(assignment)
            if killing:
                killing.add_done_callback(self._take_exit)
            else:
                self._start(assignment, adopted=True)
        await self.recovery.settle()

    def apply_order(self, desired: Desired) -> None:
        new_epoch = desired.epoch > self.supervisor.fence[0]
        # The supervisor does not know the leftovers that are still being killed, and would wrongly report them as gone.
        desired.stop = [each for each in desired.stop if not self.recovery.may_run(each)]
        self.supervisor.apply_order(desired, time.monotonic())
        self._state.save_fence(self.supervisor.fence, durable=new_epoch)
        if desired.whole and self._state.synced_boot() != self._boot:
            self._state.save_synced_boot(self._boot)
        self._step()
        for assets in desired.fetch:
            self._in_background("fetching ahead of an update", partial(self.housekeeping.fetch_ahead, assets))
        self.housekeeping.discard(desired.discard)

    def read_log(self, assignment_id: int, part: str, offset: int, limit: int) -> tuple[int, bytes]:
        return read_log(part_directory(self._state.directory(assignment_id), part), offset, limit)

    async def stop_everything(self, longest_grace_s: float) -> None:
        await asyncio.sleep(0)  # let `serve` begin
        now_s = time.monotonic()
        for assignment in self.supervisor.assignments.values():
            self.supervisor.request_stop(assignment, now_s)
            if assignment.kill_at_s is not None:
                assignment.kill_at_s = min(assignment.kill_at_s, now_s + longest_grace_s)
        self._step()
        await self.recovery.settle()
        while self._running:
            await asyncio.wait(self._running)

    def _in_background(self, doing: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def guarded() -> None:
            with background.contained(doing):
                await work()

        return self._tasks.create_task(guarded())

    def _release(self, assignment_id: int) -> None:
        self._processes.release_assignment(assignment_id)
        self.news.set()

    def _take_exit(self, killing: asyncio.Future[Exited]) -> None:
        if not killing.cancelled() and not killing.exception():
            self._processes.release_assignment(killing.result().id)
            self._observe(killing.result())

    def _observe(self, seen: Observation) -> None:
        if isinstance(seen, Exited):
            self.attempts.pop(seen.id, None)
            if seen.displaced:  # report a full disk first, so that the master does not send the task back
                self.disk_faults.look(try_writing=True)
        self.supervisor.observe(seen, time.monotonic())
        self._step()

    def _step(self) -> None:
        """Run one step.

        A failure ends the agent, because nothing would start or stop on time. The tasks keep running.
        """
        try:
            self._take_step()
        except Exception as error:
            if not self._broken.done():
                self._broken.set_exception(error)

    def _take_step(self) -> None:
        now_s = time.monotonic()
        step = self.supervisor.step(now_s)
        for assignment in step.new:
            self._state.clear(assignment)
        unsaved = {assignment.id: trouble for assignment in step.changed if (trouble := self._state.save(assignment))}
        for verb, assignment in step.actions:
            with background.contained(f"the action {verb.name.lower()} for assignment {assignment.id}"):
                if verb is Verb.START and assignment.id in unsaved and assignment.id not in self._to_find:
                    self._refuse(assignment, unsaved[assignment.id])
                else:
                    self._carry_out(verb, assignment)
        if self.supervisor.has_reports or self.supervisor.monitor.has_news:
            self.news.set()
        if self._timer:
            self._timer.cancel()
        if (next_s := self.supervisor.next_step_s(now_s)) is not None:
            self._timer = asyncio.get_running_loop().call_later(next_s - time.monotonic(), self._step)

    def _carry_out(self, verb: Verb, assignment: LocalAssignment) -> None:
        attempt = self.attempts.get(assignment.id)
        match verb:
            case Verb.START:
                self._start(assignment)
            case Verb.PROCEED if attempt:
                attempt.proceed()
            case Verb.CHECK_HEALTH | Verb.CHECK_LIVENESS if attempt and (check := assignment.check(verb)):
                self._in_background("checking a task", partial(self._check, attempt, verb, check))
            case Verb.APPLY_PRIORITY if attempt:
                attempt.sandbox.apply_priority()
            case Verb.TERMINATE if attempt:
                attempt.terminate()
            case Verb.KILL if attempt:
                attempt.kill()
            case Verb.CLEAN_UP:
                self.housekeeping.clean_up(assignment)
            case Verb.FORGET:
                self._state.forget(assignment.id)

    def _start(self, assignment: LocalAssignment, *, adopted: bool = False) -> None:
        self._to_find.discard(assignment.id)
        attempt = Attempt(assignment, self._sandbox(assignment), self._host, self._observe, adopted=adopted)
        self.attempts[assignment.id] = attempt
        self._running.add(task := self._in_background(f"supervising assignment {assignment.id}", attempt.run))
        task.add_done_callback(self._running.remove)

    def _refuse(self, assignment: LocalAssignment, trouble: str) -> None:
        """Displace an attempt whose record could not be saved, because the next agent could start it a second time."""
        refusal = Exited(
            assignment.id, assignment.progress.attempt, None, detail=f"its agent {trouble}", displaced=True
        )
        asyncio.get_running_loop().call_soon(self._observe, refusal)

    async def _check(self, attempt: Attempt, verb: Verb, check: Check) -> None:
        """Run one check. It must be answered even if it raises, because the supervisor waits for the answer."""
        number = attempt.assignment.progress.attempt
        try:
            await attempt.check(verb, check)
        except Exception as error:
            self._observe(Checked(attempt.assignment.id, number, verb, f"the check could not be made: {error}"))
            raise

    def _sandbox(self, assignment: LocalAssignment) -> Sandbox:
        if not assignment.template.image:
            return ProcessSandbox(self._processes, assignment)
        from packhorse.drivers.containers.driver import ContainerDriver
        from packhorse.drivers.containers.sandbox import ContainerSandbox

        # An agent that has lost its engine may still be sent a container task, which is then displaced.
        return ContainerSandbox(
            self._containers or ContainerDriver(self._host, self._state.home / "no-engine"), assignment
        )
