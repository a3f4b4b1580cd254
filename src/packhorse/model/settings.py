"""The knobs of a cell."""

from msgspec import Struct


class Settings(Struct, frozen=True, kw_only=True):
    policy: str = "round-robin"
    lost_after_s: float = 60.0

    @property
    def unreachable_after_s(self) -> float:
        return self.lost_after_s / 2

    @property
    def poll_interval_s(self) -> float:
        """A machine gets three chances to answer before it is called unreachable."""
        return self.unreachable_after_s / 3
