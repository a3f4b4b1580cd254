"""Defines a job's placement rules: preferences, affinity, spread and ordered policies."""

from enum import StrEnum

from msgspec import Struct, field

from packhorse.model.constraint import Constraint

HOST = "machine"  # the attribute in which every machine is a domain of its own


class Preference(Struct, frozen=True):
    """A soft constraint, which ranks machines and rules none out."""

    rule: Constraint
    weight: int = 50  # a negative weight avoids the machines that match


class Affinity(Struct, frozen=True):
    """A rule to run near to, or away from, the jobs in the same namespace that have all of `labels`."""

    labels: dict[str, str]
    within: str = HOST  # tasks are near each other if their machines have the same value of this attribute
    weight: int | None = None  # None makes it a hard rule

    def selects(self, labels: dict[str, str]) -> bool:
        return self.labels.items() <= labels.items()

    def __str__(self) -> str:
        return f"{', '.join(f'{key}={value}' for key, value in self.labels.items())} in the same {self.within}"


class Mode(StrEnum):
    """How strictly a spread or together rule applies."""

    REQUIRE = "require"
    PREFER = "prefer"
    OFF = "off"


class Spread(Struct, frozen=True):
    """How a job's tasks are kept in different failure domains."""

    host: Mode = Mode.OFF
    zone: Mode = Mode.OFF
    rack: Mode = Mode.OFF
    power: Mode = Mode.OFF
    # By attribute, the most tasks that a domain may have above the emptiest domain.
    max_skew: dict[str, int] = field(default_factory=dict)

    def domains(self) -> dict[str, Mode]:
        """Return the attributes, other than the host, that it spreads over. The most important comes first."""
        modes = {"zone": self.zone, "rack": self.rack, "power": self.power}
        return {key: mode for key, mode in modes.items() if mode is not Mode.OFF}


class Together(Struct, frozen=True):
    """A rule that keeps a job's tasks in as few domains of one attribute as possible."""

    within: str = "rack"
    mode: Mode = Mode.OFF


class Strategy(Struct, frozen=True):
    """One step of an ordered policy. Exactly one field is set. A later step only breaks this step's ties."""

    spread: str | None = None  # an attribute
    binpack: str | None = None  # a resource
    random: bool | None = None

    def __str__(self) -> str:
        return f"spread:{self.spread}" if self.spread else f"binpack:{self.binpack}" if self.binpack else "random"


def scorer_for(policy: str | tuple[Strategy, ...]) -> str:
    """Return the name of the policy that scores machines.

    For an ordered policy, that only breaks the last ties. It is `random` if that is the last step, and otherwise
    `best-fit`.
    """
    return policy if isinstance(policy, str) else "random" if policy[-1].random else "best-fit"
