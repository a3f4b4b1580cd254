"""Keeps a value for each task of a job, with totals, so that a question about the job costs only what has changed."""

import math
from array import array
from collections.abc import Callable, Collection, Hashable, Iterator, Reversible
from typing import Any, Generic, TypeVar

import numpy as np

_Value = TypeVar("_Value", bound=Hashable)
_SCANNED_AT_ONCE = 8192


class Tally(Generic[_Value]):
    """A cache of some function of each task, such as its state. A job has few distinct values, however large it is.

    The cell *touches* a task when its assignments, their machines, its volume or its reason for waiting change. The
    owner then takes the task, and puts its new value. Whatever else the values depend on is in the tally's `terms`. A
    change of those replaces the tally with a new one, in which every task is due. Nothing here is replicated or needs
    to be, since a new tally comes to the same values.
    """

    def __init__(self, terms: object, blank: _Value, tasks: Reversible[int]) -> None:
        """`blank` is the value of a task that the job does not have. It must count for nothing in any total.

        `tasks` are all that may have another value, in the order in which to take them.
        """
        self.terms = terms
        self.touched: set[int] = set()
        self.expires_s = -math.inf  # for an owner whose values also depend on the time
        self._due = list(reversed(tasks))  # a stack of tasks whose values may be wrong, besides the touched
        self._values = [blank]  # the distinct values, by code
        self._code_of = {blank: 0}
        self._counts = [0]  # how many tasks have each code
        self._codes = array("H")  # by task
        self._present: list[tuple[_Value, int]] | None = None  # the result of `counts`, until a value changes

    @property
    def is_up_to_date(self) -> bool:
        return not (self._due or self.touched)

    def take_touched(self) -> list[int]:
        """Return the tasks that have been touched since any were last taken."""
        tasks, self.touched = sorted(self.touched), set()
        return tasks

    def take(self, most: int) -> list[int]:
        """Return some of the tasks whose values may be wrong. The caller must put a value for each."""
        self._due += reversed(self.take_touched())
        tasks = self._due[: -most - 1 : -1]
        del self._due[-most:]
        return tasks

    def update(self, value_of: Callable[[int], _Value], most: int = 2**31) -> None:
        for task in self.take(most) if not self.is_up_to_date else ():
            self.put(task, value_of(task))

    def put(self, task: int, value: _Value) -> None:
        codes = self._codes
        if (code := self._code_of.get(value)) is None:
            code = self._code_of[value] = len(self._values)
            self._values.append(value)
            self._counts.append(0)
        if task >= len(codes):
            codes.frombytes(bytes(codes.itemsize * (task + task // 8 + 1 - len(codes))))
        if code != codes[task]:
            self._counts[codes[task]] -= 1
            self._counts[code] += 1
            codes[task], self._present = code, None

    def __getitem__(self, task: int) -> _Value:
        return self._values[self._codes[task] if 0 <= task < len(self._codes) else 0]

    def known(self, task: int) -> _Value | None:
        """Return the task's value, unless it may be wrong."""
        return None if self._due or task in self.touched else self[task]

    def counts(self) -> list[tuple[_Value, int]]:
        """Return each value that some task has, apart from the blank, with the number of such tasks."""
        if self._present is None:
            self._present = [each for each in zip(self._values, self._counts, strict=True) if each[1] > 0]
        return self._present

    def total(self, amount: Callable[[_Value], int]) -> int:
        return sum([amount(value) * tasks for value, tasks in self.counts()])

    def tasks(self, test: Callable[[_Value], object], start: int = 0) -> Iterator[int]:
        """Yield the tasks from `start` on whose values pass the test, in order. Put no value until it has ended."""
        if not (wanted := [self._code_of[value] for value, _ in self.counts() if test(value)]):
            return
        passing = np.zeros(len(self._values), bool)
        passing[wanted] = True
        for first in range(start, len(self._codes), _SCANNED_AT_ONCE):
            codes = np.frombuffer(self._codes[first : first + _SCANNED_AT_ONCE], np.uint16)
            for offset in passing.take(codes).nonzero()[0].data:
                yield first + offset


class Tallies(dict[str, Tally[Any]]):
    """A job's tallies, by purpose. Clearing them is always safe."""

    def touch(self, task: int) -> None:
        """Note that something about the task has changed."""
        for tally in self.values():
            tally.touched.add(task)

    def touch_all(self, tasks: Collection[int]) -> None:
        for tally in self.values():
            tally.touched.update(tasks)
