"""Which of a service's tasks to keep when it is scaled down."""

from collections import Counter

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.rules import HOST, Mode


def best_to_keep(cell: Cell, job: JobState, how_many: int) -> list[int]:
    """Those that leave the best spread. Tasks without a machine go first, then ailing ones; of equals, the highest."""
    columns, sound, placed = cell.columns, {}, set()
    for each in (each for each in job.live() if each.active):
        placed.add(each.task)
        row = cell.row(each)
        if columns.ready[row] and not columns.draining[row] and (each.progress.healthy or not each.progress.streak):
            sound[each.task] = row
    rest = sorted((task for task in job.indexes() if task not in sound), key=lambda task: task not in placed)
    return sorted(
        [*_by_merit(cell, job, {task: sound[task] for task in job.indexes() if task in sound}), *rest][:how_many]
    )


def _by_merit(cell: Cell, job: JobState, rows: dict[int, int]) -> list[int]:
    """An order in which every prefix is well spread.

    The tasks are dealt out in rounds over each kind of domain, the least important first, so that it breaks the
    ties of the next.
    """
    tasks, spread, together = list(rows), job.spec.spread, job.spec.together

    def domain(task: int, key: str) -> int:
        return int(cell.columns.domains(key).codes[rows[task]])

    def rounds(key: str) -> dict[int, int]:
        """For each task, how many before it are in its domain."""
        seen, found = Counter[int](), {}
        for task in tasks:
            found[task] = seen[domain(task, key)]
            seen[domain(task, key)] += 1
        return found

    on_host = rounds(HOST) if spread.host is not Mode.OFF else dict.fromkeys(tasks, 0)
    tasks.sort(key=on_host.__getitem__)
    for key in reversed(dict.fromkeys([*spread.max_skew, *spread.domains()])):
        # A second task on a machine comes after all the first ones, unless that is a wish and this is a rule.
        hard = spread.host is not Mode.REQUIRE and key in spread.max_skew
        tasks.sort(key={task: (0 if hard else on_host[task], turn) for task, turn in rounds(key).items()}.__getitem__)
    if together.mode is not Mode.OFF:
        homes = {task: domain(task, together.within) for task in tasks}
        sizes = Counter(homes.values())
        tasks.sort(key=lambda task: (on_host[task], -sizes[homes[task]], homes[task]))
    return tasks
