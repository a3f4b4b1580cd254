"""Defines priorities and their bands."""

from enum import StrEnum

MAX_PRIORITY = 399
NAMESPACES_HIGHEST = -1  # a placeholder priority, which admission replaces with the highest that the namespace allows

_BAND_WIDTH = 100


class Band(StrEnum):
    """A range of 100 priorities. The lowest band comes first."""

    BEST_EFFORT = "best-effort"
    BATCH = "batch"
    PRODUCTION = "production"
    MONITORING = "monitoring"

    @classmethod
    def of(cls, priority: int) -> "Band":
        return _BANDS[priority // _BAND_WIDTH]

    @property
    def lowest(self) -> int:
        return _BANDS.index(self) * _BAND_WIDTH

    @property
    def highest(self) -> int:
        return self.lowest + _BAND_WIDTH - 1


_BANDS = list(Band)
PRODUCTION_PRIORITY = Band.PRODUCTION.lowest
