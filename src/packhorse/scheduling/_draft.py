"""One plan in the making, against a scheduler's own copy of the cell."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.external.offers import free_amounts, taken_by
from packhorse.control.placement.placing import batches_of
from packhorse.model.decision import Ranked
from packhorse.model.external import Propose
from packhorse.model.offer import OfferedRoom
from packhorse.model.plan import Placement, Plan
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.scheduler.domains import DomainRule
from packhorse.scheduler.engine import Engine
from packhorse.scheduler.filters import domain_rules
from packhorse.scheduler.sampling import Filtered, filter_rows
from packhorse.wire.api import Quantities


class Candidate(NamedTuple):
    """A machine that could take the next task."""

    name: str
    attributes: Mapping[str, str]  # zone, rack, labels: all that a constraint can ask about
    capacity: Quantities
    free: Quantities
    fits: int  # how many more of the job's tasks
    tasks: int  # of the job, that it has or that this draft gives it


class Draft:
    """What a scheduler's function is handed. Tasks that it does not place go on waiting."""

    def __init__(self, cell: Cell, job: JobState, tasks: list[int], engine: Engine) -> None:
        job = job.as_seen_by(tasks[0])
        self._cell, self._job, self._engine = cell, job, engine
        spec = job.spec
        self.namespace, self.name, self.priority = spec.namespace, spec.name, spec.priority
        self.labels: Mapping[str, str] = spec.labels
        self.needs = Quantities(*taken_by(job))
        self.tasks = tasks
        self.all_or_nothing = False
        self._plan = Plan(
            job=job.key, version=job.job.version, scheduler=spec.scheduler, policy="custom", placements=[]
        )
        self._declined, self._feasible = "", 0

    def candidates(self) -> list[Candidate]:
        """By the built-in filters, and with this draft's placements counted."""
        found = [each for row, each in self._open.items() if all(rule.admits(row) for rule in self._rules)]
        self._feasible = len(found)
        return found

    def place(self, task: int, machine: Candidate | str, *, cost: float | None = None) -> None:
        """`cost` is for the record, where `why` shows it. The master has the last word on whether the task fits."""
        name = machine if isinstance(machine, str) else machine.name
        ranking = () if cost is None else (Ranked(name, [float(cost)]),)
        self._plan.placements.append(Placement(task, name, feasible_count=self._feasible, ranking=ranking))
        self._plan = structs.replace(self._plan, funnel=self._filtered.funnel, part_names=("cost",))
        row = self._cell.machines[name].number if name in self._cell.machines else -1
        if before := self._open.get(row):
            for rule in self._rules:
                rule.add(row)
            free = Quantities(*OfferedRoom(*structs.astuple(before.free)).less(taken_by(self._job), 1))
            self._open[row] = before._replace(free=free, fits=before.fits - 1, tasks=before.tasks + 1)
            if before.fits == 1:
                del self._open[row]

    def decline(self, reason: str) -> None:
        """Place nothing, and have `why` give this reason. The job comes up again within 10 s."""
        self._declined = (
            "".join(each if each.isprintable() else " " for each in reason).strip()[:300] or "it gave no reason"
        )

    def use_built_in(self) -> None:
        """Let the built-in engine plan these tasks, in place of what has been drafted. It may preempt."""
        self._plan = self._engine.plan(self._cell, self._job, self.tasks)

    def _proposal(self) -> Propose:
        plan = structs.replace(self._plan, placements=[]) if self._declined else self._plan
        return Propose(plan, self.all_or_nothing, self._declined, self._cell.counters.revision)

    @cached_property
    def _filtered(self) -> Filtered:
        return filter_rows(self._cell, self._job)

    @cached_property
    def _rules(self) -> list[DomainRule]:
        return list(domain_rules(self._cell, self._job))

    @cached_property
    def _open(self) -> dict[int, Candidate]:
        machines, room, _ = self._filtered
        free, own = free_amounts(self._cell, self._job, machines), Counter(self._job.current_rows().tolist())
        found = {}
        for row in room.nonzero()[0].tolist():
            spec = self._cell.columns.machines[row].spec
            capacity = Quantities(spec.cpu_milli, spec.memory_bytes, spec.disk_bytes, spec.gpus * WHOLE_GPU_MILLI)
            left = Quantities(*free[row].tolist())
            found[row] = Candidate(spec.name, spec.attributes(), capacity, left, int(room[row]), own[row])
        return found


def proposal_for(cell: Cell, job: JobState, engine: Engine, decide: Callable[[Draft], None]) -> Propose:
    """Tasks that have a volume are drafted one by one, until one finds room."""
    for batch in batches_of(job, len(job.scheduling.waiting)):
        if not (tasks := [task for task in batch if task >= 0]):  # the others only stand for those not handed out
            continue
        decide(draft := Draft(cell, job, tasks, engine))
        proposal = draft._proposal()
        if proposal.plan.placements or proposal.declined:
            break
    return proposal
