"""Translates an attempt's priority into the kernel's CPU weight, CPU quota, I/O priority and OOM score."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from packhorse.drivers.linux.cgroups import Cgroup
from packhorse.drivers.linux.process_tree import threads_of
from packhorse.model.priority import Band
from packhorse.supervisor.local_assignment import LocalAssignment
from packhorse.supervisor.throttle import weight_milli

_IO_BY_NICE, _IO_BEST_EFFORT, _IO_IDLE = 0, 2, 3  # the kernel's classes
_PASSES = 4


class ProcessPriority(NamedTuple):
    """The I/O priority and OOM score of a task, which follow from its band and from whether it can move."""

    io_weight: int  # as a percentage of the default
    io_priority: tuple[int, int]  # a class, and a level in it
    oom_score_adj: int


USUAL = ProcessPriority(100, (_IO_BY_NICE, 0), 0)
_RANKS = {
    Band.BEST_EFFORT: ProcessPriority(1, (_IO_IDLE, 0), 1000),
    Band.BATCH: ProcessPriority(10, (_IO_BEST_EFFORT, 7), 800),
}
_RANK_OF_THE_REST = USUAL._replace(oom_score_adj=500)
# A task that cannot move is the last of its band that the kernel kills, and still goes before any of a higher band.
_SCORES_IF_UNMOVABLE = {Band.BEST_EFFORT: 900, Band.BATCH: 650}


class KernelPriority(NamedTuple):
    """All the kernel settings that decide how an attempt competes with the others on its machine."""

    weight_milli: float
    quota_milli: int | None  # the lower of its limit and its ceiling
    limit_milli: int | None
    rank: ProcessPriority

    @classmethod
    def of(cls, assignment: LocalAssignment) -> "KernelPriority":
        template, limit_milli = assignment.template, assignment.template.limits.cpu_milli
        quota_milli = min(filter(None, (limit_milli, assignment.cpu_ceiling_milli)), default=None)
        rank = _RANKS.get(band := Band.of(template.priority), _RANK_OF_THE_REST)
        if not template.can_move:
            rank = rank._replace(oom_score_adj=_SCORES_IF_UNMOVABLE.get(band, 0))
        return cls(weight_milli(template), quota_milli, limit_milli, rank)

    def write_to(self, group: Cgroup) -> None:
        """Set the group's CPU weight, CPU quota and I/O weight. Raises OSError."""
        group.set_cpu_weight(self.weight_milli)
        group.set_cpu_quota(self.quota_milli, self.limit_milli)
        group.set_io_weight(self.rank.io_weight)


def rank_processes(members: Callable[[], Iterable[int]], rank: ProcessPriority) -> None:
    """Set the OOM score and I/O priority of the processes.

    Children inherit both, so another pass is needed only for processes that were forked during a pass. The I/O priority
    is set as well as the cgroup's I/O weight, because a disk's scheduler may use either one, or neither.
    """
    if sys.platform != "linux":
        return
    done: set[int] = set()
    for _ in range(_PASSES):
        if not (new := set(members()) - done):
            return
        done |= new
        for pid in new:
            with contextlib.suppress(OSError):
                Path(f"/proc/{pid}/oom_score_adj").write_text(str(rank.oom_score_adj))
        for thread in threads_of(new):
            with contextlib.suppress(psutil.Error, OSError):
                psutil.Process(thread).ionice(*rank.io_priority)
