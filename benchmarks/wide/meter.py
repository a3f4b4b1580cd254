"""Times one action, and checks that it did its work."""

import gc
import re
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from benchmarks import rig
from benchmarks.wide.cell import Cell
from benchmarks.wide.figures import Cost
from benchmarks.wide.row import Action

_REPEAT_FOR_S = 0.25
_IDLE_WINDOW_S = 0.5
_IDLE_VARIES_BY = 0.5
_REST_WINDOW_S = 0.04
_BUSY_CORES = 0.25  # above the idle rate
_LONGEST_REST_S = 10.0


class Meter:
    def __init__(self, cell: Cell, longest_wait_s: Callable[[], float]) -> None:
        self._cell, self._longest_wait_s = cell, longest_wait_s
        self._idle_cores = 0.0
        self._idle_revision: int | None = None

    def calibrate(self) -> None:
        """Measure what the master uses for its agents and the prober alone, unless the cell is as it was last time."""
        for _ in range(3):  # a window in which the master commits was not idle
            if self._cell.client.cell().revision == self._idle_revision:
                return
            self._wait_for_rest()
            self._idle_revision = self._cell.client.cell().revision
            self._idle_cores = self._master_cores(_IDLE_WINDOW_S)

    def measure(self, action: Action, interface: str) -> Cost:
        """Time an action. A cheap action that changes nothing is repeated, to lift its cost above the noise."""
        if self._idle_revision is None:
            self.calibrate()
        if action.done and action.done():
            raise rig.RigError("the action's work was done before it began")
        self._wait_for_rest()
        self._cell.caller.connect()
        self._longest_wait_s()
        began_master_s, began_caller_s, began_s = self._master_cpu_s(), _caller_cpu_s(), time.monotonic()
        with _heap_frozen():
            replies, runs = self._call(action, interface), 1
            while action.is_repeatable and time.monotonic() - began_s < _REPEAT_FOR_S:
                replies, runs = self._call(action, interface), runs + 1
        caller_s = _caller_cpu_s() - began_caller_s
        if action.done:
            self._wait_until(action.done, began_s)
        wall_s = time.monotonic() - began_s
        self._wait_for_rest()  # work that the master puts off is part of the cost
        master_s, idle_s = self._master_cpu_s() - began_master_s, self._idle_cores * (time.monotonic() - began_s)
        longest_wait_s = self._longest_wait_s()
        _verify(action, replies)
        net_s, noise_s = max(master_s - idle_s, 0), idle_s * _IDLE_VARIES_BY
        return Cost(runs, net_s / runs, noise_s / runs, caller_s / runs, wall_s / runs, longest_wait_s)

    def _call(self, action: Action, interface: str) -> list[object]:
        make = partial(self._cell.caller.make, interface=interface)
        if action.callers == 1:
            return [make(call) for call in action.calls]
        with ThreadPoolExecutor(action.callers) as callers:
            return list(callers.map(make, action.calls))

    def _wait_until(self, done: Callable[[], object], began_s: float) -> None:
        """Wait for `done`. The answers add to the master's cost, so ask only at a pause after a commit, or seldom."""
        asked_s, asked_revision = began_s, None
        while (elapsed_s := time.monotonic() - began_s) < self._cell.timeout_s:
            is_busy = self._master_cores(max(0.03, elapsed_s / 20)) > self._idle_cores + _BUSY_CORES
            revision = asked_revision if is_busy else self._cell.client.cell().revision
            if revision != asked_revision or time.monotonic() - asked_s > max(2, elapsed_s / 2):
                if done():
                    return
                asked_s, asked_revision = time.monotonic(), revision
        raise rig.RigError(f"the action's work was not done after {elapsed_s:.0f} s")

    def _wait_for_rest(self) -> None:
        deadline_s = time.monotonic() + _LONGEST_REST_S
        while self._master_cores(_REST_WINDOW_S) > self._idle_cores + _BUSY_CORES and time.monotonic() < deadline_s:
            pass

    def _master_cores(self, window_s: float) -> float:
        processes = self._cell.master.processes
        began_cpu_s, began_s = rig.cpu_s(processes), time.monotonic()
        time.sleep(window_s)
        return (rig.cpu_s(processes) - began_cpu_s) / (time.monotonic() - began_s)

    def _master_cpu_s(self) -> float:
        return rig.cpu_s(self._cell.master.processes)


@contextmanager
def _heap_frozen() -> Iterator[None]:
    """Keep the garbage collector off the benchmark's own objects, for which the caller should not pay."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _caller_cpu_s() -> float:
    """Return the CPU time of this process, and of the commands that it has run to their end."""
    commands = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + commands.ru_utime + commands.ru_stime


def _verify(action: Action, replies: Sequence[object]) -> None:
    if action.shows:
        text = " ".join(each if isinstance(each, str) else repr(each) for each in replies)
        if missing := set(action.shows).difference(re.findall(r"[\w-]+", text)):
            raise rig.RigError(f"the reply lacks {len(missing):,} words, such as {min(missing)}: {text[:300]}")
    if action.check and not action.check():
        raise rig.RigError("the action's check failed")
