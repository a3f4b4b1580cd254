"""Compiles functions with Numba. Use it only for loops that profiling has shown to matter."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

_F = TypeVar("_F", bound=Callable[..., object])


def compiled(function: _F) -> _F:
    """Compile a function without fast-math, so that every processor gives the same bits and a seed the same run."""
    try:
        return cast(_F, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:  # there is nowhere to write the cache, so it is compiled at each start
        return cast(_F, numba.njit(error_model="numpy")(function))
