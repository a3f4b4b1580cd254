"""Builds the plan for one job, from an outside scheduler's own copy of the cell."""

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
    """A machine that could take the job's next task."""

    name: str
    attributes: Mapping[str, str]  # the zone, rack, labels and anything else that a constraint can test
    capacity: Quantities
    free: Quantities
    fits: int  # how many more of the job's tasks fit on the machine
    tasks: int  # how many of the job's tasks the machine has, including those that this draft places


class Draft:
    """A plan for one waiting job, which your scheduler's function fills in.

    `namespace`, `name`, `priority` and `labels` describe the job. `needs` is the room that one task takes, and `tasks`
    lists the tasks that may be placed now. A task that you do not place continues to wait. Set `all_or_nothing` to have
    the master reject the whole plan if it refuses one placement.
    """

    def __init__(self, cell: Cell, job: JobState, tasks: list[int], engine: Engine) -> None:
        job = job.as_seen_by(tasks[0])
        self._cell = cell
        self._job = job
        self._engine = engine
        spec = job.spec
        self.namespace = spec.namespace
        self.name = spec.name
        self.priority = spec.priority
        self.labels: Mapping[str, str] = spec.labels
        self.needs = Quantities(*taken_by(job))
        self.tasks = tasks
        self.all_or_nothing = False
        self._plan = Plan(
            job=job.key, version=job.job.version, scheduler=spec.scheduler, policy="custom", placements=[]
        )
        self._declined = ""
        self._feasible = 0

    def candidates(self) -> list[Candidate]:
        """Return the machines that pass the built-in filters, given this draft's placements so far."""
        found = [machine for row, machine in self._with_room.items() if all(rule.admits(row) for rule in self._rules)]
        self._feasible = len(found)
        return found

    def place(self, task: int, machine: Candidate | str, *, cost: float | None = None) -> None:
        """Propose that a task runs on a machine. The master checks the placement, and refuses it if it does not fit.

        `cost` is only recorded with the decision, and `packhorse why` shows it.
        """
        name = machine if isinstance(machine, str) else machine.name
        ranking = () if cost is None else (Ranked(name, [float(cost)]),)
        self._plan.placements.append(Placement(task, name, feasible_count=self._feasible, ranking=ranking))
        self._plan = structs.replace(self._plan, funnel=self._filtered.funnel, part_names=("cost",))
        row = self._cell.machines[name].number if name in self._cell.machines else -1
        if before := self._with_room.get(row):
            for rule in self._rules:
                rule.add(row)
            free = Quantities(*OfferedRoom(*structs.astuple(before.free)).less(taken_by(self._job), 1))
            self._with_room[row] = before._replace(free=free, fits=before.fits - 1, tasks=before.tasks + 1)
            if before.fits == 1:
                del self._with_room[row]

    def decline(self, reason: str) -> None:
        """Place nothing, and have `packhorse why` show this reason. You get the job again within 10 s."""
        self._declined = (
            "".join(char if char.isprintable() else " " for char in reason).strip()[:300] or "it gave no reason"
        )

    def use_built_in(self) -> None:
        """Replace this draft's placements with the built-in scheduler's plan, which may preempt other tasks."""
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
    def _with_room(self) -> dict[int, Candidate]:
        """The machines that have room for another task, by their row in the cell's arrays."""
        machines, room, _ = self._filtered
        free = free_amounts(self._cell, self._job, machines)
        tasks_on = Counter(self._job.current_rows().tolist())
        found = {}
        for row in room.nonzero()[0].tolist():
            spec = self._cell.columns.machines[row].spec
            capacity = Quantities(spec.cpu_milli, spec.memory_bytes, spec.disk_bytes, spec.gpus * WHOLE_GPU_MILLI)
            left = Quantities(*free[row].tolist())
            found[row] = Candidate(spec.name, spec.attributes(), capacity, left, int(room[row]), tasks_on[row])
        return found


def proposal_for(cell: Cell, job: JobState, engine: Engine, decide: Callable[[Draft], None]) -> Propose:
    """Have `decide` draft a plan for a job's waiting tasks, and return the proposal for the master.

    Tasks that have a volume get a draft each, and the first draft that places or declines is returned.
    """
    for batch in batches_of(job, len(job.scheduling.waiting)):
        # A negative index is a placeholder for a waiting task that the master did not list.
        if not (tasks := [task for task in batch if task >= 0]):
            continue
        decide(draft := Draft(cell, job, tasks, engine))
        proposal = draft._proposal()
        if proposal.plan.placements or proposal.declined:
            break
    return proposal
