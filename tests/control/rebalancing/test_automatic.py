"""Moves that nobody asked for are few, and come to an end."""

from itertools import pairwise

import numpy as np

from packhorse.model import event as events
from tests.rigs.harness import Harness, machine
from tests.rigs.measured import DAY, MeasuredCell


def test_a_steady_cell_makes_no_move_in_a_week():
    """Daily waves with noise, beside an empty machine."""
    cell, noise = MeasuredCell("abcdef"), np.random.default_rng(0).uniform(0.9, 1.1, (9, 9973))
    for number in range(9):

        def wave(n, number=number):
            return (2.4 + np.sin(2 * np.pi * (n / DAY + number / 20))) * noise[number, n % 9973]

        cell.start(f"j{number}", wave, replicas=1 + (number == 0))
    cell.live_through(7 * 24)
    assert (cell.moves(), cell.in_use(), cell.cell.compliance.counted(cell.cell.now_s).cpu_short) == ([], 5, 0)


def test_an_overload_is_relieved_even_if_every_machine_is_over_its_expected_peak():
    cell = MeasuredCell("ab")
    cell.start("night", lambda n: 9.5 if n % DAY == (cell.interval + 100) % DAY else 0.5)
    for name in "xy":
        cell.start(name, lambda n: 4)
    assert cell.homes("x") == cell.homes("y") != cell.homes("night")
    cell.uses["y"] = lambda n: 7, lambda n: 1
    cell.live_through(0.25)
    assert cell.homes("x") != cell.homes("y")


def test_a_load_that_keeps_shifting_stays_within_the_budget_and_the_cool_down():
    cell, names = MeasuredCell("abcdefghijklmnop"), [f"j{number}" for number in range(120)]
    lots = np.random.default_rng(0).random((120, 9973))
    for name in names:
        cell.start(name, lambda n: 1, days=1)
    for number, name in enumerate(names):
        cell.uses[name] = lambda n, number=number: 0.05 + 6 * (lots[number, n % 9973] < 0.15), lambda n: 1
    cell.live_through(3)
    assert 32 < len(cell.moves()) <= 32 * 4  # a full bucket, and three hours' refill
    for name in names:
        times = [each.at for each in cell.moves() if each.job.name == name]
        assert all(later - earlier >= 3600 for earlier, later in pairwise(times))


def test_jobs_that_no_move_can_help_do_not_starve_one_that_a_move_can():
    full = [machine(f"f{n}", 8, 64, zone="f") for n in range(30)]
    harness = Harness(*full, machine("a", 4, 64, zone="w"), lost_after_s=1e9)
    for name, replicas, zone in (("fill", 240, "f"), ("web", 4, "w")):
        harness.run(
            name, replicas=replicas, resources={"cpu": 1}, constraints=f"zone == {zone}", spread={"host": "off"}
        )
    harness.obey()
    harness.handle(events.Connected(machine("b", 2, 64, zone="w")))
    for number in range(5):
        harness.run(f"big{number}", resources={"cpu": 1 + number / 10}, constraints="zone == f")
    harness.run("last", resources={"cpu": 1}, constraints="machine == a")
    for _ in range(5):
        harness.seconds += 30
        harness.handle(events.Tick())
        harness.obey()
    assert harness.homes("last") == ["a"]
