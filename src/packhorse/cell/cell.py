"""The state of a cell: how it is loaded from records, how each change moves it, and how it is saved again."""

from collections.abc import Iterator, Sequence
from itertools import compress, groupby
from operator import add, attrgetter
from typing import assert_never, cast

import numpy as np
from msgspec import structs

from packhorse.cell.columns import Columns, Rows, one_row
from packhorse.cell.external import ExternalSchedulers
from packhorse.cell.idempotency import IdempotencyCache
from packhorse.cell.image_locality import ImageLocality
from packhorse.cell.job_state import JobState
from packhorse.cell.labels import LabelIndex
from packhorse.cell.leader_state import Observations
from packhorse.cell.ledger import Ledger
from packhorse.cell.need import Need
from packhorse.cell.occupants import Occupants
from packhorse.cell.routes import RouteIndex
from packhorse.cell.slots import IdleCpuMargins, SlotCounts
from packhorse.cell.tenant import Tenant, held_on
from packhorse.model.access import Credential
from packhorse.model.attempt import Assignment, Orphan, OrphansGone
from packhorse.model.audit import AuditEntry
from packhorse.model.change import (
    AssignmentDropped,
    Batch,
    Change,
    Checkpoint,
    ClockStepped,
    CredentialRevoked,
    JobRemoved,
    Keyring,
    NamespaceRemoved,
    Pinned,
    SecretRemoved,
    Snapshot,
    VolumeRemoved,
)
from packhorse.model.decision import Decision, Outcome
from packhorse.model.event import NotFoundError
from packhorse.model.idempotency import IdempotencyExpired, IdempotencyRecord
from packhorse.model.inventory import Inventory, Volume
from packhorse.model.job import BUILT_IN_SCHEDULER, Job, JobKey, JobSpec, Kind
from packhorse.model.machine import Machine, MachineState
from packhorse.model.mix import Mix
from packhorse.model.move import Round
from packhorse.model.names import did_you_mean
from packhorse.model.namespace import Eviction, Namespace, NamespaceSpec, initial_default
from packhorse.model.network import Listener, MachineListeners, NetworkSettings
from packhorse.model.offer import Offer, OfferEnded
from packhorse.model.recording import LastAssignments, SchedulerCall, Term
from packhorse.model.secret import Secret
from packhorse.model.settings import Settings
from packhorse.model.sign_in import SignInSettings
from packhorse.model.usage import Compliance, Loans, UsageDay, UsageExpired
from packhorse.model.viewer import SEES_ALL, Viewer
from packhorse.model.webhook import Webhook, WebhookRemoved


class Cell:
    """The state of one pool of machines: its records, and the indexes and sums that are derived from them.

    The replicated state moves only through `apply` and `add_assignments`. So a cell that has followed the leader's
    changes is the same as one that is loaded from the database. The exceptions are `observed`, `external.heard` and
    each job's `scheduling`, which only the leader has.
    """

    def __init__(self, snapshot: Snapshot, settings: Settings, wall_s: float) -> None:
        self.counters = structs.replace(snapshot.counters)
        self.settings = settings
        # The present cell time, which is wall time without the jumps of the system clock.
        self.now_s = max(wall_s + self.counters.clock_skew_s, self.counters.time_s)
        self.keyring: Keyring | None = None
        self.network = NetworkSettings()
        self.sign_in = SignInSettings()
        self.listeners: dict[str, tuple[Listener, ...]] = {}  # by machine
        self.idempotency = IdempotencyCache()
        self.observed = Observations()  # not replicated
        self.columns = Columns()
        self.occupants = Occupants(self.columns)
        self.locality = ImageLocality(self.columns)
        self.volumes: dict[str, dict[int, Volume]] = {}  # by machine and id, including those not yet deleted
        self.kept_volumes: dict[int, Volume] = {}  # the released volumes, by id
        self.machines: dict[str, Machine] = {}
        self.tenants: dict[str, Tenant] = {}  # by namespace
        self.reserving: dict[str, Tenant] = {}  # the tenants that have reserved room
        self.jobs: dict[JobKey, JobState] = {}
        self.booked: dict[JobKey, JobState] = {}  # the jobs that have a booking
        self.system_jobs: dict[JobKey, JobState] = {}
        self.residents: dict[str, dict[int, Assignment]] = {}  # the live assignments, by machine and id
        self.orphans: dict[str, set[int]] = {}  # their assignment ids, by machine
        self.webhooks: dict[str, Webhook] = {}
        self.slots = SlotCounts()
        self.margins = IdleCpuMargins(self.columns, settings.cpu_goal_percent)
        self._ledger = Ledger(self.columns, self.occupants, self.margins)
        self.loans = self._ledger.loans  # by machine
        self.history: dict[JobKey, dict[int, UsageDay]] = {}  # by job and day; it can be seeded before the job exists
        self.compliance = Compliance()
        self.round = Round()
        self.mix = Mix()
        self.labelled = LabelIndex(self.occupants)
        self.routes = RouteIndex()
        self.external = ExternalSchedulers()
        self.healthy_tasks = 0
        self.machines_revision = 0  # the revision of the last commit that changes a machine, which may not be made yet
        self.credentials: dict[str, Credential] = {}  # by subject
        self.holders: dict[str, Credential] = {}  # the same credentials, by digest
        self.sessions: dict[str, Credential] = {}  # those of them that are sessions, by subject
        self.credentials_ended = 0  # rises when one is revoked or replaced
        self._load(snapshot)

    def _load(self, snapshot: Snapshot) -> None:
        self._put_namespace(Namespace(spec=initial_default()))
        for kind, records in groupby(snapshot.records(), type):
            if kind is Assignment:
                for _, alike in groupby(cast(Iterator[Assignment], records), attrgetter("job", "version")):
                    self.add_assignments(list(alike), recount=False)  # each job is counted against quota once, below
            elif kind is Job:
                for job in cast(Iterator[Job], records):
                    self._put_job(job, snapshot.earlier_specs.get(job.key))
            else:
                for record in records:
                    self.apply(record)
        for state in self.jobs.values():
            self.tenants[state.key.namespace].recount(state)
        for key, causes in snapshot.pending_causes.items():
            self.jobs[key].scheduling.causes.update(causes)

    def follow(self, batch: Batch) -> None:
        """Apply a batch that the leader has committed, as a standby does."""
        self.counters, self.now_s = batch.counters, batch.counters.time_s
        for change in batch.changes:
            self.apply(change)

    def job(self, key: JobKey) -> JobState:
        """Return a job, or raise NotFoundError with advice for the user. `tenant` and `machine` do the same."""
        if key not in self.jobs:
            neighbours = (other.name for other in self.tenant(key.namespace).jobs)
            advice = did_you_mean(key.name, neighbours) or "`packhorse status` lists the jobs."
            raise NotFoundError(f"there is no job {key}; {advice}")
        return self.jobs[key]

    def tenant(self, name: str) -> Tenant:
        if name not in self.tenants:  # there is no "did you mean", which would give away the names of others
            raise NotFoundError(
                f"there is no namespace {name}; an operator makes one with `packhorse namespace create`"
            )
        return self.tenants[name]

    def machine(self, name: str) -> Machine:
        if name not in self.machines or self.machines[name].removed:
            advice = did_you_mean(name, self.machine_names()) or "`packhorse machines` lists them."
            raise NotFoundError(f"there is no machine {name}; {advice}")
        return self.machines[name]

    def viewer(self, namespaces: tuple[str, ...] | None) -> Viewer:
        """Return the viewer for these namespaces, or for the whole cell. One that hides machines decides for all."""
        if namespaces is None:
            return SEES_ALL
        hides = any(name in self.tenants and self.tenants[name].spec.hide_machines for name in namespaces)
        return Viewer(namespaces, sees_machines=not hides)

    def machine_names(self) -> list[str]:
        return sorted(name for name, machine in self.machines.items() if not machine.removed)

    def row(self, assignment: Assignment) -> int:
        """Return the row of the assignment's machine in the columns."""
        return self.machines[assignment.machine].number

    def held_by(self, assignment: Assignment) -> Need:
        """Return what a live assignment holds, which is its need with its reservation in place of its charge."""
        return self._ledger.held_by(self.jobs[assignment.job], assignment)

    def own_row(self, job: JobState, task: int | None) -> int | None:
        """Return the row of the only machine that the task may use, or None if it has a choice."""
        if job.spec.kind.one_per_machine:  # task N belongs on machine N
            return task
        volume = job.volume(task)
        return self.machines[volume.machine].number if volume else None

    def given_up(self, assignment: Assignment) -> bool:
        """Whether the assignment's machine has been silent for so long that its job treats the task as dead."""
        machine = self.machines[assignment.machine]
        if machine.state is MachineState.READY or machine.removed:
            return machine.removed
        spec = self.jobs[assignment.job].spec
        if spec.lost_after_s is None:
            return machine.state is MachineState.LOST and not spec.at_most_once
        return machine.silent_for_s >= spec.lost_after_s

    def out_of_reach(self, assignment: Assignment) -> bool:
        """Whether the assignment counts as not serving, even if its job is still waiting for the machine to return."""
        state = self.machines[assignment.machine].state
        return state is not MachineState.READY and (state is MachineState.LOST or self.given_up(assignment))

    def written_off(self, assignment: Assignment) -> bool:
        """Whether the assignment counts as ended as soon as it is told to stop, since its agent will not answer."""
        return (
            self.given_up(assignment) if self.jobs[assignment.job].spec.at_most_once else self.out_of_reach(assignment)
        )

    def wall_time(self, cell_time_s: float) -> float:
        return cell_time_s - self.counters.clock_skew_s

    def last_assignments(self) -> LastAssignments:
        return LastAssignments(self.columns.last_assignment[: len(self.columns)].tolist())

    def apply(self, change: Change) -> None:
        """Apply one change to the records, and to everything that is derived from them."""
        match change:
            case Assignment():
                if change.id in (job := self.jobs[change.job]).assignments:
                    self._replace_assignment(job, change)
                else:
                    self.add_assignments([change])
            case Decision():
                if change.outcome is Outcome.PENDING:
                    self.jobs[change.job].scheduling.causes[change.task] = change.cause
                    self.jobs[change.job].tallies.touch(change.task)
            case AssignmentDropped():
                self.jobs[change.job].drop(change.id)
            case Job():
                self._put_job(change)
            case JobRemoved():
                del self.jobs[change.job]
                self.booked.pop(change.job, None)
                self.system_jobs.pop(change.job, None)
                self.tenants[change.job.namespace].remove_job(change.job)
                self.labelled.remove(change.job)
                self.routes.remove(change.job)
                self.history.pop(change.job, None)
            case Loans():
                residents = ((self.jobs[each.job], each) for each in self.residents[change.machine].values())
                self._ledger.put_loans(change, self.machines[change.machine].number, residents)
            case UsageDay():
                self.history.setdefault(change.job, {})[change.day] = change
            case UsageExpired():
                self._expire_usage(change.before_day)
            case Compliance():
                self.compliance = change
                self.columns.set_headroom(*change.headroom)
            case Round():
                self.round = change
            case IdempotencyRecord():
                self.idempotency.put(change)
            case IdempotencyExpired():
                self.idempotency.expire(change.before_s)
            case Keyring():
                self.keyring = change
            case NetworkSettings():
                self.network = change
            case SignInSettings():
                self.sign_in = change
            case MachineListeners():
                self.listeners[change.machine] = change.listeners
            case Eviction():
                self.tenants[change.namespace].note_eviction(change)
            case Secret():
                self.tenants[change.namespace].secrets[change.name] = change
            case SecretRemoved():
                del self.tenants[change.namespace].secrets[change.name]
            case Inventory():
                self.locality.put(self.machines[change.machine].number, change)
            case Volume():
                self._put_volume(change)
            case VolumeRemoved():
                del self.volumes[change.machine][change.id], self.kept_volumes[change.id]
            case Pinned():
                self.jobs[change.job].pin(change.specs)
            case Orphan():
                self.orphans.setdefault(change.machine, set()).add(change.assignment)
            case OrphansGone():
                self.orphans[change.machine].difference_update(change.assignments)
            case LastAssignments():
                self.columns.last_assignment[: len(change.by_row)] = change.by_row
            case Offer():
                self.external.offers[change.id] = change
            case OfferEnded():
                self.external.offers.pop(change.id, None)  # a standby may have loaded the cell since it was made
            case Term():
                self.external.offers.clear()
            case Webhook():
                self.webhooks[change.name] = change
            case WebhookRemoved():
                del self.webhooks[change.name]
            case Mix():
                self.mix = change
            case Machine():
                self._put_machine(change)
            case Namespace():
                self._put_namespace(change)
            case NamespaceRemoved():
                self._put_namespace(Namespace(spec=NamespaceSpec(name=change.name)))
                del self.tenants[change.name]
                self.history = {key: days for key, days in self.history.items() if key.namespace != change.name}
            case Credential() | CredentialRevoked():
                self._put_credential(change)
            case SchedulerCall() | AuditEntry() | ClockStepped():
                pass  # these are only for the record
            case _:
                assert_never(change)

    def _put_credential(self, change: Credential | CredentialRevoked) -> None:
        if earlier := self.credentials.pop(change.subject, None):
            del self.holders[earlier.digest]
            self.credentials_ended += 1
            self.sessions.pop(change.subject, None)
        if isinstance(change, Credential):
            self.credentials[change.subject] = self.holders[change.digest] = change
            if change.session:
                self.sessions[change.subject] = change

    def _expire_usage(self, before_day: int) -> None:
        for key, days in list(self.history.items()):
            for day in [day for day in days if day < before_day]:
                del days[day]
            if not days:
                del self.history[key]

    def _count(self, assignments: list[Assignment], sign: int) -> None:
        """Remove live assignments from every sum with a `sign` of -1, or add them back with +1.

        Callers do both around a change to what the assignments count for.
        """
        for assignment in assignments:
            job, machine = self.jobs[assignment.job], self.machines[assignment.machine]
            if sign < 0:
                self._ledger.release(job, assignment, machine.number)
            else:
                self._ledger.take(job, assignment, machine.number)
            if assignment.active:
                self._count_active(job, assignment.version, [machine], one_row(machine.number), sign)

    def _count_active(self, job: JobState, version: int, machines: Sequence[Machine], rows: Rows, sign: int) -> None:
        """Count one task on each of these machines as active, or as no longer active."""
        spec, need = job.specs[version], job.needs[version]
        self.tenants[job.key.namespace].count_tasks(spec, held := held_on(machines, need, sign), sign * len(machines))
        self.columns.count_load(rows, need, sign)
        for machine in machines if spec.slots else ():
            self.slots.count(job.key, machine.number, sign)
        if (scheduler := job.job.spec.scheduler) != BUILT_IN_SCHEDULER:
            self.external.held[scheduler] = list(map(add, self.external.held.get(scheduler, (0, 0, 0, 0)), held))

    def _put_volume(self, volume: Volume) -> None:
        on_machine = self.volumes.setdefault(volume.machine, {})
        if (before := on_machine.get(volume.id)) and not before.released:
            del self.jobs[before.job].volumes[before.task]
            self.jobs[before.job].tallies.touch(before.task)
        if volume.released:
            self.kept_volumes[volume.id] = volume
        else:
            self.jobs[volume.job].volumes[volume.task] = volume
            self.jobs[volume.job].tallies.touch(volume.task)
            self.kept_volumes.pop(volume.id, None)
        on_machine[volume.id] = volume

    def _put_namespace(self, namespace: Namespace) -> None:
        tenant = self.tenants.setdefault(namespace.name, Tenant(namespace))
        old, new = tenant.spec, namespace.spec
        room_changed = tenant.record.reserved_room != namespace.reserved_room or old.reserved != new.reserved
        if room_changed or old.own_machines != new.own_machines:
            self.columns.derived.clear()
            self.columns.derived_from_state.clear()
            for job in tenant.system_jobs.values():  # other machines may suit them now
                job.tallies.clear()
        tenant.record = namespace
        if namespace.spec.reserved:
            self.reserving[namespace.name] = tenant
        else:
            self.reserving.pop(namespace.name, None)

    def _put_job(self, job: Job, earlier_specs: dict[int, JobSpec] | None = None) -> None:
        if state := self.jobs.get(job.key):
            differs = _occupants_differ(state.spec, job.spec) or state.is_recharged_by(job)
            changed = list(state.live()) if differs else []
            self._count(changed, -1)
            state.put_job(job)
            self._count(changed, +1)
        else:
            state = self.jobs[job.key] = JobState(job, earlier_specs)
        self.labelled.put(state)
        self.routes.put(state)
        self.tenants[job.key.namespace].put_job(state)
        if job.booking:
            self.booked[job.key] = state
        else:
            self.booked.pop(job.key, None)
        if job.spec.kind.one_per_machine:
            self.system_jobs[job.key] = state
        else:
            self.system_jobs.pop(job.key, None)

    def add_assignments(self, new: Sequence[Assignment], *, recount: bool = True) -> None:
        """Apply new assignments of one job and version. It is the same as applying each, and far quicker."""
        job, version = self.jobs[new[0].job], new[0].version
        tenant, spec = self.tenants[job.key.namespace], job.specs[version]
        machines = [self.machines[each.machine] for each in new]
        job.add(new, numbers := [each.number for each in machines])
        self.healthy_tasks += sum([each.progress.healthy for each in new])
        live, rows = new, np.array(numbers, np.intp)
        live_rows, is_active = rows, [each.active for each in new]
        if not (all_active := all(is_active)):  # as when a cell is loaded
            is_live = [each.live for each in new]
            live, live_rows = list(compress(new, is_live)), rows.compress(is_live)
            machines, rows = list(compress(machines, is_active)), rows.compress(is_active)
        if live:
            for each in live:
                self.residents[each.machine][each.id] = each
            self._ledger.take_all(job, live, live_rows)
            self._count_active(job, version, machines, rows, +1)
            for each in live if spec.labels or spec.anti_affinity else ():
                self.labelled.add_task(spec, each)
        if spec.kind is Kind.SERVICE:
            tenant.note_new_tasks(new)
        if recount and (not all_active or _counts_by_task(job, version)):
            tenant.recount(job)

    def _replace_assignment(self, job: JobState, assignment: Assignment) -> None:
        before, machine = job.replace(assignment), self.machines[assignment.machine]
        spec, row, residents = job.specs[assignment.version], machine.number, self.residents[assignment.machine]
        self.healthy_tasks += assignment.progress.healthy - before.progress.healthy
        if live := assignment.live:
            residents[assignment.id] = assignment
            if assignment.lease and before.lease and assignment.lease.idle != before.lease.idle:
                self._ledger.release(job, before, row)
                self._ledger.take(job, assignment, row)
            elif assignment.stop or spec.max_runtime_s or job.job.spec.max_runtime_s:
                self.occupants.put(job, assignment, self.held_by(assignment), row)
        elif residents.pop(assignment.id, None):
            self._ledger.release(job, assignment, row)
            self.occupants.remove(assignment.id)
            if spec.labels or spec.anti_affinity:
                self.labelled.remove_task(spec, assignment)
        if sign := (live and not assignment.stop) - before.active:
            self._count_active(job, assignment.version, [machine], one_row(row), sign)
        tenant = self.tenants[job.key.namespace]
        if spec.kind is Kind.SERVICE:
            tenant.note_health(assignment)
        may_have_a_result = not live and job.job.spec.kind.runs_to_completion
        if (may_have_a_result or (sign and _counts_by_task(job, assignment.version))) and not job.job.stopped:
            tenant.recount(job)

    def _put_machine(self, machine: Machine) -> None:
        before, residents = self.machines.get(machine.name), self.residents.setdefault(machine.name, {})
        # What a task takes can depend on the machine's spec, so a new spec means counting again.
        changed = list(residents.values()) if before and before.spec != machine.spec else []
        self._count(changed, -1)
        self.machines[machine.name] = machine
        self.columns.put(machine)
        self._count(changed, +1)
        for assignment in residents.values():
            self.jobs[assignment.job].changes += 1
            self.jobs[assignment.job].tallies.touch(assignment.task)
        for job in self.system_jobs.values():
            job.tallies.touch(machine.number)


def _counts_by_task(job: JobState, version: int) -> bool:
    """Whether the job's use of quota changes when a task of this version is placed or stopped."""
    return bool(job.specs[version].slots or job.spec.parallelism) or version not in job.current


def _occupants_differ(old: JobSpec, new: JobSpec) -> bool:
    """Whether a new spec changes its running tasks' tier, scheduler or end time."""
    names = "priority", "preemption", "stateful", "scheduler", "max_runtime_s", "retries", "stop_grace_s"
    return old is not new and any(getattr(old, name) != getattr(new, name) for name in names)


def checkpoint_of(cell: Cell) -> Checkpoint:
    return Checkpoint(records_of(cell), cell.settings, cell.last_assignments())


def records_of(cell: Cell) -> Snapshot:
    """Return the records from which a what-if or a replay builds its own cell. They are frozen, so both can share them.

    What has no bearing on placement is left out, such as credentials and the values of secrets.
    """
    tenants, jobs = cell.tenants.values(), cell.jobs.values()
    return Snapshot(
        counters=structs.replace(cell.counters, time_s=cell.now_s),
        mix=cell.mix,
        namespaces=[each.record for each in tenants],
        secrets=[structs.replace(secret, sealed=b"") for each in tenants for secret in each.secrets.values()],
        evictions=[eviction for each in tenants for eviction in each.evictions],
        machines=list(cell.columns.machines),
        inventory=cell.locality.inventory(),
        volumes=[each for on_machine in cell.volumes.values() for each in on_machine.values()],
        loans=list(cell.loans.values()),
        usage=[each for days in cell.history.values() for each in days.values()],
        compliance=cell.compliance,
        round=cell.round,
        jobs=[each.job for each in jobs],
        earlier_specs={
            job.key: {version: spec for version, spec in job.specs.items() if version != job.job.version}
            for job in jobs
            if len(job.specs) > 1
        },
        assignments=[each for job in jobs for each in job.assignments.values()],
        offers=list(cell.external.offers.values()),
        pending_causes={job.key: dict(job.scheduling.causes) for job in jobs if job.scheduling.causes},
    )
