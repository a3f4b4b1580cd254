"""The contract between the engine and a placement policy."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints
from packhorse.cell.fit import Machines
from packhorse.cell.need import Need
from packhorse.model.job import JobSpec

Floats = NDArray[np.float64]


class Task(NamedTuple):
    """The task to be placed. `cell` is read-only, and does not include the placements of the plan being made."""

    spec: JobSpec
    need: Need
    cell: Cell


class Scores(NamedTuple):
    """A policy's answer, with one row for each machine that it was asked about."""

    parts: Floats  # (machines, parts): finite costs. The machine with the lowest sum wins.
    device: Ints | None = None  # for part of a GPU, the device to use. None takes the fullest that fits


class Policy(Protocol):
    """Scores the machines that passed the filters.

    A policy may also set `packs = True`. A sample of a large cell then includes machines that are in use and have room.
    If its scores depend on something else that has few values, a method `variant(task)` can give that to the cache.
    """

    version: int  # recorded with each decision; raise it when the scores change
    parts: tuple[str, ...]  # names for the columns of `Scores.parts`, which `why` shows
    cacheable: bool  # true if scores depend only on the machine, the need, the image, the mix and machines' specs

    def score(self, machines: Machines, task: Task) -> Scores:
        """Return the cost of putting one such task on each machine. The task fits on all of them.

        A machine's score must not depend on which other machines are passed with it, because after a placement the
        engine asks again about that one machine alone.
        """
