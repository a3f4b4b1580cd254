"""Compiles a kernel with Numba. Only loops that a profile has shown to matter are kernels."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

_F = TypeVar("_F", bound=Callable[..., object])


def compiled(function: _F) -> _F:
    """There is no fast-math, so every processor gives the same bits and a seed gives the same run."""
    try:
        return cast(_F, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:  # there is nowhere to write the cache, so it is compiled at each start
        return cast(_F, numba.njit(error_model="numpy")(function))
