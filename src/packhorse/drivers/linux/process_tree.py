"""Finds and signals every process that an attempt has spawned, including processes that have daemonised."""

import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import psutil

from packhorse.drivers.linux.cgroups import Cgroup

MARK_VARIABLE = "PACKHORSE_RUN"
_CLOCK_SLACK_S = 5.0
_MARKS_KEPT_S = 1.0  # too short for a process id to be reused
_INDEX_KEPT_S = 0.2


class MarkCache:
    """Caches each process's mark, the environment variable that names its attempt. Reading an environment is slow."""

    def __init__(self) -> None:
        self._known: dict[int, str | None] = {}
        self._since_s = 0.0
        self._index: dict[int | str | None, set[int]] = {}
        self._indexed_s = 0.0

    def index(self) -> dict[int | str | None, set[int]]:
        """Return all process ids, by session and by mark. One scan serves a whole round of readings."""
        if time.monotonic() - self._indexed_s > _INDEX_KEPT_S:
            self._index = defaultdict(set)
            for pid in psutil.pids():
                with contextlib.suppress(psutil.Error, OSError):
                    self._index[os.getsid(pid)].add(pid)
                    self._index[self.of(pid)].add(pid)
            self._indexed_s = time.monotonic()
        return self._index

    def of(self, pid: int) -> str | None:
        if time.monotonic() - self._since_s > _MARKS_KEPT_S:
            self._known, self._since_s = {}, time.monotonic()
        if pid not in self._known:
            self._known[pid] = None
            self._known[pid] = psutil.Process(pid).environ().get(MARK_VARIABLE)
        return self._known[pid]


class ProcessTree:
    """The processes of one part: its cgroup's members, or without a cgroup, those that have its session or its mark."""

    def __init__(self, group: Cgroup | None, mark: str, marks: MarkCache) -> None:
        self.group = group
        self._mark = mark
        self._marks = marks
        self._session: int | None = None

    def adopt(self, pid: int, born: float | None = None) -> None:
        """Take `pid` as the session's leader.

        If `born` is given, do so only if the id has not been reused since then.
        """
        with contextlib.suppress(psutil.Error):
            if born is None or abs(psutil.Process(pid).create_time() - born) < _CLOCK_SLACK_S:
                self._session = pid

    def members(self) -> list[int]:
        if self.group:
            return self.group.members()
        return [pid for pid in psutil.pids() if self._has(pid)]

    def oldest(self) -> int | None:
        births = []
        for pid in self.members():
            with contextlib.suppress(psutil.Error):
                births.append((psutil.Process(pid).create_time(), pid))
        return min(births)[1] if births else None

    def recent_members(self) -> set[int]:
        """Return the members from a cached scan. That is cheaper than `members`, and accurate enough for measuring."""
        if self.group:
            return set(self.group.members())
        index = self._marks.index()
        return {pid for key in (self._session, self._mark) if key for pid in index.get(key, ())}

    def _has(self, pid: int) -> bool:
        try:
            ours = os.getsid(pid) == self._session or self._marks.of(pid) == self._mark
            return ours and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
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


def threads_of(pids: Iterable[int]) -> Iterator[int]:
    for pid in pids:
        with contextlib.suppress(OSError):
            yield from map(int, os.listdir(f"/proc/{pid}/task"))  # noqa: PTH208
