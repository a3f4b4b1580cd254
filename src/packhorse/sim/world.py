"""Runs a scenario on real controllers and supervisors, joined by a fake network that the scenario can disrupt."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from packhorse import __version__
from packhorse.cell.cell import Cell
from packhorse.control.controller import Controller
from packhorse.formats.scenario.events import EXTERNAL_VERBS, MASTER_VERBS, SHARD_VERBS, ScenarioEvent
from packhorse.formats.scenario.machines import ScenarioMachine
from packhorse.formats.scenario.reading import Scenario
from packhorse.model import event as events
from packhorse.model.attempt import Assignment
from packhorse.model.change import Batch, Counters, Snapshot
from packhorse.model.decision import Decision, Outcome
from packhorse.model.job import Job, JobKey, JobSpec
from packhorse.model.machine import Machine, MachineState
from packhorse.model.namespace import Namespace
from packhorse.model.order import Desired
from packhorse.model.secret import Secret
from packhorse.model.viewer import SEES_ALL
from packhorse.scheduler.engine import Engine
from packhorse.scheduler.policy import Policy
from packhorse.scheduler.rebalance.planner import propose
from packhorse.sim.clock import VirtualClock
from packhorse.sim.fakes.behaviours import Behaviours
from packhorse.sim.fakes.master import FakeMaster
from packhorse.sim.fakes.network import FakeNetwork
from packhorse.sim.fakes.schedulers import FakeSchedulers
from packhorse.sim.fakes.users import FakeUsers
from packhorse.sim.invariants import convergence, placement, reconciling
from packhorse.sim.invariants.record import RecordCheck
from packhorse.sim.invariants.safety import SafetyCheck, check_evictions
from packhorse.sim.invariants.sharing import SharingCheck
from packhorse.sim.machines.machine import FakeAttempt, FakeMachine

if TYPE_CHECKING:
    from packhorse.sim.fakes.masters import FakeMasters

_MACHINE_VERBS = ("fail", "recover", "partition", "heal", "kill_agent", "start_agent")


class Rejection(Struct, frozen=True):
    """A request in the scenario that the master refused."""

    at: float
    namespace: str
    job: str
    reason: str


class World:
    """One run of a scenario: the masters, machines, users and network, and the invariant checks that watch them.

    Everything happens on one thread, in the order of a virtual clock, and all randomness comes from the scenario's
    seed. So a scenario always gives the same result. The world is also the `MasterEnvironment` of its masters, which is
    how it sees and checks every commit.
    """

    cell: Cell  # the cell of the latest leader

    def __init__(self, scenario: Scenario, policies: Mapping[str, Policy], *, replays: bool = False) -> None:
        """With `replays`, every decision is made a second time from the record, and every task is reconciled afresh."""
        self.scenario = scenario
        self.clock = VirtualClock()
        self._policies = policies
        self.machines: dict[str, FakeMachine] = {}
        self.decisions: list[Decision] = []  # with `at` in seconds from the start
        self.rejected: list[Rejection] = []
        self.machine_changes: list[tuple[float, Machine]] = []
        self.reversions: list[tuple[float, Job]] = []
        self.takeovers: list[tuple[float, str]] = []
        self._wall_at_start_s = scenario.start_at
        self._sharing = SharingCheck()
        self._starts = convergence.StartCheck()
        self._behaviours = Behaviours()
        self._users = FakeUsers(self._execute)
        self._masters = [FakeMaster(f"master-{n}", self.clock, self._now, self) for n in range(scenario.masters)]
        self._latest = self._masters[0]  # the master that took over most recently
        self._network = FakeNetwork(self.clock, scenario.settings, scenario.seed, self._masters, self._leader)
        self._external = FakeSchedulers(self.clock, self._leader, policies)
        self._safety = SafetyCheck(self.machines)
        self._machine_records: dict[str, Machine] = {}  # as of the last change that was inspected
        self._fake_masters: FakeMasters | None = None
        self._record = RecordCheck(policies, self.machines) if replays else None

    def run(self, on_progress: Callable[[float], None] = lambda now_s: None) -> None:
        """Run to the scenario's end. On BrokenInvariantError, the clock shows when the invariant broke."""
        self._create_cell()
        self._add(self.scenario.machines)
        for event in self.scenario.events:
            self.clock.at(event.at_s, partial(self._play, event))
        give_up = partial(self._network.give_up_on_silence, self.machines.values())
        self.clock.every(self.scenario.settings.poll_interval_s, give_up)
        self.clock.every(1.0, self._tick)
        self.clock.every(60.0, lambda: on_progress(self.clock.now_s))
        self.clock.every(60.0, self._check_plans)
        self._settle()
        for _ in self.clock.run_until(self.scenario.until_s):
            self._settle()

    def commit(self, master: FakeMaster, batch: Batch) -> bool:
        committed, known = self._fake_masters.commit(batch) if self._fake_masters and batch.changes else (True, True)
        if committed and batch.changes:
            self._users.committed(self.cell, batch, known=known)
            self._inspect(batch, is_cut_short=bool(master.controller and master.controller.may_advance))
            self._external.follow(self.cell, batch)
            if self._record:
                self._record.check(self.cell, batch)
        return known

    def deliver(self, master: FakeMaster, messages: dict[str, Desired]) -> None:
        self._network.links[master].deliver(messages)

    def at_rest(self, master: FakeMaster) -> None:
        if master is self._latest:
            placement.check_no_waiting_job_fits(self.cell)
            if self._record:
                reconciling.check_nothing_is_missed(self.cell)

    def hang_up(self, master: FakeMaster) -> None:
        links = self._network.links[master]
        links.end_term(hold=len(self._masters) == 1) if master.up else links.exit()

    def _now(self) -> events.Now:
        return events.Now(self._wall_at_start_s + self.clock.now_s, self.clock.now_s)

    def _leader(self) -> FakeMaster | None:
        return self._latest if self._latest.controller and self._latest.running else None

    def _create_cell(self) -> None:
        """Create the cell and its first leader. Namespaces skip admission, so they may exceed the cell's capacity."""
        scenario = self.scenario
        namespaces = [Namespace(spec=each, reserved_room=((),) * len(each.reserved)) for each in scenario.namespaces]
        if any(event.verb in MASTER_VERBS for event in scenario.events):
            # Only faults of the masters need a database, so other scenarios do without one.
            from packhorse.sim.fakes.masters import FakeMasters

            self._fake_masters = FakeMasters(
                scenario, self._policies, self._masters, self.clock, self._now, self._took_over
            )
            self._fake_masters.initialise([*namespaces])
        else:
            snapshot = Snapshot(counters=Counters(salt=scenario.seed), namespaces=namespaces)
            self._latest.controller = Controller(snapshot, scenario.settings, self._policies, self._now())
            self._took_over(self._latest)

    def _took_over(self, master: FakeMaster) -> None:
        assert master.controller, "a master that has taken over has a controller"
        self._latest, self.cell = master, master.controller.cell
        self.takeovers.append((self.clock.now_s, master.name))
        if self._record:
            self._record.begin(self.cell)
        master.tell(events.TookOver(__version__, {}))
        self._users.check_nothing_is_lost(self.cell)
        self._network.links[master].begin_term()
        self._network.dial(self.machines.values())

    def _tick(self) -> None:
        for master in self._masters:
            if master.running:
                self._network.links[master].send_heartbeats()
                master.tell(events.Tick(stalled=self._network.links[master].is_stalled))

    def _settle(self) -> None:
        if self._users.open and (leader := self._leader()):
            self._users.send(leader)
        for master in self._masters:
            master.settle()

    def _check_plans(self) -> None:
        """Check that no waiting job has a plan. Time alone can free a budget, so let the master tick first."""
        self._tick()
        self._settle()
        if (leader := self._leader()) and leader.controller and not leader.controller.busy:
            placement.check_no_plan_is_left(self.cell, Engine(self.scenario.settings, self._policies))

    def _inspect(self, batch: Batch, *, is_cut_short: bool) -> None:
        """Record a committed batch for the summary, and check the invariants that it could have broken."""
        cell, touched = self.cell, dict[str, None]()
        for change in batch.changes:
            if isinstance(change, Assignment):
                touched[change.machine] = None
            elif isinstance(change, Job):
                self._behaviours.recorded(change)
                if change.reversion and self._behaviours.reverted(change):
                    self.reversions.append((self.clock.now_s, change))
            elif isinstance(change, Machine):
                self.machine_changes.append((self.clock.now_s, change))
                self._machine_records[change.name] = change
                if self.clock.now_s < self._network.blameless_until_s.get(change.name, 0):
                    is_trusted = change.state is MachineState.READY and not change.unresponsive
                    placement.require(is_trusted, f"{change.name} is blamed for the silence of its shard")
            elif isinstance(change, Decision):
                self.decisions.append(structs.replace(change, at=self.clock.now_s))
                made = cell.jobs[change.job].assignments.get(change.assignment or 0) if change.machine else None
                if made and not placement.is_external(cell, made):
                    placement.check_new(cell, made, self._machine_records[made.machine])
                    if change.outcome is Outcome.MIGRATED:
                        placement.check_move(cell, made)
        self._sharing.check(cell, batch, self.clock.now_s, self._now().wall_s, is_cut_short=is_cut_short)
        self._safety.check(cell, batch, is_cut_short=is_cut_short)
        for name in touched:
            placement.check_machine(cell, name)

    def _on_machine_report(self, machine: FakeMachine) -> None:
        sized = () if machine.overcommits else ("cpu_milli", "memory_bytes")
        placement.check_fit(machine.spec, machine.requests(), (*sized, "disk_bytes"))
        check_evictions(machine)
        self._network.report(machine)

    def _on_attempt_start(self, run: FakeAttempt) -> None:
        job = self.cell.jobs.get(JobKey(run.namespace, run.job))
        self._starts.check(run, at_most_once=bool(job and job.spec.at_most_once))

    def _add(self, specs: Iterable[ScenarioMachine]) -> None:
        added = [
            FakeMachine(spec, self.clock, self._behaviours.of, self._on_machine_report, self._on_attempt_start)
            for spec in specs
        ]
        self.machines |= {each.spec.name: each for each in added}
        self._network.dial(added)

    def _play(self, event: ScenarioEvent) -> None:
        if event.verb in (*MASTER_VERBS, *_MACHINE_VERBS, "network"):
            self._network.blameless_until_s.clear()
        if event.verb in MASTER_VERBS and self._fake_masters:
            self._fake_masters.play(event, self._leader())
        elif event.verb in SHARD_VERBS:
            self._break_a_shard(event)
        elif event.verb in _MACHINE_VERBS:
            for name in event.machines:
                self._apply_to_machine(event.verb, self.machines[name])
        elif event.verb == "job" and event.job and self._is_known(event.job):  # this needs no master
            self._behaviours.change(event.job, event.behave)
            self._note_behaviour(event.job)
        elif event.verb in EXTERNAL_VERBS:
            self._external.play(event)
        elif event.verb == "add":
            self._add(event.added)
        elif event.verb == "step_clock":
            self._wall_at_start_s += event.step_s
        elif event.verb == "network":
            self._network.faults = event.faults
            for master in self._masters:
                master.commit_s = event.faults.commit_s
        elif event.verb == "expect":
            placement.require(self._leader() and not self._users.open, "no master answers")
            convergence.check_settled(self.cell, self.machines.values())
        else:
            self._users.add(event)

    def _break_a_shard(self, event: ScenarioEvent) -> None:
        if leader := self._leader():
            links, machines = self._network.links[leader], self.cell.machines
            sound = {name for name, each in machines.items() if self._network.is_sound(name) and not each.unresponsive}
            hit = links.freeze_a_shard(event.duration_s) if event.verb == "freeze_shard" else links.kill_a_shard()
            until_s = self.clock.now_s + self.scenario.settings.lost_after_s
            self._network.blameless_until_s |= dict.fromkeys(filter(sound.__contains__, hit), until_s)

    def _is_known(self, job: JobKey) -> bool:
        return job in self.cell.jobs and not self._users.is_about(job)

    def _apply_to_machine(self, verb: str, machine: FakeMachine) -> None:
        if verb in ("fail", "partition", "kill_agent"):
            self._network.close(machine, tell_master=verb == "kill_agent")
        match verb:
            case "fail":
                machine.fail()
            case "kill_agent":
                machine.agent_up = False
            case "partition" | "heal":
                machine.reachable = verb == "heal"
            case _ if verb == "recover" or machine.up:
                machine.start_agent()
        self._network.dial([machine])

    def _execute(self, leader: FakeMaster, event: ScenarioEvent) -> bool:
        """Send a user's request to the leader, and return whether it was accepted."""
        try:
            for each in _as_events(self.cell, event):
                leader.tell(each)
            if event.job and event.verb == "job":
                self._behaviours.change(self.cell.job(event.job).key, event.behave)
            elif event.job and event.verb in ("run", "scale"):
                self._behaviours.submitted(self.cell.jobs[event.job], event)
        except events.RefusedError as error:
            about = event.job or (event.namespace.name if event.namespace else (event.error_rate or [""])[0], "")
            self.rejected.append(Rejection(event.at_s, *about, error.text_for(SEES_ALL)))
            return False
        if event.behave and event.job and self.cell.jobs[event.job].assignments:
            self._note_behaviour(event.job)
        return True

    def _note_behaviour(self, job: JobKey) -> None:
        for machine in self.machines.values():
            machine.behaviour_changed(job)


def _missing_secrets(cell: Cell, spec: JobSpec) -> tuple[Secret, ...]:
    """Create the secrets that a job names, so that a scenario need not set them up."""
    names = sorted({*spec.secret_names} - cell.tenant(spec.namespace).secrets.keys())
    return tuple(Secret(spec.namespace, name, b"", is_text=True, set_at=0.0) for name in names)


def _as_events(cell: Cell, event: ScenarioEvent) -> list[events.Event[object]]:
    """Translate a scenario's event to the controller's events."""
    machines = list(event.machines)
    match event.verb:
        case "run" if event.spec:
            return [events.Submit([event.spec], secrets=_missing_secrets(cell, event.spec))]
        case "scale" if event.job:
            return [events.Scale(event.job, event.replicas)]
        case "stop" | "promote" if event.job:
            return [(events.Stop if event.verb == "stop" else events.Promote)(event.job)]
        case "set_namespace" if event.namespace:
            return [events.PutNamespace(event.namespace)]
        case "error_rate" if event.error_rate:
            return [events.PushErrorRate(*event.error_rate)]
        case "drain" | "undrain":
            return [events.Drain(machines, event.verb == "drain", event.deadline_s)]
        case "cordon" | "uncordon":
            return [events.Cordon(machines, event.verb == "cordon")]
        case "rebalance":
            return [events.Rebalance(propose(cell).moves)]
        case "abandon":
            return [events.Abandon(machines)]
    return [events.Retaint(name, list(event.taints)) for name in machines]
