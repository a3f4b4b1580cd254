"""A harness for the real controller, in which the test plays the clock and the agents."""

from msgspec import structs

from packhorse.control.controller import Controller
from packhorse.formats.jobfile.reading import read_job_documents
from packhorse.formats.namespaces import namespace_shape
from packhorse.formats.schema.tree import from_data
from packhorse.master.views.job_status import JobView
from packhorse.model import event as events
from packhorse.model.attempt import End, Exit, Phase, Progress
from packhorse.model.change import Counters, Snapshot
from packhorse.model.decision import Decision
from packhorse.model.job import JobKey
from packhorse.model.machine import MachineSpec
from packhorse.model.namespace import Namespace, unrestricted
from packhorse.model.order import Report
from packhorse.model.quantities import GIB
from packhorse.model.settings import Settings
from packhorse.model.viewer import SEES_ALL
from packhorse.plugins import Policies


def machine(name, cpu=4, memory_gib=8, **facts):
    return MachineSpec(name=name, cpu_milli=int(cpu * 1000), memory_bytes=int(memory_gib * GIB), **facts)


def job_spec(name="web", policies=None, **fields):
    return read_job_documents([{"name": name, "command": "serve"} | fields], policies or Policies())[0]


def key(name):
    """Of `JOB` or `NAMESPACE/JOB`."""
    namespace, _, name = name.rpartition("/")
    return JobKey(namespace or "default", name)


class Harness:
    def __init__(self, *machines, store=None, policies=None, **settings):
        self.store, self.settings, self.policies = store, Settings(**settings), policies or Policies()
        self.seconds, self.decisions, self.sent, self.silent = 0.0, [], [], set()
        self.changes, self.wall_at_start = [], 1e9
        self.restart()
        for each in machines:
            self.controller.handle(events.Connected(each), self.now)
        self.settle()

    def restart(self):
        new = Snapshot(counters=Counters(salt=7), namespaces=[Namespace(spec=unrestricted())])
        snapshot = self.store.take_over() if self.store else new
        self.controller = Controller(snapshot, self.settings, self.policies, self.now)
        self.cell = self.controller.cell

    @property
    def now(self):
        return events.Now(self.wall_at_start + self.seconds, self.seconds)

    def handle(self, *batch):
        for event in batch:
            self.controller.handle(event, self.now)
        self.settle()

    def ask(self, event):
        try:
            return self.controller.handle(event, self.now)
        finally:
            self.settle()

    def settle(self):
        for _ in range(1000):
            if not self.controller.busy:
                return
            step = self.controller.step(self.now)
            if self.store and step.batch.changes:
                self.store.commit(step.batch)
            self.decisions += [each for each in step.batch.changes if isinstance(each, Decision)]
            self.changes += step.batch.changes
            self.sent += step.messages.items()
        raise AssertionError("the controller never comes to rest")

    def run(self, name="web", **fields):
        if fields.get("namespace", "default") not in self.cell.tenants:
            self.namespace(fields["namespace"])
        self.handle(events.Submit([job_spec(name, self.policies, **fields)]))

    def namespace(self, name="default", **settings):
        spec = namespace_shape(unrestricted()).read(from_data({"name": name} | settings))
        self.handle(events.PutNamespace(spec))

    def wait(self, seconds):
        for _ in range(seconds):
            self.seconds += 1
            self.handle(
                *(events.StatusReported(name) for name in self.cell.machines if name not in self.silent), events.Tick()
            )

    def job(self, name="web"):
        return self.cell.jobs[key(name)]

    def live(self, name="web"):
        return sorted(self.job(name).live(), key=lambda each: (each.task, each.id))

    def homes(self, name="web"):
        return [each.machine for each in self.live(name) if each.active]

    def view(self, name="web"):
        return JobView(self.cell, self.job(name), SEES_ALL)

    def states(self, name="web"):
        states = self.view(name).states
        return list(map(states.state, states.tasks()))

    def report(self, assignment, **progress):
        self.handle(
            events.StatusReported(
                assignment.machine, [Report(assignment.id, structs.replace(assignment.progress, **progress))]
            )
        )

    def finish(self, assignment, end=End.SUCCEEDED, code=0):
        self.report(
            assignment, phase=Phase.ENDED, healthy=False, last_exit=Exit(assignment.progress.attempt, end, code)
        )

    def obey_once(self):
        """Every machine that can be heard does what it was asked. Returns whether there was anything."""
        news = []
        for name, residents in self.cell.residents.items():
            for each in residents.values():
                if name not in self.silent and (each.stop or not (each.progress.healthy or each.withheld)):
                    up = Progress(each.progress.attempt, Phase.RUNNING, healthy=True)
                    news.append(
                        events.StatusReported(
                            name, [Report(each.id, each.progress.ended(End.STOPPED) if each.stop else up)]
                        )
                    )
        self.handle(*news)
        return bool(news)

    def obey(self):
        while self.obey_once():
            pass
