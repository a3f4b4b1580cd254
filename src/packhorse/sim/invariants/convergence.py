"""Checks that the cell's records agree with what really happens on its machines."""

from collections import Counter
from collections.abc import Collection

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.reconcilers.by_kind import wanted_tasks
from packhorse.model.attempt import Phase
from packhorse.model.job import JobKey
from packhorse.model.machine import MachineState
from packhorse.sim.invariants.placement import require
from packhorse.sim.machines.machine import FakeAttempt, FakeMachine


class StartCheck:
    """Sees every attempt start. No attempt may run twice, and no `at_most_once` task may run on two machines."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, int]] = set()
        self._sole: dict[tuple[JobKey, int], FakeAttempt] = {}

    def check(self, run: FakeAttempt, *, at_most_once: bool) -> None:
        key = JobKey(run.namespace, run.job)
        require((run.assignment, run.attempt) not in self._seen, f"attempt {run.attempt} of {key}/{run.task} ran twice")
        self._seen.add((run.assignment, run.attempt))
        if (earlier := self._sole.pop((key, run.task), None)) and at_most_once:
            require(earlier.ended is not None, f"{key}/{run.task} is at_most_once, and runs on two machines")
        if at_most_once:
            self._sole[key, run.task] = run


def check_same(followed: Cell, loaded: Cell) -> None:
    """Check that a standby's copy of the cell equals a fresh load from the database."""

    def contents(cell: Cell) -> dict[str, object]:
        return {
            "jobs": {key: (job.job, job.assignments, job.results, job.volumes) for key, job in cell.jobs.items()},
            "machines": (cell.machines, cell.columns.free[: len(cell.machines)].tolist()),
            "namespaces": {name: (each.record, each.held, each.unfinished) for name, each in cell.tenants.items()},
            "loads": (cell.loans, cell.columns.profiles[: len(cell.machines)].tolist()),
            "histories": (cell.history, cell.compliance, cell.round),
            "orphans": {name: each for name, each in cell.orphans.items() if each},
            "idempotency records": cell.idempotency.size_bytes,
        }

    theirs = contents(loaded)
    for name, ours in contents(followed).items():
        require(ours == theirs[name], f"a standby's {name} differ from the database's")


def check_settled(cell: Cell, machines: Collection[FakeMachine]) -> None:
    """Check that the machines run exactly what the cell says, and that every task runs once, has ended, or waits."""
    for machine in machines:
        name, residents = machine.spec.name, cell.residents.get(machine.spec.name, {})
        for slot in (each for each in residents.values() if each.lease):
            require(slot.lease and cell.now_s < slot.lease.until_s + 2, f"a lease of {slot.job} has outlived its time")
        residents = {key: each for key, each in residents.items() if not each.lease}
        require(name in cell.machines and cell.machines[name].state is MachineState.READY, f"{name} is not ready")
        require(not cell.orphans.get(name), f"the record has ranges open on {name} for tasks that have gone")
        shown = {
            key: each.progress.attempt for key, each in residents.items() if each.progress.phase is not Phase.STARTING
        }
        actual = {key: run.attempt for key, run in machine.running.items()}
        require(shown == actual, f"{name} runs the assignments {sorted(actual)}, and the cell has {sorted(shown)}")
        sent = {key for key, each in residents.items() if not each.withheld}
        require(sent == machine.supervisor.assignments.keys(), f"the agent of {name} disagrees with the cell")
        for placed in residents.values():
            # A job that keeps failing never settles, and may keep preempting others.
            waiting = placed.progress.streak or placed.withheld or any(other in residents for other in placed.awaits)
            moving = cell.now_s <= (placed.gone_by or 0) + 1 if placed.stop else placed.id in actual or waiting
            require(moving, f"{placed.job}/{placed.task} is stuck on {name}")
    for job in cell.jobs.values():
        copies, wanted, rollout = Counter(each.task for each in job.live()), wanted_tasks(cell, job), job.job.rollout
        require(copies.keys() <= set(wanted), f"{job.key} has tasks that it does not want")
        if rollout and rollout.promoted and not (rollout.halted or job.job.stopped or job.job.awaiting):
            require(job.scheduling.waiting and not rollout.healthy_before, f"{job.key} is still updating")
        for task in wanted:
            require(rollout or _runs_once(job, task), f"{job.key}/{task} runs twice")
            done = task in job.results or (job.spec.gang and job.live_count)
            require(copies[task] or done or task in job.scheduling.waiting, f"{job.key}/{task} has been forgotten")


def _runs_once(job: JobState, task: int) -> bool:
    """Return whether the task has at most one active copy, or an old healthy copy and its unhealthy replacement.

    A revert has no deadline, so such a pair may last for ever.
    """
    active = [each for each in job.of_task(task) if each.active]
    states = [(each.version in job.current, each.progress.healthy) for each in active]
    return len(active) <= 1 or states == [(False, True), (True, False)]
