"""What to buy to clear the queue: offer a fork plenty of every shape, then take back all that it can do without."""

from collections import Counter
from typing import NamedTuple

import msgspec
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.whatif.fork import Fork, ForkContext
from packhorse.model.capture import Capture
from packhorse.model.event import Connected
from packhorse.model.job import Awaiting
from packhorse.model.machine import MachineSpec, MachineState

MOST_SHAPES, MOST_OF_A_SHAPE = 8, 2000


class MachinesToBuy(NamedTuple):
    counts: dict[str, int]  # by the shape's name
    fork: Fork  # with those machines in it
    complete: bool = True  # False if it was cut short, so that fewer might do


def queued(cell: Cell) -> list[JobState]:
    """The jobs with tasks that wait. A system task waits for one machine, and a scheduled run for its time."""
    waiting = (job for job in cell.jobs.values() if job.scheduling.waiting)
    return [job for job in waiting if not job.spec.kind.one_per_machine and job.job.awaiting is not Awaiting.SCHEDULE]


def queue_length(cell: Cell) -> int:
    return sum(len(job.scheduling.waiting) for job in queued(cell))


def kinds_in(cell: Cell) -> list[MachineSpec]:
    """The first machine of each of the commonest kinds. Machines of a kind may differ in their racks."""
    kinds: dict[bytes, list[MachineSpec]] = {}
    present = [each for each in cell.machines.values() if not each.removed]
    in_service = [each for each in present if each.state is not MachineState.LOST and not each.draining]
    for spec in (each.spec for each in in_service or present):
        common = structs.replace(spec, name="", rack="", address="", installation="", warnings=())
        common = structs.replace(common, first_port=1, last_port=len(spec.port_range))
        kinds.setdefault(msgspec.msgpack.encode(common, order="sorted"), []).append(spec)
    commonest = sorted(kinds.values(), key=len, reverse=True)[:MOST_SHAPES]
    return [structs.replace(first, name=f"like-{first.name}") for first, *_ in commonest]


def fewest_to_buy(start: Fork, shapes: list[MachineSpec], context: ForkContext) -> MachinesToBuy:
    """Each shape's count is bisected in turn: first those with GPUs, which are dear, and then from the smallest up."""
    if not (waiting := queue_length(start.cell)):
        return MachinesToBuy({}, start)
    capture = start.capture()
    best = _try(capture, shapes, {each.name: min(waiting, MOST_OF_A_SHAPE) for each in shapes}, context)
    if not best.fork.complete:
        return MachinesToBuy({}, start, complete=False)
    if (goal := queue_length(best.fork.cell)) >= waiting:
        return MachinesToBuy({}, best.fork)
    for shape in sorted(shapes, key=lambda each: (not each.gpus, each.gpus, each.cpu_milli, each.memory_bytes)):
        too_few, guesses = -1, [0, _used(best.fork)[shape.name]]  # which are often right, and save most of the search
        while (enough := best.counts[shape.name]) - too_few > 1:
            guesses = [each for each in guesses if too_few < each < enough]
            count = guesses[0] if guesses else (too_few + enough) // 2
            trial = _try(capture, shapes, best.counts | {shape.name: count}, context)
            if not trial.fork.complete:
                return best._replace(complete=False)
            if queue_length(trial.fork.cell) <= goal:
                best = trial
            else:
                too_few = count
    return best


def _try(capture: Capture, shapes: list[MachineSpec], counts: dict[str, int], context: ForkContext) -> MachinesToBuy:
    fork = Fork(capture, context)
    # No real machine has a plus in its name.
    fork.play(
        Connected(structs.replace(each, name=f"{each.name}+{n}")) for each in shapes for n in range(counts[each.name])
    )
    return MachinesToBuy(counts, fork)


def _used(fork: Fork) -> Counter[str]:
    machines = {each.assignment.machine for each in fork.placed.values() if not each.spec.kind.one_per_machine}
    return Counter(name.rpartition("+")[0] for name in machines)
