"""Checks of whether a task can serve, and of whether it should be restarted."""

from typing import Annotated

from msgspec import Struct

from packhorse.model.marks import Mark


class Check(Struct, frozen=True, omit_defaults=True):
    """With `command`, it must exit with 0. Otherwise `port` must take a connection, and answer for `http`."""

    http: Annotated[str | None, Mark.SECRET] = None  # a path
    port: str | None = None
    command: Annotated[tuple[str, ...] | str, Mark.SECRET] = ()
    interval_s: float = 2.0
    timeout_s: float = 2.0
    failures: int = 3  # in a row
    startup_s: float = 120.0  # until it has first passed, failures within this time do not count

    @property
    def patience_s(self) -> float:
        """How long a task that never passes takes to fail."""
        return self.startup_s + self.failures * self.interval_s
