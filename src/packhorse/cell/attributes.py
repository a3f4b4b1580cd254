"""Encodes machine attributes as small integers, so that a rule is evaluated once for each distinct value."""

from collections.abc import Callable, Iterable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Attribute(Struct, frozen=True):
    """One attribute of all machines. A machine's value is `values[codes[row]]`, and code 0 means that it has none."""

    codes: NDArray[np.intp]
    values: list[str | None]

    @classmethod
    def of(cls, values: Iterable[str | None]) -> "Attribute":
        known: dict[str | None, int] = {None: 0}
        codes = np.array([known.setdefault(value, len(known)) for value in values], np.intp)
        return cls(codes, list(known))

    def where(self, test: Callable[[str | None], bool]) -> NDArray[np.bool_]:
        """Return a mask of the machines whose value passes the test."""
        return np.array([test(value) for value in self.values])[self.codes]
