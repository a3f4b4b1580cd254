"""What a conversion is told, and what it has to tell."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import structs

from packhorse.formats.schema.problems import Problem

USUAL_MHZ_PER_CORE = 2000


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """How other systems' files are read."""

    variables: Mapping[str, str] = field(default_factory=dict)
    profiles: tuple[str, ...] = ()  # Compose's
    mhz_per_core: int | None = None  # for Nomad's CPU
    all_gpus: int | None = None  # how many that is, where Compose asks for all
    partial: bool = False  # what is refused is left out, and the rest goes on


class HeldSecret(NamedTuple):
    """One whose value the files hold."""

    namespace: str | None
    name: str
    value: bytes

    def __repr__(self) -> str:
        return f"HeldSecret({self.namespace!r}, {self.name!r}, ...)"


class Converted(NamedTuple):
    """A job as a job file would have it."""

    document: dict[str, Any]
    place: Problem  # of the whole, with no message
    origins: dict[str, Problem]  # the same for its fields, by their dotted paths
    secrets: list[HeldSecret]

    def at(self, path: str, message: str) -> Problem:
        """At the place that a field of the job came from."""
        origin = max((each for each in self.origins if path.startswith(each)), key=len, default="")
        return structs.replace(self.origins.get(origin, self.place), message=message)


class GivenUpError(Exception):
    """Reading cannot go on here. The reason has been recorded."""


@dataclass
class ImportReport:
    notes: list[Problem] = field(default_factory=list)
    refusals: list[Problem] = field(default_factory=list)
    jobs: list[Converted] = field(default_factory=list)
    found_files: set[str] = field(default_factory=set)  # in a folder, and not named by the user
    _owners: dict[tuple[str, ...], str] = field(default_factory=dict)

    def owner(self, *thing: str, asking: str) -> str:
        """Of what only one can have: the first to ask."""
        return self._owners.setdefault(thing, asking)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If anything is refused meanwhile, the jobs, notes and claims of that time are taken back."""
        notes, refusals, jobs, owners = len(self.notes), len(self.refusals), len(self.jobs), len(self._owners)
        with contextlib.suppress(GivenUpError):
            yield
        if len(self.refusals) > refusals:
            del self.notes[notes:], self.jobs[jobs:]
            while len(self._owners) > owners:
                self._owners.popitem()
