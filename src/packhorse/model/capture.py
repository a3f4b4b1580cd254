"""Defines the copy of a cell that a what-if runs on."""

from msgspec import Struct, field

from packhorse.model.change import Snapshot
from packhorse.model.mix import ArrivalCounts
from packhorse.model.settings import Settings


class Capture(Struct, frozen=True, kw_only=True):
    """A cell at one moment, with all that a controller needs to go on from there exactly as the leader would.

    It holds no keys, tokens or idempotency records. Of secrets it holds only the names.
    """

    records: Snapshot
    settings: Settings
    wall_s: float
    # These two steer placement, and the leader has them only in memory.
    arrivals: ArrivalCounts = field(name="tally")
    last_assignments: list[int]  # the id of each machine's latest assignment, by row; see `LastAssignments`
