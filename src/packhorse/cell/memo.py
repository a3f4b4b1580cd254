"""A bounded memory for results that are costly to work out."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_SIZE = 512


class Memo:
    """Whoever owns it clears it when the inputs change. Callers must not modify what it returns."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}  # the least recently used first
        self.generation = 0

    def __call__(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        value: _T = self._values.pop(key) if key in self._values else compute()
        self._values[key] = value
        if len(self._values) > _SIZE:
            del self._values[next(iter(self._values))]
        return value

    def clear(self) -> None:
        self._values.clear()
        self.generation += 1
