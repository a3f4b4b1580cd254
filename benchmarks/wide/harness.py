"""Runs rows at both sizes. Rows share their cells, but a cell in which a row has failed is replaced."""

import sys
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress

from benchmarks import rig
from benchmarks.wide.cell import Cell, Layout, Sizing, open_cell
from benchmarks.wide.figures import FACTOR, Cost, Result
from benchmarks.wide.interfaces import INTERFACES
from benchmarks.wide.meter import Meter
from benchmarks.wide.prober import prober
from benchmarks.wide.row import Action, Actions, Row

# A change that costs the master less than this is set up and made again, for as long as that takes little time.
_ENOUGH_CPU_S = 0.1
_REPEAT_FOR_S = 0.5


def run(rows: Sequence[Row], interfaces: Collection[str], *, scale: float = 1, seed: int = 1) -> list[Result]:
    """Return a result for each row in each of these interfaces that offers it. Progress goes to standard error."""
    results = {
        row: [
            Result(row, interface, Sizing(scale, 1).of(row.size))
            for interface in INTERFACES
            if interface in interfaces and interface in row.interfaces
        ]
        for row in rows
    }
    for layout in dict.fromkeys(row.layout for row in rows):
        for factor in (1, FACTOR):
            with closing(_Runner(layout, Sizing(scale, factor), seed)) as runner:
                for row in rows:
                    if row.layout is layout and results[row]:
                        runner.run(row, results[row])
    return [each for row in rows for each in results[row] if each.usual or each.error]


class _Runner:
    """Runs the rows of one layout at one size."""

    def __init__(self, layout: Layout, sizing: Sizing, seed: int) -> None:
        self._layout, self._sizing, self._seed = layout, sizing, seed
        self._stack = ExitStack()
        self._opened: tuple[Cell, Meter] | None = None
        self._actions: Actions | None = None

    def run(self, row: Row, results: Sequence[Result]) -> None:
        """Fill in the results for this size. A failure is noted in them, so that the other rows still run."""
        began_s, left = time.monotonic(), [each for each in results if not each.error]
        try:
            self._measure(row, left)
            self._end_script()
        except Exception as error:
            for each in left or results:
                each.error = each.error or f"at {self._sizing.factor}x, {type(error).__name__}: {error}"
            self.close()
        outcome = next((each.error for each in results if each.error), f"{time.monotonic() - began_s:.1f} s")
        print(f"{row.title}, {self._sizing.of(row.size):,} {row.unit}: {outcome}", file=sys.stderr, flush=True)

    def close(self) -> None:
        with suppress(Exception):  # the clean-up of a row that failed may fail too
            if self._actions:
                self._actions.close()
        self._opened = self._actions = None
        self._stack.close()

    def _measure(self, row: Row, left: list[Result]) -> None:
        """Take each result off the list once it has its cost."""
        if not left:
            return
        action, is_spent = self._next_action(row), False
        left[:] = [each for each in left if action.is_offered_by(each.interface)]
        self._open()[1].calibrate()
        while left:
            costs, began_s = list[Cost](), time.monotonic()
            while not costs or self._is_worth_repeating(action, costs, began_s):
                action = self._next_action(row) if is_spent else action
                costs.append(self._open()[1].measure(action, left[0].interface))
                is_spent = not action.is_repeatable
            if self._sizing.factor == 1:
                left.pop(0).usual = Cost.mean(costs)
            else:
                left.pop(0).tenfold = Cost.mean(costs)

    def _is_worth_repeating(self, action: Action, costs: Sequence[Cost], began_s: float) -> bool:
        is_cheap = sum(each.master_cpu_s for each in costs) < _ENOUGH_CPU_S
        is_quick = time.monotonic() - began_s < _REPEAT_FOR_S
        return is_cheap and is_quick and self._layout.shared and not action.is_repeatable

    def _next_action(self, row: Row) -> Action:
        if self._actions and (action := next(self._actions, None)):
            return action
        self._end_script()
        cell = self._open()[0]
        cell.rng.seed(f"{self._seed} {row.title}")  # a row gets the same inputs whichever rows ran before it
        self._actions = row.script(cell, self._sizing.of(row.size))
        if action := next(self._actions, None):
            return action
        raise rig.RigError("the row yields no action")

    def _end_script(self) -> None:
        if not self._actions:
            return
        self._actions.close()
        self._actions = None
        if not self._layout.shared:
            self.close()
        elif not self._layout.fill:
            self._open()[0].clear()

    def _open(self) -> tuple[Cell, Meter]:
        if not self._opened:
            cell = self._stack.enter_context(open_cell(self._layout, self._sizing, self._seed))
            self._opened = cell, Meter(cell, self._stack.enter_context(prober(cell.master)))
        return self._opened
