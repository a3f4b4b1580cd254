"""A harness whose jobs have a history of use, and whose machines report use every five minutes."""

from packhorse.model import event as events
from packhorse.model.decision import Outcome
from packhorse.model.quantities import GIB
from packhorse.model.sizing import CpuMemory
from packhorse.model.usage import Loans, Sample, Use
from packhorse.supervisor.meter import settled_reservation
from tests.rigs.harness import Harness, key, machine

DAY = 288


def between(first_hour, last_hour, busy, idle=0.1):
    """A daily pattern."""
    return lambda n: busy if first_hour <= n % DAY // 12 < last_hour else idle


class MeasuredCell(Harness):
    """A job's use is two functions of the interval's number: its cores, and its GiB."""

    def __init__(self, names, cpu=10, memory_gib=64, **settings):
        super().__init__(*(machine(name, cpu, memory_gib) for name in names), lost_after_s=1e9, **settings)
        self.uses = {}

    @property
    def interval(self):
        return int(self.now.wall_s // 300)

    def use_of(self, name, n):
        cpu, memory = self.uses[name]
        return CpuMemory(round(1000 * cpu(n)), round(GIB * memory(n)))

    def start(self, name, cpu, memory=lambda n: 1, days=7, **fields):
        self.uses[name] = cpu, memory
        history = range(self.interval - days * DAY, self.interval)
        self.handle(events.Seed(key(name), [Sample(300 * (n + 1), 300, *self.use_of(name, n)) for n in history]))
        self.run(name, **fields)
        self.obey()

    def report_use(self):
        for name, residents in self.cell.residents.items():
            used = {each.id: (each, self.use_of(each.job.name, self.interval)) for each in residents.values()}
            uses = [Use(each, 300, cpu, cpu, memory) for each, (_, (cpu, memory)) in used.items()]
            kept = {
                each: settled_reservation(use, self.cell.jobs[task.job].need.charge)
                for each, (task, use) in used.items()
            }
            self.handle(events.UsageReported(name, uses, Loans(name, kept)))

    def live_through(self, hours):
        for _ in range(round(hours * 12)):
            self.seconds += 300
            self.report_use()
            for _ in range(5):
                self.handle(events.Tick())
            self.obey()

    def moves(self):
        return [each for each in self.decisions if each.outcome is Outcome.MIGRATED]

    def in_use(self):
        return sum(map(bool, self.cell.residents.values()))
