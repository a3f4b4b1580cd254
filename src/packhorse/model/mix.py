"""The cell's workload in brief, as learned from what has arrived."""

from msgspec import Struct

from packhorse.model.job import Resources


class TaskShape(Struct, frozen=True):
    """A common kind of task."""

    resources: Resources
    tasks: float  # how many have arrived, with the older counting for less
    weight: float  # how much room for it is worth: its share of the demand, against the room that is left for it


class Mix(Struct, frozen=True):
    """It steers placement, so it reaches the cell as a recorded change like any other."""

    revision: int = 0
    shapes: tuple[TaskShape, ...] = ()
    prices: tuple[float, ...] = ()  # of one unit of CPU, memory, disk, network and GPU; the scarce ones are dear
    gap_values: tuple[float, ...] = ()  # what each thousandth of a GPU left free is worth; empty if no task takes parts


# Sizes within a quarter of an octave, by amount; then the GPU share, the devices and their models.
Bucket = tuple[int, int, int, int, int, int, tuple[str, ...]]


class ArrivalCounts(Struct, frozen=True):
    """The arrivals that the next mix will be learned from, and what makes that due."""

    buckets: dict[Bucket, list[float]]
    tasks: float
    arrived: int  # since the last mix
    assignment: int  # the counter at the last mix
    machines: int  # at the last mix
