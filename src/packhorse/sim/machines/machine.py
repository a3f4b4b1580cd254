"""A simulated machine, with the real supervisor and imaginary processes."""

import math
from collections.abc import Callable
from functools import partial

from msgspec import Struct, structs

from packhorse.formats.scenario.events import Behaviour
from packhorse.formats.scenario.machines import ScenarioMachine
from packhorse.model.image import Image
from packhorse.model.inventory import CachedAsset, Inventory, VolumeLabel, owner_text
from packhorse.model.job import JobKey, Resources
from packhorse.model.order import Desired, Template
from packhorse.sim.clock import VirtualClock
from packhorse.sim.machines.kernel import AttemptUsage, FakeKernel
from packhorse.supervisor.local_assignment import Checked, Exited, LocalAssignment, Observation, Ready, Started, Verb
from packhorse.supervisor.restarts import after_exit
from packhorse.supervisor.supervisor import Supervisor

_SIGKILL, _SIGTERM = 137, 143
_READINGS_AFTER_A_CHANGE = 3


class FakeAttempt(Struct, kw_only=True):
    """What really happened to one attempt. Times are in seconds from the start of the scenario."""

    namespace: str
    job: str
    version: int
    task: int
    attempt: int
    assignment: int
    machine: str
    gpus: list[int]
    ports: dict[str, int]
    started: float
    healthy: float | None = None
    stopping: float | None = None
    ended: float | None = None
    end: str | None = None
    exit_code: int | None = None
    cpu_used: float = 0.0  # in core-seconds
    cpu_throttled: float = 0.0  # the core-seconds that it wanted within its own limit, but did not get


class FakeMachine:
    """Carries out its supervisor's actions, and records what really ran so that invariants can check the master.

    `on_report` is called when the agent has something to tell the master, and `on_start` when an attempt starts.
    """

    def __init__(
        self,
        spec: ScenarioMachine,
        clock: VirtualClock,
        behaviour: Callable[[Template], Behaviour],
        on_report: Callable[["FakeMachine"], None],
        on_start: Callable[[FakeAttempt], None],
    ) -> None:
        self.spec = spec
        self.supervisor = Supervisor(spec)
        self.up = self.agent_up = self.reachable = True
        self._clock = clock
        self._behaviour = behaviour
        self._on_report = on_report
        self._on_start = on_start
        self.running: dict[int, FakeAttempt] = {}
        self._saved: dict[int, LocalAssignment] = {}  # what the agent has written to its disk
        self._exits: dict[int, Exited] = {}  # exits that happened while the agent was down
        self._next_step_s = math.inf
        self._held = dict.fromkeys(str(Image.parse(each)) for each in spec.images)
        self._volumes: dict[int, VolumeLabel] = {}
        self._kernel = FakeKernel(spec.cpu_milli)
        self._accounts: list[tuple[FakeAttempt, AttemptUsage]] = []
        self._next_reading_s = math.inf
        self._eager_readings = 0
        self._last_read: dict[int, int] = {}
        self.overcommits = False  # it has lent room, or had a task that is not charged its request

    @property
    def can_talk(self) -> bool:
        return self.agent_up and self.reachable

    def inventory(self) -> Inventory:
        """Return the cached assets and the volumes. Here fetching takes no time, and no asset is ever evicted."""
        held, volumes = tuple(map(CachedAsset.nominal, self._held)), tuple(sorted(self._volumes))
        return Inventory(self.spec.name, held, volumes, labels=tuple(map(self._volumes.__getitem__, volumes)))

    def requests(self) -> list[Resources]:
        return [self.supervisor.assignments[each].template.resources for each in self.running]

    def memory_bytes(self, assignment: LocalAssignment) -> int:
        """Return a task's memory use at the agent's last reading."""
        return self._last_read.get(assignment.id, 0)

    def runs(self) -> list[FakeAttempt]:
        """Return every attempt that has ever started here, with its CPU use up to now."""
        self._kernel.advance(self._clock.now_s)
        for run, account in self._accounts:
            run.cpu_used, run.cpu_throttled = round(account.used_s, 3), round(account.denied_s, 3)
        return [run for run, _ in self._accounts]

    def apply_order(self, desired: Desired) -> None:
        self.supervisor.apply_order(desired, self._clock.now_s)
        self._held |= dict.fromkeys(name for each in desired.fetch for name in each.names())
        self._volumes = {key: label for key, label in self._volumes.items() if key not in desired.discard}
        self._step()
        if desired.fetch or desired.discard:
            self._on_report(self)

    def fail(self) -> None:
        self.up = self.agent_up = False
        for run in self.running.values():
            run.ended, run.end = self._clock.now_s, "lost"
            self._kernel.remove(run.assignment, self._clock.now_s)
        self.running.clear()
        self._exits.clear()

    def start_agent(self) -> None:
        """Start an agent from the state that the last one saved. If the machine was off, this boots it."""
        if not self.agent_up:
            old, saved = self.supervisor, map(structs.replace, self._saved.values())
            self.supervisor = Supervisor(
                self.spec, saved, old.fence, self._clock.now_s, rebooted=old.awaits_master or not self.up
            )
            self.up = self.agent_up = True
            self._next_step_s = math.inf
            self._step()
            self._read_soon()

    def behaviour_changed(self, job: JobKey) -> None:
        for run in [each for each in self.running.values() if (each.namespace, each.job) == job]:
            self._put_use(self.supervisor.assignments[run.assignment])
            self._advance(run)

    def _put_use(self, assignment: LocalAssignment) -> AttemptUsage:
        self.overcommits |= assignment.template.charge is not None
        self._read_soon()
        return self._kernel.put(assignment, self._behaviour(assignment.template), self._clock.now_s)

    def _read_soon(self) -> None:
        """Take a few readings after a change.

        A real agent reads every few seconds. Simulated use is constant between changes, so those readings are skipped.
        """
        self._eager_readings = _READINGS_AFTER_A_CHANGE
        self._read_at(self._clock.now_s + self.supervisor.monitor.read_every_s)

    def _read_at(self, at_s: float) -> None:
        if at_s < self._next_reading_s:
            self._next_reading_s = at_s
            self._clock.at(at_s, partial(self._read, at_s))

    def _read(self, at_s: float) -> None:
        if at_s != self._next_reading_s:
            return
        monitor, self._next_reading_s = self.supervisor.monitor, math.inf
        if self.agent_up and self.running:
            self._eager_readings -= 1
            readings = self._kernel.readings(at_s)
            self._last_read = {each.id: each.memory_bytes for each in readings}
            self.supervisor.measure(readings, at_s)
            self.overcommits |= monitor.lends
            self._read_at(at_s + monitor.read_every_s if self._eager_readings > 0 else monitor.report_due_s)
            self._step()

    def _step(self) -> None:
        if not self.agent_up:
            return
        now_s = self._clock.now_s
        orders = self.supervisor.step(now_s)
        self._saved |= {assignment.id: structs.replace(assignment) for assignment in orders.changed}
        for verb, assignment in orders.actions:
            if verb is Verb.START:
                self._start(assignment)
            elif verb is Verb.APPLY_PRIORITY and assignment.id in self.running:
                self._put_use(assignment)
            elif verb is Verb.FORGET:
                self._saved.pop(assignment.id, None)
            elif verb in (Verb.TERMINATE, Verb.KILL) and (run := self.running.get(assignment.id)):
                self._signal(run, assignment, verb)
            elif verb in (Verb.CHECK_HEALTH, Verb.CHECK_LIVENESS) and (run := self.running.get(assignment.id)):
                behaviour = self._behaviour(assignment.template)
                well = behaviour.healthy and now_s >= run.started + behaviour.startup_s
                self._clock.after(
                    0, partial(self._observe, Checked(assignment.id, run.attempt, verb, "" if well else "unhealthy"))
                )
        next_s = self.supervisor.next_step_s(now_s)
        if next_s is not None and not now_s < self._next_step_s <= next_s:
            self._next_step_s = next_s
            self._clock.at(next_s, self._step)
        if self.supervisor.has_reports or self.supervisor.monitor.has_news:
            self._on_report(self)

    def _observe(self, seen: Observation) -> None:
        if self.agent_up:
            self.supervisor.observe(seen, self._clock.now_s)
            self._step()

    def _start(self, assignment: LocalAssignment) -> None:
        template, info, attempt = assignment.template, assignment.info, assignment.progress.attempt
        if info.id in self._exits or info.id in self.running:  # an earlier agent started it
            self._clock.after(0, partial(self._adopt, info.id))
            return
        run = self.running[info.id] = FakeAttempt(
            namespace=template.job.namespace,
            job=template.job.name,
            version=template.version,
            task=info.task,
            attempt=attempt,
            assignment=info.id,
            machine=self.spec.name,
            gpus=list(info.gpus),
            ports=dict(zip(template.port_names, info.ports, strict=True)),
            started=self._clock.now_s,
        )
        self._accounts.append((run, self._put_use(assignment)))
        self._held |= dict.fromkeys(template.assets.names() if template.assets else ())
        if info.volume and info.volume not in self._volumes:
            owner = owner_text(template.job, info.task)
            self._volumes[info.volume] = VolumeLabel(info.volume, owner, tuple(template.volumes))
        self._on_start(run)
        self._clock.after(0, partial(self._observe, Started(info.id, attempt, None, ready=False)))
        self._clock.after(0, partial(self._advance, run))

    def _adopt(self, assignment: int) -> None:
        if self.agent_up and assignment in self._exits:
            self._observe(self._exits.pop(assignment))
        elif run := self.running.get(assignment):
            self._observe(Started(assignment, run.attempt, None, ready=False))
            self._advance(run)

    def _advance(self, run: FakeAttempt) -> None:
        """Exit or report readiness as the attempt's behaviour requires by now, and schedule the next such check."""
        if run.ended is not None:
            return
        assignment, now_s = self.supervisor.assignments[run.assignment], self._clock.now_s
        behaviour, limit = self._behaviour(assignment.template), assignment.template.limits.memory_bytes
        ready_s, done_s = (
            run.started + behaviour.startup_s,
            run.started + (math.inf if behaviour.runtime_s is None else behaviour.runtime_s),
        )
        if self.spec.name in behaviour.fails_on:
            self._exit(run, 1)
        elif limit and (behaviour.memory_bytes or 0) > limit:
            self._exit(run, _SIGKILL, out_of_memory=True)
        elif now_s >= done_s:
            self._exit(run, behaviour.exit_code)
        else:
            ready = behaviour.healthy and now_s >= ready_s and run.stopping is None
            if ready and run.healthy is None:
                run.healthy = now_s
            self._observe(Ready(run.assignment, run.attempt, ready))
            if (next_s := min(done_s, ready_s if ready_s > now_s else math.inf)) < math.inf:
                self._clock.at(next_s, partial(self._advance, run))

    def _signal(self, run: FakeAttempt, assignment: LocalAssignment, verb: Verb) -> None:
        run.stopping = self._clock.now_s if run.stopping is None else run.stopping
        if (shutdown_s := self._behaviour(assignment.template).shutdown_s) < math.inf:
            delay_s, code = (shutdown_s, _SIGTERM) if verb is Verb.TERMINATE else (0.0, _SIGKILL)
            self._clock.after(delay_s, partial(self._exit, run, code))

    def _exit(self, run: FakeAttempt, code: int, *, out_of_memory: bool = False) -> None:
        if run.ended is None:
            assignment = self.supervisor.assignments[self.running.pop(run.assignment).assignment]
            now_s = self._clock.now_s
            self._kernel.remove(run.assignment, now_s)
            self._read_soon()
            exited = Exited(run.assignment, run.attempt, code, out_of_memory)
            last = after_exit(assignment, exited, now_s).last_exit
            run.ended, run.end, run.exit_code = now_s, last.end.value if last else None, code
            if self.agent_up:
                self._observe(exited)
            else:
                self._exits[run.assignment] = exited
