"""When much of the cell is silent, the fault is more likely the network's or the master's than the machines'.

Replacing their tasks would then crowd the rest and run everything twice, so machines are called lost slowly, or not
at all. One zone or rack may well fail as a whole, so the one with the most silent machines is left out of the count.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

from packhorse.cell.cell import Cell
from packhorse.model.machine import Machine, MassSilence
from packhorse.scheduler.static_filters import hosts

_SLOW_ABOVE, _STOP_ABOVE = 1 / 3, 2 / 3
_FEWEST_TO_SLOW, _FEWEST_TO_STOP = 3, 5  # a share of a handful says little
_SLOW_SHARE_A_MINUTE = 0.01


class MassSilenceBrake:
    def __init__(self, cell: Cell) -> None:
        self._cell, self._last_loss_s, self._on_since_s = cell, -math.inf, 0.0

    def eases(self, silent: list[Machine], now_s: float) -> bool:
        """Weigh the silence. Returns whether replacement is now freer, after more than a flicker of being held."""
        before, now = self._cell.observed.mass_silence, _weigh(self._cell, silent)
        self._cell.observed.mass_silence = now
        if before is None:
            self._on_since_s = now_s
        lasted = now_s - self._on_since_s >= self._cell.settings.lost_after_s / 4
        return before is not None and lasted and (now is None or before.stopped > now.stopped)

    def lets_one_go(self, now_s: float) -> bool:
        if (silence := self._cell.observed.mass_silence) is None:
            return True
        gap_s = 60 / max(silence.machines * _SLOW_SHARE_A_MINUTE, 1)
        if allowed := not silence.stopped and now_s >= self._last_loss_s + gap_s:
            self._last_loss_s = now_s
        return allowed


def _weigh(cell: Cell, silent: list[Machine]) -> MassSilence | None:
    if (count := len(silent)) < _FEWEST_TO_SLOW:
        return None
    could_speak = ~(cell.columns.lost[: len(cell.columns)] | hosts(cell.columns))
    if count <= _SLOW_ABOVE * (present := int(could_speak.sum())):
        return None
    sizes = _by_domain(cell.columns.machines[row] for row in could_speak.nonzero()[0].tolist())
    excused = [(quiet, -sizes[domain]) for domain, quiet in _by_domain(silent).items() if sizes[domain] < present]
    quiet, negative_size = max(excused, default=(0, 0))
    share = (count - quiet) / (present + negative_size)
    if count - quiet < 2 or share <= _SLOW_ABOVE:
        return None
    return MassSilence(count, present, stopped=share > _STOP_ABOVE and count >= _FEWEST_TO_STOP)


def _by_domain(machines: Iterable[Machine]) -> Counter[Hashable]:
    found = Counter[Hashable]()
    for spec in (each.spec for each in machines):
        if spec.zone:
            found[spec.region, spec.zone] += 1
        if spec.rack:
            found[spec.region, spec.zone, spec.rack] += 1
    return found
