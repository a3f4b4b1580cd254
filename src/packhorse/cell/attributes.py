"""Encodes machine attributes as small integers, so that a rule is evaluated once for each distinct value."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

_Value = TypeVar("_Value", bound=Hashable)


class Coded(Generic[_Value]):
    """One value for each machine. It is `values[codes[row]]`, and code 0 means that the machine has none.

    Values are numbered in the order of their first rows, so a cell that has grown agrees with one that is loaded whole.
    """

    def __init__(self) -> None:
        self.codes: NDArray[np.intp] = np.zeros(0, np.intp)
        self.values: list[_Value | None] = [None]
        self.first_rows: list[int] = [-1]  # by code
        self._code_of: dict[_Value | None, int] = {None: 0}

    def extend(self, values: Iterable[_Value | None]) -> None:
        """Add the values of the next rows."""
        codes = []
        for row, value in enumerate(values, len(self.codes)):
            if (code := self._code_of.get(value)) is None:
                code = self._code_of[value] = len(self.values)
                self.values.append(value)
                self.first_rows.append(row)
            codes.append(code)
        self.codes = np.concatenate((self.codes, np.array(codes, np.intp)))

    def where(self, test: Callable[[_Value | None], bool]) -> NDArray[np.bool_]:
        """Return a mask of the machines whose value passes the test."""
        return np.array([test(value) for value in self.values]).take(self.codes)


Attribute = Coded[str]
