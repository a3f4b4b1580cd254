"""Collects the orders that each machine must be sent once the current changes are durable."""

from collections import defaultdict

from msgspec import Struct, structs

from packhorse.cell.cell import Cell
from packhorse.cell.charge import can_move
from packhorse.control.transaction.guard import Guard
from packhorse.model.attempt import Assignment, Phase, StopCause
from packhorse.model.inventory import Volume
from packhorse.model.job import TASK_SETTINGS, JobKey, JobSpec
from packhorse.model.order import AssignmentInfo, Desired, Order, Peer, Prefetch, Template, assets_of, receipt_for
from packhorse.model.priority import PRODUCTION_PRIORITY


def has_clients(spec: JobSpec, assignment: Assignment, cause: StopCause) -> bool:
    """Return whether the assignment is an endpoint whose clients can go to other tasks of its job."""
    others_serve = cause is not StopCause.JOB_STOPPED and not spec.gang
    return not spec.kind.runs_to_completion and bool(assignment.ports) and assignment.progress.healthy and others_serve


class _Pending(Struct):
    """What the next message to one machine must contain."""

    whole: bool = False  # send the machine's whole set of assignments, and not only the differences
    run: list[int] = []
    stop: list[int] = []
    forget: list[int] = []
    fetch: list[JobKey] = []
    discard: bool = False  # send the volumes that it must delete


class Dispatch:
    """Notes which assignments each machine must hear about, and builds the messages at the end of the step.

    A message is built from the cell as it is then, so it never carries an order that a later change has cancelled.
    """

    def __init__(self, cell: Cell, guard: Guard) -> None:
        self._cell = cell
        self._guard = guard
        self._to_resend: dict[str, None] = {}  # machines whose last orders could not be put together
        self._pending: defaultdict[str, _Pending] = defaultdict(_Pending)

    def __bool__(self) -> bool:
        return bool(self._pending)

    def run(self, *assignments: Assignment) -> None:
        for assignment in assignments:
            if not (assignment.withheld or assignment.lease):
                self._pending[assignment.machine].run.append(assignment.id)

    def stop(self, assignment: Assignment) -> None:
        if not assignment.lease:
            self._pending[assignment.machine].stop.append(assignment.id)

    def forget(self, machine: str, assignment_id: int) -> None:
        """Tell the agent that the end of this assignment is recorded, so that it can drop its own record."""
        self._pending[machine].forget.append(assignment_id)

    def fetch_ahead(self, machine: str, job: JobKey) -> None:
        self._pending[machine].fetch.append(job)

    def discard(self, volume: Volume) -> None:
        self._pending[volume.machine].discard = True

    def send_whole(self, machine: str) -> None:
        self._pending[machine].whole = True

    def take(self) -> dict[str, Desired]:
        """Return the message for each machine that has one, and start afresh."""
        templates: dict[tuple[JobKey, int], Template] = {}
        pending, self._pending, messages = self._pending, defaultdict(_Pending), dict[str, Desired]()
        for machine in (name for name in pending if not self._cell.machines[name].agentless):
            with self._guard.around("writing a machine's orders"):
                messages[machine] = self._desired(machine, pending[machine], templates)
            if machine not in messages:
                self._to_resend[machine] = None
        return messages

    def try_again(self) -> None:
        """Send a whole set of assignments to each machine whose last message could not be built."""
        for machine in self._to_resend:
            self.send_whole(machine)
        self._to_resend.clear()

    def _desired(self, machine: str, pending: _Pending, templates: dict[tuple[JobKey, int], Template]) -> Desired:
        residents, counters = self._cell.residents[machine], self._cell.counters
        orders: dict[tuple[JobKey, int], Order] = {}
        for assignment in residents.values() if pending.whole else map(residents.get, pending.run):
            if assignment is None or assignment.stop or assignment.withheld or assignment.lease:
                continue
            key = assignment.job, assignment.version
            if key not in orders:
                if key not in templates:
                    templates[key] = self._template(*key)
                orders[key] = Order(templates[key], [])
            volume = self._cell.jobs[assignment.job].volumes[assignment.task] if templates[key].volumes else None
            orders[key].assignments.append(_info(assignment, volume))
        stop = (
            [each.id for each in residents.values() if each.stop and not each.lease] if pending.whole else pending.stop
        )
        desired = Desired(pending.whole, counters.epoch, counters.revision, list(orders.values()), stop, pending.forget)
        desired.metering = self._cell.settings.metering if pending.whole else None
        for stopping in map(residents.get, stop):
            if stopping and stopping.stop and stopping.stop.gets_notice:
                desired.evicted.append(stopping.id)
            if (
                stopping
                and stopping.stop
                and has_clients(self._cell.jobs[stopping.job].settings(stopping.version), stopping, stopping.stop)
            ):
                desired.withdrawn.append(stopping.id)
        if pending.discard or pending.whole:
            desired.discard = [each.id for each in self._cell.volumes.get(machine, {}).values() if each.deleting]
        for job in filter(None, map(self._cell.jobs.get, dict.fromkeys(pending.fetch))):
            if assets := assets_of(job.spec, self._sealed(job.spec)):
                receipt = receipt_for(job.job) if job.spec.volumes else ""
                desired.fetch.append(Prefetch(**structs.asdict(assets), receipt=receipt))
        return desired

    def _sealed(self, spec: JobSpec) -> dict[str, bytes]:
        secrets = self._cell.tenants[spec.namespace].secrets
        return {name: secrets[name].sealed for name in spec.secret_names if name in secrets}

    def _template(self, key: JobKey, version: int) -> Template:
        job, machines = self._cell.jobs[key], self._cell.machines
        members = job.members() if job.specs[version].gang else []
        peers = tuple(Peer(machines[each.machine].spec.address or each.machine, each.ports) for each in members)
        spec, secrets = job.specs[version], self._cell.tenants[key.namespace].secrets
        settings = job.settings(version)
        return structs.replace(
            Template.of(spec, version, peers, self._sealed(spec)),
            hides_machine=self._cell.tenants[key.namespace].spec.hide_machines,
            # The agent treats reserved work as production work.
            priority=max(job.spec.priority, PRODUCTION_PRIORITY * job.needs[version].reserved),
            charge=job.needs[version].charge if job.job.estimate else None,
            can_move=can_move(job.job, spec),
            declared=not job.spec.is_observed,
            at_most_once=job.spec.at_most_once,
            secrets_revision=max((secrets[name].revision for name in spec.secret_names if name in secrets), default=0),
            sets_settings=version in job.current or version in job.approved,
            **{name: getattr(settings, name) for name in TASK_SETTINGS},
        )


def _info(assignment: Assignment, volume: Volume | None) -> AssignmentInfo:
    # An agent that knows the assignment ignores this number. One that has lost its state must not reuse one.
    progress = assignment.progress
    attempt = progress.attempt + (progress.phase is not Phase.STARTING)
    return AssignmentInfo(
        assignment.id,
        assignment.task,
        assignment.gpus,
        assignment.ports,
        attempt,
        progress.failures,
        progress.streak,
        progress.last_exit,
        volume.id if volume else None,
        bool(volume and volume.made),
        volume.made_for if volume else "",
    )
