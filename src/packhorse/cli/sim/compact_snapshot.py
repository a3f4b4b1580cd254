"""Implements `sim compact --snapshot`, which finds the fewest machines that hold a saved cell's work."""

from typing import Any

from msgspec import Struct, structs

from packhorse.cell.cell import Cell
from packhorse.cli.cell import offline
from packhorse.cli.terminal import output
from packhorse.cli.terminal.chart import Bar
from packhorse.cli.terminal.output import say, show, show_json, show_table
from packhorse.files import SetupError
from packhorse.model.job import JobKey
from packhorse.model.quantities import count, format_thousandths
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.sim.experiments.consolidation.outcome import Consolidated
from packhorse.sim.experiments.consolidation.packing import consolidated
from packhorse.sim.experiments.footprint import Capacity, Footprint, footprint
from packhorse.sim.experiments.pack import SchedulerFailedError

_TASKS_IN_ALL_RUNS = 30_000  # without --seeds, the number of runs is chosen to place about this many tasks
_MOST_SEEDS = 11


class MachineNeed(Struct, frozen=True, kw_only=True):
    """How many machines one policy needs. `trials` has the number from each seed, and `machines` the median."""

    policy: str
    machines: int
    trials: list[int]
    packing: Consolidated  # the packing of the median run


class CompactionResult(Struct, frozen=True):
    """The output of `--json`: the cell as it stands, what each policy needs, and what was left out or assumed."""

    today: Footprint
    needed: list[MachineNeed]
    notes: list[str]


def compact_snapshot(path: str, policies: tuple[Any, ...], seed: int, seeds: int | None, as_json: bool) -> list[Bar]:
    """Pack a snapshot with each policy, print the result, and return the bars for a chart."""
    capture, notes, _ = offline.load(path)
    with offline.long_work() as progress:
        progress("measuring the cell as it stands", 0, 0)
        today = footprint(cell := Cell(capture.records, capture.settings, capture.wall_s))
    if not today.in_service:
        raise SetupError(f"{path} has no machine that is ready, and neither cordoned nor draining")
    notes = notes + _print_notes(_left_out(cell))
    if seeds is None:
        seeds = min(_TASKS_IN_ALL_RUNS // (today.tasks + today.system_tasks + 1), _MOST_SEEDS) | 1
        if seeds < _MOST_SEEDS:
            say(f"The cell is large, so each policy gets {count(seeds, 'trial')}; --seeds asks for more.")
    choices = [structs.replace(capture.settings, policy=each) for each in policies or [capture.settings.policy]]
    answer = CompactionResult(
        today, [_need(cell, each, range(seed, seed + seeds)) for each in dict.fromkeys(choices)], notes
    )
    (show_json if as_json else _show)(answer)
    bars = {"there are": today.machines, "in use today": today.in_use}
    bars |= {f"needed by {each.policy}": each.machines for each in answer.needed}
    return [Bar(label, machines, f"{machines:,}") for label, machines in bars.items()]


def _print_notes(lines: list[str]) -> list[str]:
    for line in lines:
        say(line)
    return lines


def _left_out(cell: Cell) -> list[str]:
    """Return notes on the work in the cell that the packing ignores or simplifies."""
    jobs = [job for job in cell.jobs.values() if not job.job.stopped]
    found = {
        "left out: {}: virtual machines or functions": sum(job.spec.placed_only for job in jobs),
        "left out: {}: waiting for a schedule, another job or quota": sum(bool(job.job.awaiting) for job in jobs),
        "assumed: {}: volumes can follow to any machine": sum(bool(job.spec.volumes) for job in jobs),
    }
    lines = [text.format(count(number, "job")) for text, number in found.items() if number]
    if cell.reserving:
        lines.append(f"left out: {count(len(cell.reserving), 'namespace')}: reserved room that is idle")
    return lines


def _need(cell: Cell, settings: Settings, seeds: range) -> MachineNeed:
    with offline.long_work() as progress:

        def pack_with(seed: int) -> Consolidated:
            stage = f"packing by {settings.policy_name}"
            before = seeds.index(seed)
            return consolidated(
                cell, settings, Policies(), seed, lambda done, of: progress(stage, before * of + done, len(seeds) * of)
            )

        try:
            runs = list(map(pack_with, seeds))
        except SchedulerFailedError as error:
            raise SetupError(str(error)) from None
    median = sorted(runs, key=lambda each: (each.unplaced, len(each.kept)))[(len(runs) - 1) // 2]
    counts = [len(each.kept) for each in runs]
    return MachineNeed(policy=settings.policy_name, machines=len(median.kept), trials=counts, packing=median)


def _show(answer: CompactionResult) -> None:
    today = answer.today
    show(f"machines: {today.machines:,}, of which {today.in_service:,} in service and {today.in_use:,} in use")
    show(f"tasks: {today.tasks:,}, of which {today.waiting:,} waiting; and {count(today.system_tasks, 'system task')}")
    has_gpus = bool(today.capacity.gpu_milli or today.requested.gpu_milli)

    def amounts(room: Capacity) -> tuple[str | None, ...]:
        gpus = format_thousandths(round(room.gpu_milli, -2)) if has_gpus else None
        return output.cores(room.cpu_milli), output.size(room.memory_bytes), gpus

    show()
    rooms = {"capacity": today.capacity, "requested": today.requested, "stranded": today.stranded}
    show_table(("today", "cpu", "memory", "gpus"), ((name, *amounts(room)) for name, room in rooms.items()))
    show()
    show_table(
        ("policy", "machines needed", "range", "cpu", "memory", "gpus"),
        ((each.policy, each.machines, _range(each.trials), *amounts(each.packing.capacity)) for each in answer.needed),
    )
    for need in answer.needed:
        _show_caveats(f"{need.policy}: " * (len(answer.needed) > 1), need.packing)


def _range(counts: list[int]) -> str | None:
    return f"{min(counts)}-{max(counts)}" if len(counts) > 1 else None


def _show_caveats(prefix: str, packing: Consolidated) -> None:
    if packing.copies:
        show(f"{prefix}that includes {count(packing.copies, 'machine')} to add, like those that there are")
    if packing.apart:
        show(f"{prefix}that includes {count(packing.apart, 'task')} with no room where affinity requires")
    if packing.unplaced:
        show(f"{prefix}that leaves out {count(packing.unplaced, 'task')}, which more such machines would not help")
    for job in packing.misfits:
        show(f"  {JobKey(job.namespace, job.name)}, {count(job.tasks, 'task')}: {job.reason}")
