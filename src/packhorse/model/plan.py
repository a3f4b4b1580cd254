"""Plans: what a scheduler proposes. Only the verifier turns one into assignments."""

from msgspec import Struct

from packhorse.model.decision import Funnel, Ranked
from packhorse.model.job import MAX_GANG, JobKey

MOST_PLACEMENTS = MAX_GANG  # in a plan from outside


class Placement(Struct, frozen=True, gc=False):
    task: int
    machine: str
    gpus: tuple[int, ...] = ()
    ports: tuple[int, ...] = ()
    feasible_count: int = 0
    ranking: tuple[Ranked, ...] = ()  # the winner, then the runners-up
    narrowed_to: tuple[int, ...] = ()  # how many machines each of the plan's `ranked_by` left to be scored
    victims: tuple[int, ...] = ()  # assignments to preempt for it, with the rest of their gangs
    awaits: tuple[int, ...] = ()  # all that must leave its machine first: victims, and those already on their way


class Plan(Struct, frozen=True, kw_only=True):
    """Placements for waiting tasks of one job."""

    job: JobKey
    version: int
    scheduler: str
    policy: str
    placements: list[Placement]
    part_names: tuple[str, ...] = ()  # of the scores in each placement's ranking
    ranked_by: tuple[str, ...] = ()  # the wishes that came before the scores
    funnel: Funnel | None = None  # how the machines were narrowed down, before the first placement
    replaces: int | None = (
        None  # the assignment that its one placement takes over from, in a move or an update in place
    )


class Conflict(Struct, frozen=True):
    """A placement that the verifier has refused."""

    placement: Placement
    reason: str


class PlanVerdict(Struct, frozen=True):
    """What the verifier says of a plan."""

    accepted: list[Placement]
    conflicts: list[Conflict]
