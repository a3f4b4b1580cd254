"""Finds the fewest machines to buy to clear the queue.

It gives a fork plenty of machines of every shape, and then takes away all that the fork can do without.
"""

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

MOST_SHAPES = 8
MOST_OF_A_SHAPE = 2000


class MachinesToBuy(NamedTuple):
    """A number of machines of each shape, and what the cell would be like with them."""

    counts: dict[str, int]  # by the shape's name
    fork: Fork  # with those machines in it
    complete: bool = True  # False if the search was cut short, so that fewer machines might do


def queued(cell: Cell) -> list[JobState]:
    """Return the jobs whose waiting tasks more machines might help.

    That leaves out system jobs, whose tasks each wait for one particular machine, and runs that wait for their time.
    """
    waiting = (job for job in cell.jobs.values() if job.scheduling.waiting)
    return [job for job in waiting if not job.spec.kind.one_per_machine and job.job.awaiting is not Awaiting.SCHEDULE]


def queue_length(cell: Cell) -> int:
    return sum(len(job.scheduling.waiting) for job in queued(cell))


def kinds_in(cell: Cell) -> list[MachineSpec]:
    """Return one machine of each of the cell's commonest kinds. Machines of a kind may be in different racks."""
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
    """Return the fewest machines that shorten the queue as much as plenty of every shape would.

    Each shape's count is bisected in turn. Shapes with GPUs go first because they are expensive, and within each group
    the smallest goes first.
    """
    if not (waiting := queue_length(start.cell)):
        return MachinesToBuy({}, start)
    capture = start.capture()
    best = _try(capture, shapes, {each.name: min(waiting, MOST_OF_A_SHAPE) for each in shapes}, context)
    if not best.fork.complete:
        return MachinesToBuy({}, start, complete=False)
    if (goal := queue_length(best.fork.cell)) >= waiting:
        return MachinesToBuy({}, best.fork)
    for shape in sorted(shapes, key=lambda each: (not each.gpus, each.gpus, each.cpu_milli, each.memory_bytes)):
        # These guesses are often right, and save most of the search.
        too_few, guesses = -1, [0, _used(best.fork)[shape.name]]
        while (enough := best.counts[shape.name]) - too_few > 1:
            guesses = [each for each in guesses if too_few < each < enough]
            count = guesses[0] if guesses else (too_few + enough) // 2
            candidate = _try(capture, shapes, best.counts | {shape.name: count}, context)
            if not candidate.fork.complete:
                return best._replace(complete=False)
            if queue_length(candidate.fork.cell) <= goal:
                best = candidate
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
    """Count, by shape, the added machines that were given a task other than a system task."""
    machines = {each.assignment.machine for each in fork.placed.values() if not each.spec.kind.one_per_machine}
    return Counter(name.rpartition("+")[0] for name in machines)
