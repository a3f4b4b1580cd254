"""Finds placement policies by name, and imports each policy only when it is used."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import Any

ENTRY_POINT_GROUP = "packhorse.policies"

_BUILT_IN = {
    "round-robin": "packhorse.scheduler.policies.round_robin:RoundRobin",
    "random": "packhorse.scheduler.policies.random:Random",
    "hybrid": "packhorse.scheduler.policies.hybrid:Hybrid",
    "best-fit": "packhorse.scheduler.policies.best_fit:BestFit",
    "e-pvm": "packhorse.scheduler.policies.e_pvm:EPvm",
}


@cache
def _all() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)} | _BUILT_IN


class Policies(Mapping[str, Any]):
    """The installed placement policies, by name. Listing the names imports no policy."""

    def __init__(self) -> None:
        self._loaded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = resolve_name(_BUILT_IN.get(name) or _all()[name])()
        return self._loaded[name]

    def versions(self) -> dict[str, int]:
        """Import every policy and return its version.

        A broken policy is left out, and affects only jobs that name it.
        """
        found = {}
        for name in self:
            with suppress(Exception):
                found[name] = self[name].version
        return found

    def __contains__(self, name: object) -> bool:
        return name in _BUILT_IN or name in _all()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(_all()))

    def __len__(self) -> int:
        return len(_all())
