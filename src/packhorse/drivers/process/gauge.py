"""Measures processes one by one, for attempts that have no cgroup to account for them."""

import contextlib
from collections.abc import Collection

import psutil

from packhorse.drivers.linux.counters import RunDelay, UsageCounters
from packhorse.drivers.linux.process_tree import threads_of


class ProcessGauge:
    """Adds up the CPU time and memory of one part's processes."""

    def __init__(self) -> None:
        self._delay = RunDelay()
        self._waited_s = 0.0

    def read(self, pids: Collection[int]) -> UsageCounters | None:
        """Return the total usage.

        A child's CPU time passes to the parent that reaps it, so short-lived children count.
        """
        cpu_s = 0.0
        private = 0
        shared = list[int]()
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                times, memory = process.cpu_times(), process.memory_info()
                cpu_s += times.user + times.system + times.children_user + times.children_system
                shared.append(getattr(memory, "shared", 0))  # mostly libraries, which they have in common
                private += memory.rss - shared[-1]
        if not shared:
            return None
        self._waited_s += self._delay.since_last_s(threads_of(pids))
        return UsageCounters(private + max(shared), cpu_s, self._waited_s)
