"""Chooses which of a service's tasks to keep when it is scaled down."""

from collections import Counter

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.rules import HOST, Mode


def best_to_keep(cell: Cell, job: JobState, how_many: int) -> list[int]:
    """Return the indexes of the tasks that leave the best spread.

    Unplaced tasks are dropped first, then those that are unhealthy or on a machine that is draining or not ready. Among
    equals, the highest index is dropped.
    """
    columns, sound, placed = cell.columns, {}, set()
    for assignment in (each for each in job.live() if each.active):
        placed.add(assignment.task)
        row, progress = cell.row(assignment), assignment.progress
        if columns.ready[row] and not columns.draining[row] and (progress.healthy or not progress.streak):
            sound[assignment.task] = row
    rest = sorted((task for task in job.indexes() if task not in sound), key=lambda task: task not in placed)
    return sorted(
        [*_by_merit(cell, job, {task: sound[task] for task in job.indexes() if task in sound}), *rest][:how_many]
    )


def _by_merit(cell: Cell, job: JobState, rows: dict[int, int]) -> list[int]:
    """Order the tasks so that every prefix is well spread. `rows` maps each task to its machine.

    The tasks are sorted into round-robin order over each kind of domain. The sorts are stable and the least important
    kind comes first, so it only breaks the ties of the next.
    """
    tasks, spread, together = list(rows), job.spec.spread, job.spec.together

    def domain(task: int, key: str) -> int:
        return int(cell.columns.domains(key).codes[rows[task]])

    def rounds(key: str) -> dict[int, int]:
        """Return, for each task, how many earlier tasks are in the same domain."""
        seen, found = Counter[int](), {}
        for task in tasks:
            found[task] = seen[domain(task, key)]
            seen[domain(task, key)] += 1
        return found

    on_host = rounds(HOST) if spread.host is not Mode.OFF else dict.fromkeys(tasks, 0)
    tasks.sort(key=on_host.__getitem__)
    for key in reversed(dict.fromkeys([*spread.max_skew, *spread.domains()])):
        # A machine's second task comes after all first tasks, unless host spread is soft and this key has a max_skew.
        hard = spread.host is not Mode.REQUIRE and key in spread.max_skew
        tasks.sort(key={task: (0 if hard else on_host[task], turn) for task, turn in rounds(key).items()}.__getitem__)
    if together.mode is not Mode.OFF:
        homes = {task: domain(task, together.within) for task in tasks}
        sizes = Counter(homes.values())
        tasks.sort(key=lambda task: (on_host[task], -sizes[homes[task]], homes[task]))
    return tasks
