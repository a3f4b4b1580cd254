"""Defines plans, which are what a scheduler proposes. Only the verifier turns a plan into assignments."""

from msgspec import Struct

from packhorse.model.decision import Funnel, Ranked
from packhorse.model.job import MAX_GANG, JobKey

MOST_PLACEMENTS = MAX_GANG  # in a plan from an outside scheduler


class Placement(Struct, frozen=True, gc=False):
    """A proposed machine for one task, with the devices and ports that it gets and the reasons for the choice."""

    task: int
    machine: str
    gpus: tuple[int, ...] = ()
    ports: tuple[int, ...] = ()
    feasible_count: int = 0  # how many machines passed the filters
    ranking: tuple[Ranked, ...] = ()  # the chosen machine, then the runners-up
    narrowed_to: tuple[int, ...] = ()  # how many machines were left after each rule in the plan's `ranked_by`
    victims: tuple[int, ...] = ()  # the ids of the assignments to preempt, including the rest of their gangs
    # The ids of all that must leave the machine first: victims, and those already stopping.
    awaits: tuple[int, ...] = ()


class Plan(Struct, frozen=True, kw_only=True):
    """Placements for waiting tasks of one job."""

    job: JobKey
    version: int
    scheduler: str
    policy: str
    placements: list[Placement]
    part_names: tuple[str, ...] = ()  # the names of the parts of each cost in a placement's ranking
    ranked_by: tuple[str, ...] = ()  # the soft rules that narrowed the machines down before they were scored
    funnel: Funnel | None = None  # what the filters found before the first placement
    # In a move or an update in place, the id of the assignment that the plan's only placement replaces.
    replaces: int | None = None
    uses_headroom: bool = False  # as `Move.uses_headroom`


class Conflict(Struct, frozen=True):
    """A placement that the verifier has refused."""

    placement: Placement
    reason: str


class PlanVerdict(Struct, frozen=True):
    """The verifier's answer to a plan."""

    accepted: list[Placement]
    conflicts: list[Conflict]
