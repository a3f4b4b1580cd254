"""Rebalancing: moves, and the round that they are made in."""

from enum import StrEnum

from msgspec import Struct

from packhorse.model.job import JobKey

REQUESTED = "requested"  # the cause of a move that has no goal


class Goal(StrEnum):
    """What a move is for, the most pressing first."""

    BLOCKED = "blocked"
    HOT = "hot"
    SPREAD = "spread"
    EMPTY = "empty"


class Move(Struct, frozen=True):
    job: JobKey
    task: int
    assignment: int
    source: str
    target: str
    gpus: tuple[int, ...]
    goal: Goal | None  # None if an operator asked for this very move
    for_job: JobKey | None = None  # the one that is blocked
    preempts: bool = False  # it needs the room of lower priorities


class Round(Struct, frozen=True):
    """The moves that have yet to begin, in order. Each is checked again when its turn comes."""

    moves: tuple[Move, ...] = ()
