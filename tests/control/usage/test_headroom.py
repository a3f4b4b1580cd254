"""The headroom follows the compliance that the cell achieves, and a missed goal is explained."""

import numpy as np
import pytest

from packhorse.master.views.compliance import compliance
from tests.rigs.measured import MeasuredCell, between

LOTS = np.random.default_rng(1).integers(0, 50, 9999)


def bursting(phase, height=4):
    return lambda n: 1 + height * (LOTS[n % 9999] == phase)


def test_misses_widen_the_headroom_and_say_who_grew():
    cell = MeasuredCell("a")
    for name in "xy":
        cell.start(name, lambda n: 4)
    cell.uses["y"] = lambda n: 7, lambda n: 1
    cell.live_through(1)
    found = compliance(cell.cell)
    assert (found.cpu.met, found.memory.met, found.memory.headroom_percent) == (False, True, 100)
    assert 110 < found.cpu.headroom_percent <= 150
    assert (found.cpu.misses[-1].job, found.cpu.misses[-1].cause, found.cpu.misses[-1].machine) == ("y", "growth", "a")
    assert "the cell needs more machines" in found.cpu.reason


@pytest.mark.parametrize(
    ("cores", "fields", "settings", "words"),
    [
        (7, {"sizing": "declared"}, {}, "y wanted more than its request"),
        (11, {}, {}, "one task of y wanted more than its machine has"),
        (7, {}, {"rebalance_every_s": None}, "--rebalance-every never"),
        (7, {"movable": False}, {}, "No task on a may be moved"),
    ],
)
def test_a_missed_goal_names_its_cause_and_a_remedy(cores, fields, settings, words):
    cell = MeasuredCell("a", **settings)
    for name in "xy":
        cell.start(name, lambda n: 4, **fields)
    cell.uses["y"] = lambda n: cores, lambda n: 1
    cell.live_through(0.5)
    assert words in compliance(cell.cell).cpu.reason


def test_a_miss_that_no_headroom_would_prevent_does_not_widen_it():
    cell = MeasuredCell("a")
    cell.start("x", lambda n: 4)
    cell.uses["x"] = lambda n: 11, lambda n: 1
    cell.live_through(1)
    assert (compliance(cell.cell).cpu.met, cell.cell.compliance.headroom[0] <= 1) == (False, True)


@pytest.mark.parametrize(("cores", "narrows"), [(9.5, True), (3, False)])
def test_only_well_filled_machines_narrow_the_headroom_and_only_that_of_cpu(cores, narrows):
    cell = MeasuredCell("a")
    cell.start("x", between(12, 13, cores), lambda n: 58)
    cell.live_through(6)
    cpu, memory = cell.cell.compliance.headroom
    assert (cpu < 1, memory) == (narrows, 1)


def waiting_for_headroom(phases, **settings):
    """Each of two machines has one bursting job, and a third would not quite fit beside either."""
    cell = MeasuredCell("ab", cpu=7.2, **settings)
    for name, phase in zip("xyz", phases, strict=True):
        cell.start(name, bursting(phase))
    assert not cell.homes("z")
    cell.live_through(0.25)
    return cell


def test_the_headroom_narrows_for_waiting_work_only_if_moves_can_cover_the_risk():
    cell = waiting_for_headroom((0, 1, 2))
    assert cell.homes("z")
    assert 0.75 <= cell.cell.columns.headroom[0] < 1
    for cell in (waiting_for_headroom((0, 1, 2), rebalance_every_s=None), waiting_for_headroom((0, 0, 0))):
        assert (cell.homes("z"), cell.cell.columns.headroom) == ([], (1, 1))
