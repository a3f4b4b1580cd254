"""What a job is charged, given its history."""

import math

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packhorse.control.usage.estimator import percentiles
from packhorse.control.usage.seeding import classify_samples
from packhorse.control.usage.usage_days import DayTally, level
from packhorse.model import event as events
from packhorse.model.attempt import End, Exit, Phase
from packhorse.model.quantities import GIB, MIB
from packhorse.model.usage import Intervals, Sample, Use
from tests.rigs.harness import Harness, key, machine

DAY = 288


def samples(harness, cpu, memory_mib=1000, days=3):
    """`cpu` gives the cores in each interval, by its number since 1970."""
    last = int(harness.now.wall_s // 300)
    return [Sample(300 * (n + 1), 300, round(1000 * cpu(n)), memory_mib * MIB) for n in range(last - days * DAY, last)]


def seeded(cpu=lambda n: 0.5, *, days=3, size=16, **fields):
    harness = Harness(machine("a", size, 64))
    harness.handle(events.Seed(key("web"), samples(harness, cpu, days=days)))
    harness.run(**{"resources": {"cpu": 2}} | fields)
    harness.obey()
    return harness


def measure(harness, minutes, cpu, memory_mib=1000):
    for _ in range(minutes):
        harness.seconds += 59
        harness.wait(1)
        uses = [Use(each.id, 60, round(cpu * 1000), round(cpu * 1000), memory_mib * MIB) for each in harness.live()]
        harness.handle(events.UsageReported("a", uses), events.Tick())


def spiky(n):
    return 3 if n % 40 == 0 else 1 if n % 10 == 1 else 0.5


@pytest.mark.parametrize(
    ("fields", "cpu_milli", "memory_mib"),
    [
        ({}, 1000, 1100),
        ({"resources": {"cpu": 0.1}}, 1000, 1100),
        ({"resources": {"cpu": 0.1, "memory": "1050Mi"}, "limits": {"cpu": 0.8}}, 800, 1050),
        ({"observe": {"percentile": 99, "margin": "50%"}}, 3000, 1500),
        ({"observe": {"percentile": 50}}, 500, 1100),
        ({"observe": {"history": "4d"}}, 2000, 128),
        ({"sizing": "declared"}, 2000, 128),
    ],
)
def test_the_charge_is_a_percentile_of_cpu_and_the_peak_of_memory_with_a_margin(fields, cpu_milli, memory_mib):
    harness = seeded(spiky, **fields)
    assert harness.job().need.charge == (cpu_milli, memory_mib * MIB)
    assert harness.cell.columns.free[0, :2].tolist() == [16_000 - cpu_milli, 64 * GIB - memory_mib * MIB]


def test_only_the_window_counts_and_only_thirty_days_are_kept():
    today = 10**9 // 300

    def quieter_lately(n):
        return 0.5 if n > today - 8 * DAY else 2

    assert seeded(quieter_lately, days=20).job().need.charge.cpu_milli == 2000
    harness = seeded(quieter_lately, days=40, observe={"window": "7d"})
    assert (harness.job().need.charge.cpu_milli, len(harness.cell.history[key("web")])) == (500, 31)
    assert max(len(msgspec.json.encode(each)) for each in harness.cell.history[key("web")].values()) < 1000
    harness.seconds += 10 * 86_400
    harness.wait(1)
    assert len(harness.cell.history[key("web")]) == 21


def test_a_job_that_takes_all_it_can_get_still_fits_after_a_restart():
    assert seeded(lambda n: 8, size=4).homes() == ["a"]


def test_changing_the_sizing_restarts_nothing_and_tells_the_agent():
    harness = seeded()
    (before,) = harness.live()
    harness.run(resources={"cpu": 2}, sizing="declared")
    assert (harness.live(), harness.cell.columns.free[0, 0]) == ([before], 14_000)
    assert [order.template.charged.cpu_milli for _, desired in harness.sent for order in desired.run] == [500, 2000]


def test_growth_raises_the_charge_at_once_and_a_passing_burst_is_forgotten():
    harness = seeded()
    measure(harness, 3, 0.5)
    measure(harness, 1, 4, memory_mib=2000)
    assert harness.job().need.charge == (4000, 2200 * MIB)
    measure(harness, 45, 0.5)
    assert harness.job().need.charge == (500, 2200 * MIB)


def test_growth_that_lasts_stays_charged_long_before_it_is_the_months_percentile():
    harness = seeded(days=30)
    measure(harness, 150, 2)
    measure(harness, 120, 0.5)
    assert (harness.job().job.estimate.cpu_milli, harness.job().need.charge.cpu_milli) == (500, 2000)


def test_a_jobs_usual_peaks_are_not_growth():
    harness = seeded(spiky)
    measure(harness, 10, 3)
    assert harness.job().need.charge.cpu_milli == 1000


@pytest.mark.parametrize(("limits", "memory_mib"), [({"memory": "4Gi"}, 4096), ({}, 1815)])
def test_an_out_of_memory_kill_raises_the_charge_at_once(limits, memory_mib):
    harness = seeded(limits=limits)
    harness.report(harness.live()[0], attempt=2, phase=Phase.STARTING, healthy=False, last_exit=Exit(1, End.OOM, 137))
    assert harness.job().need.charge.memory_bytes == memory_mib * MIB


@pytest.mark.parametrize(("cpu", "cautious_milli"), [(2, 750), (0.1, 500), (3, 3000)])
def test_a_new_version_keeps_the_history_and_is_treated_with_caution_for_an_hour(cpu, cautious_milli):
    harness = seeded()
    harness.run(resources={"cpu": cpu}, env={"V": "2"})
    assert [harness.job().needs[version].charge.cpu_milli for version in (1, 2)] == [500, cautious_milli]
    harness.obey()
    measure(harness, 55, 0.5)
    assert harness.job().need.charge.cpu_milli == cautious_milli
    measure(harness, 10, 0.5)
    assert harness.job().need.charge.cpu_milli == 500
    harness.handle(events.Scale(key("web"), 2))
    assert harness.job().need.charge.cpu_milli == 500


def test_seeding_twice_changes_nothing():
    harness = seeded()
    again = events.Seed(key("web"), [*samples(harness, lambda n: 9), Sample(1, 300, 1, 1), Sample(2e9, 300, 1, 1)])
    before = dict(harness.cell.history[key("web")])
    harness.handle(again)
    assert (classify_samples(harness.cell, again)[1:], harness.cell.history[key("web")]) == ((0, 3 * DAY, 2), before)


def peaking_at(*phases, machines="a", **settings):
    """Each job uses 1 core, and 5 in one interval of 50: too seldom for its charge to show."""
    harness, lots = (
        Harness(*(machine(name, 9, 64) for name in machines), **settings),
        np.random.default_rng(1).integers(0, 50, 9999),
    )
    for number, phase in enumerate(phases):
        history = samples(harness, lambda n, phase=phase: 5 if lots[n % 9999] == phase else 1, days=7)
        harness.handle(events.Seed(key(f"j{number}"), history))
        harness.run(f"j{number}")
    return harness


def test_jobs_that_peak_together_are_kept_apart_and_those_that_do_not_may_share():
    assert peaking_at(0, 1).homes("j1") == ["a"]
    harness = peaking_at(0, 0)
    assert "without the headroom" in harness.view("j1").task(0).reason
    harness.run("filler", kind="batch", resources={"cpu": 7})  # the headroom is still there for lower bands
    assert harness.homes("filler") == ["a"]
    assert peaking_at(0, 0, cpu_goal_percent=95).homes("j1") == ["a"]


def test_a_declared_job_must_leave_the_headroom_too_and_gets_it_when_it_is_free():
    harness = peaking_at(0)
    harness.run("big", resources={"cpu": 6}, sizing="declared")
    assert harness.homes("big") == []
    harness.handle(events.Stop(key("j0")))
    harness.obey()
    assert harness.homes("big") == ["a"]


def test_compliance_counts_the_intervals_in_which_production_asked_for_too_much():
    harness = seeded(size=4)
    harness.seconds += 200  # to the start of an interval
    for minutes, cpu in ((19, 1), (10, 5), (31, 1)):
        measure(harness, minutes, cpu)
    (counted,) = harness.cell.compliance.days.values()
    assert counted == Intervals(counted.measured, 2, 0)
    assert 10 <= counted.measured <= 12


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=200), st.integers(50, 100), st.integers(0, 200))
def test_a_histogram_gives_the_true_percentile_or_at_most_a_twentieth_more(values, percentile, cut):
    tally, day = DayTally(key("web"), 0), None
    for part in (values[:cut], values[cut:]):
        for value in part:
            tally.add(0, 60, value, 0)
        day = tally.empty_into(day)
    true = sorted(values)[math.ceil(len(values) * percentile / 100) - 1]
    assert true <= percentiles([day], percentile)[0] == level(true) <= true * 1.05
