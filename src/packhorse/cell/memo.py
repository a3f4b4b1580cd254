"""Caches results that are costly to compute."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_SIZE = 512


class Memo:
    """A cache of the most recently used results.

    Its owner must clear it when the inputs change. Callers must not modify what it returns.
    """

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}  # the least recently used first
        self.generation = 0  # rises each time that it is cleared

    def __call__(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        value: _T = self._values.pop(key) if key in self._values else compute()
        self._values[key] = value
        if len(self._values) > _SIZE:
            del self._values[next(iter(self._values))]
        return value

    def clear(self) -> None:
        self._values.clear()
        self.generation += 1
