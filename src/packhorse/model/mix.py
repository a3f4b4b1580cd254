"""Defines the mix: a summary of the cell's usual tasks, which `scheduler/workload.py` learns from what arrives."""

from msgspec import Struct

from packhorse.model.job import Resources


class TaskShape(Struct, frozen=True):
    """A common size of task."""

    resources: Resources
    tasks: float  # how many have arrived; older arrivals count for less
    weight: float  # the worth of room for it, which rises with its demand and with the scarcity of room that suits it


class Mix(Struct, frozen=True):
    """The cell's usual tasks, and the prices by which the hybrid policy values free room.

    The mix steers placement, so it reaches the cell as a recorded change.
    """

    revision: int = 0  # rises with each new mix
    shapes: tuple[TaskShape, ...] = ()
    # Of one unit each of CPU, memory, disk, network and GPU; a scarce resource costs more.
    prices: tuple[float, ...] = ()
    # The worth of a GPU that has N thousandths free, indexed by N. It is empty if no task takes a part of a GPU.
    gap_values: tuple[float, ...] = ()
    regularity: float = 0.0  # from 0 to 1, how far a few sizes make up the tasks that need no GPU
    turnover: float = 0.0  # the share of all placed tasks that have left again


# A group of similar requests. The first four numbers are CPU, memory, disk and network, each as round(4 * log2(amount +
# 1)). Then come the share of a GPU, the number of devices, and the accepted models.
Bucket = tuple[int, int, int, int, int, int, tuple[str, ...]]


class ArrivalCounts(Struct, frozen=True):
    """The arrivals that the next mix will be learned from, and the counts that say when that mix is due."""

    buckets: dict[Bucket, list[float]]  # the number of tasks, then the sum of each of their amounts
    tasks: float  # the total over all buckets
    arrived: int  # how many tasks have arrived since the last mix
    assignment: int  # the cell's assignment counter at the last mix
    machines: int  # how many machines there were at the last mix
