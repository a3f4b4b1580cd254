from contextlib import closing

import pytest

from packhorse.model import event as events
from packhorse.model.instants import format_instant, parse_instant
from packhorse.model.schedule import Schedule
from packhorse.store.sqlite import open_in_memory
from packhorse.store.store import Store
from tests.rigs.desk import Desk, job_spec, key, machine


@pytest.fixture
def desk():
    with closing(Store(open_in_memory())) as store:
        desk = Desk(machine("a"), store=store)
        desk.wall_at_start = parse_instant("2026-01-01")
        yield desk


def every_minute(desk, command="serve", **rules):
    desk.run(kind="batch", command=command, schedule={"cron": "* * * * *"} | rules)


def runs(desk):
    return [round(each.at - desk.wall_at_start) for each in desk.decisions if each.outcome == "placed"]


@pytest.mark.parametrize(
    ("overlap", "expected"), [("skip", [60, 240]), ("queue", [60, 200]), ("replace", [60, 120, 180, 240])]
)
def test_a_run_that_falls_due_while_the_last_is_going(desk, overlap, expected):
    every_minute(desk, overlap=overlap)
    for second in range(1, 241):
        desk.wait(1)
        desk.obey()
        if second == 200:
            desk.finish(*desk.live())
    assert runs(desk) == expected


@pytest.mark.parametrize(("missed", "expected"), [("run_once", [5 * 3600 + 1801]), ("skip", [])])
def test_runs_that_were_missed_while_there_was_no_master(desk, missed, expected):
    desk.run(kind="batch", schedule={"cron": "@hourly", "missed": missed})
    desk.seconds += 5.5 * 3600
    desk.restart()
    desk.settle()
    desk.wait(3)
    assert runs(desk) == expected
    assert "its next run is at 2026-01-01 06:00 UTC" in desk.view().summary().note


def test_a_change_between_runs_waits_for_the_next_but_again_runs_it_now_and_stop_ends_it(desk):
    every_minute(desk)
    desk.wait(60)
    desk.finish(*desk.live())
    every_minute(desk, command="newer")
    assert (runs(desk), desk.view().summary().state) == ([60], "scheduled")
    desk.wait(5)
    desk.handle(events.Submit([job_spec(kind="batch", command="newer", schedule="* * * * *")], again=True))
    desk.handle(events.Stop(key("web")))
    desk.obey()
    desk.wait(130)
    assert runs(desk) == [60, 65]


def test_a_clock_that_was_wrong_by_a_year_does_not_stop_the_schedule_once_it_is_mended(desk):
    desk.wall_at_start += 365 * 86_400
    every_minute(desk)
    desk.wait(1)
    desk.wall_at_start -= 365 * 86_400
    desk.wait(60)
    assert runs(desk) == [60]


def test_a_clock_that_is_set_back_a_little_repeats_no_run(desk):
    every_minute(desk)
    desk.wait(61)
    desk.finish(*desk.live())
    desk.wall_at_start -= 30
    desk.wait(60)
    assert len(runs(desk)) == 1


def test_a_run_waits_for_quota(desk):
    desk.namespace(quota={"batch": {"tasks": 1}})
    every_minute(desk)
    desk.run("other", kind="batch")
    desk.wait(70)
    assert "queued for quota" in desk.view().summary().note
    desk.finish(*desk.live("other"))
    assert desk.homes() == ["a"]


def test_a_time_in_a_repeated_hour_is_not_offered_again_from_within_the_repeat():
    after = Schedule("30 2 * * *", "Europe/Berlin").next_after(parse_instant("2026-10-25T01:10Z"))
    assert format_instant(after) == "2026-10-26T01:30:00Z"
