"""Collects what each machine must be told once the current changes are durable."""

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
    """Whether it was an endpoint, and there are others for its clients to go to."""
    others_serve = cause is not StopCause.JOB_STOPPED and not spec.gang
    return not spec.kind.runs_to_completion and bool(assignment.ports) and assignment.progress.healthy and others_serve


class _News(Struct):
    whole: bool = False
    run: list[int] = []
    stop: list[int] = []
    forget: list[int] = []
    fetch: list[JobKey] = []
    discard: bool = False


class Dispatch:
    def __init__(self, cell: Cell, guard: Guard) -> None:
        self._cell, self._guard = cell, guard
        self._owed: dict[str, None] = {}  # machines whose last orders could not be put together
        self._news: defaultdict[str, _News] = defaultdict(_News)

    def __bool__(self) -> bool:
        return bool(self._news)

    def run(self, assignment: Assignment) -> None:
        if not (assignment.withheld or assignment.lease):
            self._news[assignment.machine].run.append(assignment.id)

    def stop(self, assignment: Assignment) -> None:
        if not assignment.lease:
            self._news[assignment.machine].stop.append(assignment.id)

    def forget(self, machine: str, assignment_id: int) -> None:
        self._news[machine].forget.append(assignment_id)

    def fetch_ahead(self, machine: str, job: JobKey) -> None:
        self._news[machine].fetch.append(job)

    def discard(self, volume: Volume) -> None:
        self._news[volume.machine].discard = True

    def send_whole(self, machine: str) -> None:
        self._news[machine].whole = True

    def take(self) -> dict[str, Desired]:
        templates: dict[tuple[JobKey, int], Template] = {}
        news, self._news, messages = self._news, defaultdict(_News), dict[str, Desired]()
        for machine in (name for name in news if not self._cell.machines[name].agentless):
            with self._guard.around("writing a machine's orders"):
                messages[machine] = self._desired(machine, news[machine], templates)
            if machine not in messages:
                self._owed[machine] = None
        return messages

    def try_again(self) -> None:
        for machine in self._owed:
            self.send_whole(machine)
        self._owed.clear()

    def _desired(self, machine: str, news: _News, templates: dict[tuple[JobKey, int], Template]) -> Desired:
        residents, counters = self._cell.residents[machine], self._cell.counters
        orders: dict[tuple[JobKey, int], Order] = {}
        for assignment in residents.values() if news.whole else map(residents.get, news.run):
            if assignment is None or assignment.stop or assignment.withheld or assignment.lease:
                continue
            key = assignment.job, assignment.version
            if key not in orders:
                if key not in templates:
                    templates[key] = self._template(*key)
                orders[key] = Order(templates[key], [])
            volume = self._cell.jobs[assignment.job].volumes[assignment.task] if templates[key].volumes else None
            orders[key].assignments.append(_info(assignment, volume))
        stop = [each.id for each in residents.values() if each.stop and not each.lease] if news.whole else news.stop
        desired = Desired(news.whole, counters.epoch, counters.revision, list(orders.values()), stop, news.forget)
        desired.metering = self._cell.settings.metering if news.whole else None
        for each in map(residents.get, stop):
            if each and each.stop and each.stop.gets_notice:
                desired.evicted.append(each.id)
            if each and each.stop and has_clients(self._cell.jobs[each.job].settings(each.version), each, each.stop):
                desired.withdrawn.append(each.id)
        if news.discard or news.whole:
            desired.discard = [each.id for each in self._cell.volumes.get(machine, {}).values() if each.deleting]
        for job in filter(None, map(self._cell.jobs.get, dict.fromkeys(news.fetch))):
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
            # To its agent, reserved work is production.
            priority=max(job.spec.priority, PRODUCTION_PRIORITY * job.needs[version].reserved),
            charge=job.needs[version].charge if job.job.estimate else None,
            can_move=can_move(job.job, spec),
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
