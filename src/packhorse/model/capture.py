"""A cell at one moment, with all that it takes to go on from there exactly as its leader would."""

from msgspec import Struct, field

from packhorse.model.change import Snapshot
from packhorse.model.mix import ArrivalCounts
from packhorse.model.settings import Settings


class Capture(Struct, frozen=True, kw_only=True):
    """It holds no key, token or receipt, and of secrets only the names."""

    records: Snapshot
    settings: Settings
    wall_s: float
    # These steer placement, and the leader has them only in memory.
    arrivals: ArrivalCounts = field(name="tally")
    last_assignments: list[int]  # by machine's row; the assignment itself may be long gone
