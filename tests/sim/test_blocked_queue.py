"""Bookings and anti-affinities hold up no more work than they must."""

import pytest

from tests.rigs.scenario import batch, budget, hosts, lives, play, run, starts, victims

GPU_MACHINE = hosts("a", 32, gpus=8)
HEAVY = {"labels": {"heavy": "yes"}}


def apart(within="machine"):
    return {"anti_affinity": HEAVY | {"within": within}}


def small(**fields):
    return batch("small", "10s", **{"cpu": 0.1, "runtime": "10s"} | fields)


@pytest.mark.parametrize(
    ("running", "blocked"),
    [
        ({"cpu": 16, "gpu": 8}, {"cpu": 16, "gpu": 8}),
        ({"cpu": 20}, {"cpu": 20}),
        ({"replicas": 2, "cpu": 8, "gpu": 4}, {"cpu": 16, "gpu": 8}),
        ({"replicas": 8, "cpu": 2, "gpu": 1}, {"cpu": 16, "gpu": 4}),
    ],
)
@pytest.mark.parametrize("runtime", ["10s", "1d"])
def test_a_booking_does_not_count_the_work_that_must_end_before_it_starts(running, blocked, runtime):
    steps = batch("first", runtime="1h", **running), batch("second", "5s", **blocked), small(runtime=runtime)
    result = play(*steps, machines=GPU_MACHINE, until="2h")
    assert (starts(result, "small"), starts(result, "second")) == ([10], [3600])


def test_a_booking_still_keeps_the_room_that_its_job_will_need():
    steps = batch("first", replicas=4, cpu=6, runtime="1h"), batch("second", "5s", cpu=16), small()
    assert starts(play(*steps, machines=GPU_MACHINE, until="2h"), "small") == [3600]


def test_a_booking_holds_only_as_many_devices_as_its_job_needs():
    steps = batch("first", cpu=20, runtime="1h"), batch("second", "5s", cpu=20, gpu=2)
    result = play(*steps, small(replicas=8, gpu=1, runtime="1d"), machines=GPU_MACHINE, until="2h")
    assert (starts(result, "small"), starts(result, "second")) == ([10] * 6, [3600])


@pytest.mark.parametrize(("lows", "highs"), [(apart(), HEAVY), ({}, apart())], ids=["their rule", "its own rule"])
def test_a_low_priority_that_an_anti_affinity_keeps_apart_is_preempted(lows, highs):
    low = batch("low", replicas=2, priority=10, behave={"shutdown": "5s"}, spread={"host": "require"}, **HEAVY | lows)
    result = play(low, run("1m", priority=250, **highs), namespaces=[budget(100)])
    assert (victims(result), starts(result, "web")) == ([(60, "low")], [65])


def test_every_conflicting_task_in_the_zone_ends_before_the_preemptor_starts():
    low = batch("low", replicas=2, cpu=4, priority=10, behave={"shutdown": "5s"}, **HEAVY)
    result = play(low, run("1m", **apart("zone")), machines=hosts("abc", zone="z"), namespaces=[budget(100)])
    assert (lives(result, "ended", job="low"), starts(result, "web")) == ([(65,), (65,)], [65])


def test_an_anti_affinity_between_equals_preempts_nobody():
    result = play(run(name="other", replicas=2, **HEAVY | apart()), run("1m", **HEAVY))
    assert (victims(result), starts(result, "web")) == ([], [])


def test_a_clock_that_steps_while_no_master_watches_does_not_shorten_the_budgets_window():
    steps = batch("low", replicas=20, priority=10), batch("high", "1m", replicas=5, priority=150)
    upset = {"at": "2m", "kill_master": "20s"}, {"at": "130s", "step_clock": "1h"}
    result = play(*steps, *upset, machines=hosts("a", 20))
    assert [at for at, _ in victims(result)] == [60] * 3 + [pytest.approx(380, abs=4)] * 2
