"""Tracks when each machine was last heard from, and moves it between ready, unreachable and lost."""

from msgspec import structs

from packhorse.control.machines.flapping import Flapping
from packhorse.control.machines.mass_silence import MassSilenceBrake
from packhorse.control.machines.responsiveness import Responsiveness
from packhorse.control.transaction.context import RuleContext
from packhorse.model.event import RefusedError
from packhorse.model.machine import AgentVersion, Machine, MachineSpec, MachineState
from packhorse.model.settings import Settings

# A longer gap between ticks means that the master was stalled, and that time is not held against machines.
_LONGEST_TICK_S = 2.0
# While the master is turning agents away, only this share of the time counts.
_CROWDED_PACE = 0.1
_ABANDONED_SILENCE_S = 1e12  # longer than any job's `lost_after`


class Liveness:
    """The failure detector for machines.

    It measures silence on a clock of its own, `_awake_s`, which runs only while this master could have heard from an
    agent. A machine is unreachable when its link closes or after `unreachable_after_s` of silence. It is lost after
    `lost_after_s`, unless the brake on mass silence holds that back.
    """

    def __init__(self, ctx: RuleContext, settings: Settings) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._settings = settings
        self._awake_s = 0.0
        self._last_tick_s = ctx.clock.now.monotonic_s
        self._brake = MassSilenceBrake(self._cell)
        self._flapping = Flapping(ctx)
        self._responsiveness = Responsiveness(ctx)
        # A new leader has heard nothing yet, so every machine that is not lost starts with a full grace period.
        present = [each for each in self._cell.machines.values() if not (each.removed or each.agentless)]
        back_by_s = settings.redial_within_s(len(present))
        self._heard_s = {
            each.name: -each.silent_for_s if each.state is MachineState.LOST else back_by_s for each in present
        }
        self._away = {each.name: None for each in present if each.state is not MachineState.READY}

    def expect_calls(self) -> None:
        """Mark the ready machines as not yet heard from. A new leader's records may be older than what they hold."""
        self._cell.observed.unheard = self._heard_s.keys() - self._away.keys()

    def connected(self, spec: MachineSpec, agent: AgentVersion) -> None:
        """Add the machine or make it ready again, and send it its whole set of assignments."""
        machines = self._cell.machines
        self._cell.observed.unheard.discard(spec.name)
        known = machines.get(spec.name) or Machine(spec=spec, number=len(machines), agent=agent)
        if known.agent != agent:
            # No task or queue depends on the agent's version, so this change is recorded without waking any.
            self._ctx.log.record(known := structs.replace(known, agent=agent))
        self._heard_s[spec.name] = self._awake_s
        back = {"state": MachineState.READY, "silent_for_s": 0.0, "removed": False, "agentless": False}
        since = _addresses_since(known, spec, self._cell.now_s)
        self._ctx.updates.put_machine(
            structs.replace(known, spec=spec, addresses_since=since, silent_since=None, **back)
        )
        self._ctx.dispatch.send_whole(spec.name)
        if spec.name in self._away:
            del self._away[spec.name]
            self._flapping.returned(spec.name, self._awake_s)

    def note_contact(self, name: str) -> None:
        if name in self._away:
            machine = self._cell.machines[name]
            self.connected(machine.spec, machine.agent)
        else:
            self._heard_s[name] = self._awake_s

    def expect_next_answer(self, name: str) -> None:
        """Call this after a machine's reports have been applied, since they may give it its first endpoint."""
        self._responsiveness.heard(name, self._awake_s)

    def forget(self, name: str) -> None:
        self._cell.observed.unheard.discard(name)
        self._heard_s.pop(name, None)
        self._away.pop(name, None)

    def disconnected(self, name: str) -> None:
        if self._cell.machines[name].state is MachineState.READY:
            self._heard_s[name] = self._awake_s
            self._responsiveness.closed(name, self._awake_s)
            self._put(name, MachineState.UNREACHABLE)

    def links_lost(self, names: list[str]) -> None:
        """Give these machines the time to call that a new leader would."""
        back_by_s = self._awake_s + self._settings.redial_within_s(len(self._cell.machines))
        for name in names:
            if name in self._heard_s and name not in self._away:
                self._heard_s[name] = back_by_s
                self._responsiveness.expect_call(name, self._awake_s)

    def abandon(self, names: list[str]) -> None:
        """Declare silent machines lost at an operator's request, so that no job waits for them."""
        for machine in map(self._cell.machine, names):
            if machine.state is MachineState.READY and not machine.agentless:
                raise RefusedError(f"{machine.name} is not silent; to move its tasks, drain it")
        for name in names:
            self._put(name, MachineState.LOST, _ABANDONED_SILENCE_S)

    def tick(self, *, crowded: bool, stalled: bool) -> None:
        """Judge every silent machine. The arguments are as in `Tick`."""
        now_s, settings = self._ctx.clock.now.monotonic_s, self._settings
        self._awake_s += min(now_s - self._last_tick_s, _LONGEST_TICK_S) * (
            0 if stalled else _CROWDED_PACE if crowded else 1
        )
        self._last_tick_s = now_s
        # Machines that are cut off together were last heard at different times, so the brake counts a machine as silent
        # after one missed poll.
        overdue_s = self._awake_s - min(1.4 * settings.poll_interval_s + 1, settings.unreachable_after_s)
        overdue = [name for name, heard_s in self._heard_s.items() if heard_s <= overdue_s]
        for name in overdue:
            if name not in self._away and self._silence_s(name) >= settings.unreachable_after_s:
                self._put(name, MachineState.UNREACHABLE)
        machines = map(self._cell.machines.__getitem__, dict.fromkeys(overdue) | self._away)
        silent = [each for each in machines if each.state is not MachineState.LOST]
        if self._brake.update(silent, self._awake_s):  # the others may be about to return too
            self._heard_s |= {each.name: self._awake_s for each in silent}
        for name in list(self._away):
            self._judge(self._cell.machines[name])
        self._flapping.tick(self._awake_s)
        self._responsiveness.tick(self._awake_s)

    def _judge(self, machine: Machine) -> None:
        """Declare the machine lost when it is time, and record its silence when that passes a job's `lost_after`."""
        silence_s = self._silence_s(machine.name)
        if machine.state is MachineState.UNREACHABLE and silence_s >= self._settings.lost_after_s:
            if self._brake.allows_a_loss(self._awake_s):
                self._put(machine.name, MachineState.LOST, silence_s)
        elif machine.state is MachineState.LOST or not self._cell.observed.mass_silence:
            jobs = (self._cell.jobs[each.job] for each in self._cell.residents[machine.name].values())
            if any(machine.silent_for_s < (job.spec.lost_after_s or 0) <= silence_s for job in jobs):
                self._put(machine.name, machine.state, silence_s)

    def _silence_s(self, name: str) -> float:
        return self._awake_s - self._heard_s[name]

    def _put(self, name: str, state: MachineState, silent_for_s: float = 0.0) -> None:
        self._cell.observed.unheard.discard(name)
        if not (machine := self._cell.machines[name]).agentless:
            self._away[name] = None
            if machine.silent_since is None:
                machine = structs.replace(machine, silent_since=self._cell.now_s - max(self._silence_s(name), 0))
        self._ctx.updates.put_machine(structs.replace(machine, state=state, silent_for_s=silent_for_s))


def _addresses_since(known: Machine, spec: MachineSpec, now_s: float) -> dict[str, float]:
    """Return when other machines could first have learnt to filter their tasks' connections to each address."""
    guards_the_same = (known.spec.isolates, known.spec.port_range) == (spec.isolates, spec.port_range)
    before = known.addresses_since if guards_the_same else {}
    return {address: before.get(address, now_s) for address in spec.addresses}
