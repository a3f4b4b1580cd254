from contextlib import closing

import pytest

from packhorse.model import event as events
from packhorse.model.instants import format_instant, parse_instant
from packhorse.model.schedule import Schedule
from packhorse.store.sqlite import open_in_memory
from packhorse.store.store import Store
from tests.rigs.harness import Harness, job_spec, key, machine


@pytest.fixture
def harness():
    with closing(Store(open_in_memory())) as store:
        harness = Harness(machine("a"), store=store)
        harness.wall_at_start = parse_instant("2026-01-01")
        yield harness


def every_minute(harness, command="serve", **rules):
    harness.run(kind="batch", command=command, schedule={"cron": "* * * * *"} | rules)


def runs(harness):
    return [round(each.at - harness.wall_at_start) for each in harness.decisions if each.outcome == "placed"]


@pytest.mark.parametrize(
    ("overlap", "expected"), [("skip", [60, 240]), ("queue", [60, 200]), ("replace", [60, 120, 180, 240])]
)
def test_overlap_decides_about_a_run_that_is_due_while_the_last_still_runs(harness, overlap, expected):
    every_minute(harness, overlap=overlap)
    for second in range(1, 241):
        harness.wait(1)
        harness.obey()
        if second == 200:
            harness.finish(*harness.live())
    assert runs(harness) == expected


@pytest.mark.parametrize(("missed", "expected"), [("run_once", [5 * 3600 + 1801]), ("skip", [])])
def test_missed_decides_about_runs_that_were_due_while_there_was_no_master(harness, missed, expected):
    harness.run(kind="batch", schedule={"cron": "@hourly", "missed": missed})
    harness.seconds += 5.5 * 3600
    harness.restart()
    harness.settle()
    harness.wait(3)
    assert runs(harness) == expected
    assert "its next run is at 2026-01-01 06:00 UTC" in harness.view().summary().note


def test_a_change_between_runs_waits_for_the_next_but_again_runs_it_now_and_stop_ends_it(harness):
    every_minute(harness)
    harness.wait(60)
    harness.finish(*harness.live())
    every_minute(harness, command="newer")
    assert (runs(harness), harness.view().summary().state) == ([60], "scheduled")
    harness.wait(5)
    harness.handle(events.Submit([job_spec(kind="batch", command="newer", schedule="* * * * *")], again=True))
    harness.handle(events.Stop(key("web")))
    harness.obey()
    harness.wait(130)
    assert runs(harness) == [60, 65]


def test_a_clock_that_was_wrong_by_a_year_does_not_stop_the_schedule_once_it_is_corrected(harness):
    harness.wall_at_start += 365 * 86_400
    every_minute(harness)
    harness.wait(1)
    harness.wall_at_start -= 365 * 86_400
    harness.wait(60)
    assert runs(harness) == [60]


def test_a_clock_that_is_set_back_a_little_repeats_no_run(harness):
    every_minute(harness)
    harness.wait(61)
    harness.finish(*harness.live())
    harness.wall_at_start -= 30
    harness.wait(60)
    assert len(runs(harness)) == 1


def test_a_run_waits_for_quota(harness):
    harness.namespace(quota={"batch": {"tasks": 1}})
    every_minute(harness)
    harness.run("other", kind="batch")
    harness.wait(70)
    assert "queued for quota" in harness.view().summary().note
    harness.finish(*harness.live("other"))
    assert harness.homes() == ["a"]


def test_a_time_in_a_repeated_hour_is_not_offered_again_from_within_the_repeat():
    after = Schedule("30 2 * * *", "Europe/Berlin").next_after(parse_instant("2026-10-25T01:10Z"))
    assert format_instant(after) == "2026-10-26T01:30:00Z"
