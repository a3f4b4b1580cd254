"""Finds and signals every process that an attempt has spawned, including those that tried to slip away."""

import contextlib
import os
import signal

import psutil

from packhorse.drivers.cgroups import Group

MARK_VARIABLE = "PACKHORSE_RUN"
_CLOCK_SLACK_S = 5.0


class Tree:
    """With a cgroup, its members. Without, the attempt's session and whatever carries its mark."""

    def __init__(self, group: Group | None, mark: str) -> None:
        self.group, self._mark = group, mark
        self._session: int | None = None

    def adopt(self, pid: int, born: float | None = None) -> None:
        """Take `pid` as the leader of the session. With `born`, only if the id has not been reused since."""
        with contextlib.suppress(psutil.Error):
            if born is None or abs(psutil.Process(pid).create_time() - born) < _CLOCK_SLACK_S:
                self._session = pid

    def members(self) -> list[int]:
        if self.group:
            return self.group.members()
        return [pid for pid in psutil.pids() if self._has(pid)]

    def _has(self, pid: int) -> bool:
        try:
            process = psutil.Process(pid)
            ours = os.getsid(pid) == self._session or process.environ().get(MARK_VARIABLE) == self._mark
            return ours and process.status() != psutil.STATUS_ZOMBIE
        except (psutil.Error, OSError):
            return False

    def send(self, number: signal.Signals) -> bool:
        """Signal every member, and return whether there were any."""
        members = self.members()
        if members and self.group and number == signal.SIGKILL:
            self.group.forbid_forks()
        for pid in members:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return bool(members)
