"""Defines the moves that rebalancing makes."""

from enum import StrEnum

from msgspec import Struct

from packhorse.model.job import JobKey

REQUESTED = "requested"  # the cause of a move that has no goal


class Goal(StrEnum):
    """What a move is for. The most urgent goal comes first."""

    BLOCKED = "blocked"  # make room for a waiting job
    HOT = "hot"  # relieve an overloaded machine
    SPREAD = "spread"  # restore a job's spread
    EMPTY = "empty"  # empty a machine that is not needed


class Move(Struct, frozen=True):
    """A planned move of one task from the machine `source` to the machine `target`."""

    job: JobKey
    task: int
    assignment: int  # the id of the task's assignment on the source
    source: str
    target: str
    gpus: tuple[int, ...]  # the devices that it gets on the target
    goal: Goal | None  # None if an operator asked for this particular move
    for_job: JobKey | None = None  # the blocked job that it makes room for
    preempts: bool = False  # it needs the room of lower priorities
    uses_headroom: bool = False  # its machine is overloaded now, so it may use the headroom of CPU on the target


class Round(Struct, frozen=True):
    """The moves that have not begun yet, in order. Each move is checked again when its turn comes."""

    moves: tuple[Move, ...] = ()
