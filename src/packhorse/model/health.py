"""Defines the checks that say whether a task can serve, and whether it should be restarted."""

from typing import Annotated

from msgspec import Struct

from packhorse.model.marks import Mark


class Check(Struct, frozen=True, omit_defaults=True):
    """A health, liveness or readiness check.

    If there is a `command`, it must exit with 0. Otherwise `port` must accept a connection, and must answer a request
    for `http` if that is set.
    """

    http: Annotated[str | None, Mark.SECRET] = None  # a URL's path
    port: str | None = None  # the name of one of the job's ports
    command: Annotated[tuple[str, ...] | str, Mark.SECRET] = ()
    interval_s: float = 2.0
    timeout_s: float = 2.0
    failures: int = 3  # the check fails after this many failures in a row
    startup_s: float = 120.0  # failures within this time do not count, until the check has first passed

    @property
    def patience_s(self) -> float:
        """How long it takes for the check to fail on a task that never passes it."""
        return self.startup_s + self.failures * self.interval_s
