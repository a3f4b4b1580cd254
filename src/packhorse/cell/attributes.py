"""Machine attributes as columns of small integers, so that a rule is evaluated once per distinct value."""

from collections.abc import Callable, Iterable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Attribute(Struct, frozen=True):
    """One attribute over all machines: `values[codes[row]]`. Code 0 is None, for a machine without it."""

    codes: NDArray[np.intp]
    values: list[str | None]

    @classmethod
    def of(cls, values: Iterable[str | None]) -> "Attribute":
        known: dict[str | None, int] = {None: 0}
        codes = np.array([known.setdefault(value, len(known)) for value in values], np.intp)
        return cls(codes, list(known))

    def where(self, test: Callable[[str | None], bool]) -> NDArray[np.bool_]:
        return np.array([test(value) for value in self.values])[self.codes]
