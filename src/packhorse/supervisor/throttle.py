"""Shares a busy CPU: by weight within a priority band, and between bands by ceilings on the lower bands."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from packhorse.model.order import Template
from packhorse.model.priority import PRODUCTION_PRIORITY, Band
from packhorse.supervisor.local_assignment import LocalAssignment

_DIVISORS = {Band.BEST_EFFORT: 500, Band.BATCH: 50}
_ROOM_TO_GROW = 1.2
_BUSY = 0.8  # below 1 / _ROOM_TO_GROW, or the ceilings would make the machine look idle and be lifted
_STARVED = 0.9  # an attempt is starved if it gets less than this fraction of what it is owed
_IDLE_ABOVE = 0.98  # if this fraction of the CPU is left, the higher bands count as idle
_LEAST_MILLI = 20


class CpuDemand(NamedTuple):
    """The CPU that an attempt got between its last two readings, and the CPU that it wanted."""

    assignment: LocalAssignment
    got_milli: float
    wanted_milli: float

    @property
    def owed_milli(self) -> float:
        return min(self.wanted_milli, self.assignment.template.charged.cpu_milli)

    @property
    def band(self) -> int:
        return Band.of(min(self.assignment.template.priority, PRODUCTION_PRIORITY)).lowest


def weight_milli(template: Template) -> float:
    """Return a task's weight for the kernel's scheduler: its CPU charge, scaled down for the lower bands."""
    return template.charged.cpu_milli / _DIVISORS.get(Band.of(template.priority), 1)


def share_out(total: float, demands: Sequence[float], weights: Sequence[float]) -> list[float]:
    """Divide `total` in proportion to the weights. What one party does not demand goes to the others."""
    shares, weight_left = [0.0] * len(demands), sum(weights)
    for at in sorted(range(len(demands)), key=lambda at: demands[at] / weights[at]):
        shares[at] = min(demands[at], total * weights[at] / max(weight_left, weights[at]))
        total, weight_left = total - shares[at], weight_left - weights[at]
    return shares


def ceilings(attempts: list[CpuDemand], offered_milli: int) -> dict[int, int]:
    """Return the CPU ceilings, by assignment id.

    Weights alone are not enough, because containers and processes are weighted under different parent cgroups. Ceilings
    begin when a higher band is starved on a busy machine, and end when the machine stops being busy.
    """
    lowest = min((each.band for each in attempts), default=0)
    starved = any(
        each.band > lowest and each.got_milli < _STARVED * each.owed_milli - _LEAST_MILLI for each in attempts
    )
    in_force = any(each.assignment.cpu_ceiling_milli for each in attempts)
    if not (starved or in_force) or sum(each.got_milli for each in attempts) < _BUSY * offered_milli:
        return {}
    found, left = dict[int, int](), float(offered_milli)
    for _, band in groupby(sorted(attempts, key=lambda each: -each.band), key=lambda each: each.band):
        members = list(band)
        if left < _IDLE_ABOVE * offered_milli:
            demands = [each.wanted_milli * _ROOM_TO_GROW + _LEAST_MILLI for each in members]
            shares = share_out(
                max(left, 0), demands, [max(each.assignment.template.charged.cpu_milli, 1) for each in members]
            )
            spare = (max(left, 0) - sum(shares)) / len(members)
            found |= {each.assignment.id: _coarse(share + spare) for each, share in zip(members, shares, strict=True)}
        left -= _ROOM_TO_GROW * sum(max(each.got_milli, each.owed_milli) for each in members)
    return found


def _coarse(milli: float) -> int:
    """Round a ceiling down to a step, so that noise does not change it at every reading."""
    step = 10 if milli < 200 else 50 if milli < 2000 else 250
    return max(int(milli // step) * step, _LEAST_MILLI)
