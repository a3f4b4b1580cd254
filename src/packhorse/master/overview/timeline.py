"""Keeps the cell's totals over time. They exist only in the leader's memory, so use Prometheus for longer records."""

import asyncio
import contextlib
from collections import Counter, deque

from packhorse.cell.cell import Cell
from packhorse.cell.need import WHOLE_DEVICE
from packhorse.master.core.leader import Leader, LeaderUnavailableError
from packhorse.master.overview.queue import waiting_tasks
from packhorse.master.views import cell_usage
from packhorse.model.instants import as_datetime
from packhorse.wire import api

SPANS_S = {"1h": 3600, "1d": 86_400, "7d": 604_800}
_POINTS = 240  # the number of samples in each span


def moment(cell: Cell, wall_s: float) -> api.Moment:
    """Return the cell's totals now."""
    columns = cell.columns
    ready, lost, removed = (int(each[: len(columns)].sum()) for each in (columns.ready, columns.lost, columns.removed))
    gpus = int(columns.gpus[columns.ready].sum())
    return api.Moment(
        at=as_datetime(wall_s),
        machines=+Counter(ready=ready, unreachable=len(columns) - ready - lost, lost=lost - removed),
        jobs=len(cell.jobs),
        tasks=sum(map(len, cell.residents.values())),
        pending=sum(map(waiting_tasks, cell.jobs.values())),
        capacity=cell_usage.capacity(columns),
        allocated=cell_usage.allocated(columns),
        used=cell_usage.used(cell),
        gpus=gpus,
        gpus_allocated=gpus - float(columns.gpu_free[columns.ready].clip(0).sum()) / WHOLE_DEVICE,
    )


class Timeline:
    """Samples the cell's totals, at a different resolution for each span."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._moments = {span: deque[api.Moment](maxlen=_POINTS) for span in SPANS_S}

    def over(self, span: str, now: api.Moment) -> list[api.Moment]:
        return [*(each for each in self._moments[span] if 0 < _apart_s(each, now) <= SPANS_S[span]), now]

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(min(SPANS_S.values()) / _POINTS)
            with contextlib.suppress(LeaderUnavailableError):
                now = moment(self._leader.cell, self._leader.wall_s)
                for span, kept in self._moments.items():
                    if not kept or abs(_apart_s(kept[-1], now)) >= 0.99 * SPANS_S[span] / _POINTS:
                        kept.append(now)


def _apart_s(earlier: api.Moment, later: api.Moment) -> float:
    return (later.at - earlier.at).total_seconds()
