"""An edit to a job destroys no work unnecessarily."""

import pytest

from packhorse.model import event as events
from packhorse.model.attempt import End, Exit, Phase
from tests.rigs.harness import Harness, key, machine
from tests.rigs.scenario import batch, hosts, lives, play, run, serving

EVERY_TEN_MINUTES = {"kind": "batch", "schedule": "*/10 * * * *"}


@pytest.mark.parametrize("change", [{"command": "v2"}, {"replicas": 1}, {"resources": {"cpu": 1}}])
def test_an_edit_to_a_scheduled_job_waits_for_its_next_run(change):
    fields = EVERY_TEN_MINUTES | {"replicas": 2, "parallelism": 1}
    steps = run("10s", {"runtime": "2m"}, **fields), run("11m", {"runtime": "1m"}, **fields | change)
    result = play(*steps, {"at": "690s", "restart_master": True}, until="28m")
    next_run = [(1200, 1260, "succeeded"), (1260, 1320, "succeeded")][: (fields | change)["replicas"]]
    assert lives(result, "started", "ended", "end") == [(600, 720, "succeeded"), (720, 840, "succeeded"), *next_run]


def test_a_waiting_edit_can_be_repeated_replaced_and_withdrawn():
    harness = Harness(machine("a"))
    harness.run(**EVERY_TEN_MINUTES)
    harness.wait(600)
    [running] = harness.live()
    for command, waits in (("v2", "v2"), ("v2", "v2"), ("v3", "v3"), ("serve", None)):
        harness.run(command=command, **EVERY_TEN_MINUTES)
        assert (harness.live(), harness.job().job.next_run and harness.job().job.next_run.command) == ([running], waits)
    assert harness.job().job.version == running.version + 3


@pytest.mark.parametrize(("limit", "outcome"), [("2h", (0, 5400, "succeeded")), ("55m", (0, 3300, "failed"))])
def test_a_time_limit_changes_in_place(limit, outcome):
    steps = batch("train", runtime="90m", max_runtime="1h"), batch("train", "50m", runtime="90m", max_runtime=limit)
    assert lives(play(*steps, until="2h"), "started", "ended", "end") == [outcome]


def test_retries_change_in_place():
    failing = {"runtime": "1m", "behave": {"exit_code": 1}}
    result = play(batch("train", **failing), batch("train", "30s", retries=2, **failing), machines=hosts("a"))
    assert lives(result, "attempt", "version") == [(1, 1), (2, 1), (3, 1)]


def test_a_grace_period_changes_in_place():
    steps = run(behave={"shutdown": "1h"}), run("1m", stop_grace="2m"), {"at": "3m", "stop": "web"}
    assert lives(play(*steps), "started", "ended") == [(0, 300)]


def test_checks_change_in_place():
    checks = {"health": {"command": "new"}, "liveness": {"command": "new"}}
    result = play(run(health={"command": "old"}), run("1m", **checks), run("2m"), until="20m")
    assert (lives(result, "started", "ended"), serving(result, 1200)) == ([(0, None)], [1])


def test_a_task_whose_ended_job_is_edited_scaled_down_or_stopped_keeps_its_result():
    harness = Harness(machine("a"))
    harness.run(kind="batch", replicas=2)
    first, second = harness.live()
    harness.finish(first)
    harness.finish(second, End.FAILED, 1)
    harness.run(kind="batch", replicas=2, retries=3, max_runtime="1h")
    for event in (events.Scale(key("web"), 1), events.Scale(key("web"), 0), events.Stop(key("web"))):
        harness.handle(event)
        assert (harness.view().summary().state, harness.states()) == ("failed", ["succeeded", "failed"])


def test_more_retries_do_not_revive_a_gang_that_has_failed():
    failing = {"gang": True, "replicas": 2, "runtime": "5s", "behave": {"exit_code": 1}}
    assert lives(play(batch("g", **failing), batch("g", "1m", retries=2, **failing)), "attempt") == [(1,), (1,)]


def test_scaling_cannot_hide_a_failed_task():
    harness = Harness(machine("a"))
    harness.run(kind="batch", replicas=2)
    harness.finish(harness.live()[1], End.FAILED, 1)
    with pytest.raises(events.RefusedError, match="task 1 of web has failed"):
        harness.handle(events.Scale(key("web"), 1))


def test_a_scheduled_job_must_be_stopped_before_it_is_removed():
    harness = Harness(machine("a"))
    harness.run(**EVERY_TEN_MINUTES)
    with pytest.raises(events.RefusedError, match="is scheduled to run again; stop it first"):
        harness.handle(events.Remove(key("web")))
    harness.handle(events.Stop(key("web")), events.Remove(key("web")))
    assert not harness.cell.jobs


def test_a_failed_gang_names_the_task_that_failed():
    harness = Harness(machine("a"))
    harness.run(kind="batch", gang=True, replicas=2)
    first, second = harness.live()
    harness.finish(first)
    harness.report(second, phase=Phase.ENDED, failures=1, last_exit=Exit(1, End.FAILED, 7))
    assert harness.view().summary().note == "task 1: attempt 1 exited with code 7"


@pytest.mark.parametrize(("limit", "first_end"), [("9m", (900, "succeeded")), ("1m", (840, "failed"))])
def test_an_edit_that_waits_for_the_next_run_may_lengthen_the_present_ones_limit_and_never_shortens_it(
    limit, first_end
):
    first = run("10s", {"runtime": "5m"}, max_runtime="4m", **EVERY_TEN_MINUTES)
    result = play(first, run("12m", command="v2", max_runtime=limit, **EVERY_TEN_MINUTES), until="18m")
    assert lives(result, "ended", "end") == [first_end]
