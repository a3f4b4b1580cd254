"""A faulty machine is taken out of service, and its failures are not held against the jobs on it."""

import random
from collections import Counter

import pytest
from msgspec import structs

from packhorse.model import event as events
from packhorse.model.attempt import End, Exit, Phase
from packhorse.model.machine import Quarantine
from tests.rigs.harness import Harness, machine
from tests.rigs.scenario import batch, homes, hosts, lives, play, run, starts

ON_BAD = {"fails_on": "bad"}
TWO = ["bad", "good"]


def ends(result, job=None):
    return Counter(lives(result, "machine", "end", job=job))


@pytest.mark.parametrize("slots", [1, 2, 8])
@pytest.mark.parametrize("retries", [1, 2])
def test_a_machine_that_fails_every_task_costs_none_of_them(slots, retries):
    sweep = batch("sweep", replicas=60, retries=retries, runtime="30s", behave=ON_BAD)
    found = ends(play(sweep, machines=hosts(TWO, slots), until="40m"))
    assert found["good", "succeeded"] == 60
    assert found["bad", "failed"] <= 2 * slots + 4


def test_a_large_job_is_kept_off_more_than_a_few_bad_machines():
    fleet, bad = [{"name": "m", "count": 300, "cpu": 16, "memory": "64Gi"}], [f"m-{at}" for at in range(0, 300, 10)]
    sweep = batch("sweep", replicas=3000, retries=2, runtime="1m", resources={"cpu": 1}, behave={"fails_on": bad})
    result = play({"at": "0s", "network": {"commit": "30ms"}}, sweep, machines=fleet, until="3m")
    assert Counter(lives(result, "end"))["succeeded",] == 3000


def test_a_retry_goes_to_a_machine_that_has_not_failed_it_and_attempts_are_numbered_in_order():
    result = play(batch("one", retries=3, runtime="5s", behave={"fails_on": list("abc")}), machines=hosts("abcd"))
    assert lives(result, "attempt", "machine", "end") == [
        (1, "a", "failed"),
        (2, "b", "failed"),
        (3, "c", "failed"),
        (4, "d", "succeeded"),
    ]


def test_a_service_that_is_moved_after_its_third_failure_goes_on_with_attempt_4():
    result = play(run(behave={"fails_on": "a"}))
    assert lives(result, "attempt", "machine") == [(1, "a"), (2, "a"), (3, "a"), (4, "b")]


def test_a_retry_takes_another_device_where_there_is_no_other_machine():
    failing = batch("one", cpu=4, gpu=1, retries=1, runtime="5s", behave={"exit_code": 1})
    assert lives(play(failing, machines=hosts("a", gpus=2)), "gpus") == [([0],), ([1],)]


def test_a_retry_stays_where_nothing_else_has_room_and_keeps_its_place():
    failing = batch("one", cpu=4, retries=1, runtime="1m", behave={"exit_code": 1})
    result = play(failing, batch("next", "1s", cpu=4), machines=hosts("a"))
    assert (starts(result, "one"), starts(result, "next")) == ([0, 60.5], [120.5])


def test_a_retry_waits_only_briefly_for_a_master_that_is_away():
    failing = batch("one", retries=1, runtime="1m", behave={"exit_code": 1})
    assert starts(play(failing, {"at": "50s", "kill_master": "5m"}), "one") == [0, 70]


def test_a_gang_starts_again_away_from_the_machine_that_failed_it():
    gang = batch("g", replicas=2, cpu=4, gang=True, retries=1, runtime="1m", behave={"fails_on": "a"})
    assert ends(play(gang, machines=hosts("abc"))).keys() >= {("b", "succeeded"), ("c", "succeeded")}


def test_a_bad_machine_is_closed_to_other_jobs_too_and_comes_back_by_itself():
    sweep = batch("sweep", replicas=4, retries=2, runtime="6s", behave=ON_BAD)
    pinned = run("30s", namespace="other", constraints="machine == bad")
    result = play(sweep, pinned, machines=hosts(TWO, 2))
    [back_at] = starts(result, "web")
    assert back_at == pytest.approx(6 + 120, abs=8)
    assert "out of service for a fault" in next(each["reason"] for each in result["decisions"] if each["job"] == "web")


@pytest.mark.parametrize("jobs", [1, 30])
def test_work_that_fails_everywhere_ends_and_closes_no_machine(jobs):
    failing = {"replicas": 60 // jobs, "retries": 2, "runtime": "0s", "behave": {"exit_code": 1}}
    everywhere = run("1m", replicas=4, resources={"cpu": 4})
    result = play(*(batch(f"j{n}", **failing) for n in range(jobs)), everywhere, machines=hosts("abcd"))
    assert (ends(result).total(), starts(result, "web")) == (60 * 3 + 4, [60] * 4)


def test_no_more_than_a_third_of_the_cell_is_closed():
    sweep = batch("sweep", replicas=60, retries=9, runtime="6s", behave={"fails_on": list("abcde")})
    result = play(sweep, run("1m", kind="system", resources={"cpu": 0.001}), machines=hosts("abcdef", 4.5), until="90s")
    assert len(homes(result, "web")) == 4


def test_a_machine_whose_agent_reports_a_fault_keeps_its_tasks_and_takes_no_others():
    harness = Harness(healthy := machine("a"))
    harness.run("old")
    harness.handle(events.Connected(structs.replace(healthy, faults=("it is out of disk",))))
    harness.run()
    assert (harness.homes("old"), harness.homes()) == (["a"], [])
    assert "out of service for a fault" in harness.view().task(0).reason
    harness.handle(events.Connected(healthy))
    assert harness.homes() == ["a"]


def test_a_task_that_could_not_be_set_up_goes_elsewhere_with_all_its_retries():
    harness = Harness(machine("a"), machine("b"))
    harness.run(kind="batch")
    [first] = harness.live()
    harness.report(first, phase=Phase.ENDED, streak=1, last_exit=Exit(1, End.LOST, detail="no space left"))
    [second] = harness.live()
    assert (second.machine != first.machine, second.progress.failures) == (True, 0)


def test_a_task_that_succeeds_before_its_move_reaches_it_does_not_run_again():
    harness = Harness(machine("a"), machine("b"))
    harness.run(kind="batch", retries=1)
    [first] = harness.live()
    harness.report(first, attempt=2, failures=1, streak=1, last_exit=Exit(1, End.FAILED, 1))
    assert [each.withheld for each in harness.live()] == [False, True]
    harness.finish(harness.live()[0])
    assert (harness.live(), harness.view().summary().state) == ([], "succeeded")


def test_a_job_that_quickly_fails_everywhere_keeps_its_places_to_its_end():
    failing = batch("sweep", replicas=2, cpu=4, retries=1, runtime="5s", behave={"exit_code": 1})
    result = play(failing, batch("next", "1s", cpu=4))
    assert max(starts(result, "sweep")) < starts(result, "next")[0] < 20


@pytest.mark.parametrize(("retries", "most_lost"), [(0, 20), (2, 2)])
def test_a_bad_machine_does_not_use_up_a_queue_of_jobs_of_one_task(retries, most_lost):
    jobs = [batch(f"j{at}", f"{at}s", runtime="1m", retries=retries, behave=ON_BAD) for at in range(100)]
    result = play(*jobs, machines=hosts([*TWO, "c"]), until="16m")
    assert sum(end == "succeeded" for (end,) in lives(result, "end")) >= 100 - most_lost


def quarantined(harness):
    return [name for name, each in harness.cell.machines.items() if each.quarantine]


def end(harness, assignment, how):
    last = Exit(assignment.progress.attempt, how, int(how is End.FAILED))
    failures = assignment.progress.failures + (how is End.FAILED)
    harness.report(assignment, phase=Phase.ENDED, last_exit=last, failures=failures)


def test_a_few_tasks_with_bad_input_do_not_close_the_machine_that_they_happen_to_get():
    harness = Harness(*(machine(name, cpu=1) for name in "abcd"))
    harness.run(kind="batch", replicas=7, resources={"cpu": 1})
    harness.obey()
    for _ in range(3):
        end(harness, max(harness.live(), key=lambda each: each.id), End.FAILED)
    harness.wait(60)
    assert (len(harness.job().results), quarantined(harness)) == (3, [])


def test_a_job_that_fails_at_random_goes_on_using_every_machine():
    harness, chance, barred = Harness(*(machine(name, cpu=1) for name in "abcd")), random.Random(1), 0
    harness.run(kind="batch", replicas=400, resources={"cpu": 1})
    while harness.live():
        for each in harness.live():
            end(harness, each, chance.choice([End.FAILED, End.SUCCEEDED]))
        harness.wait(2)
        barred += len({*harness.job().job.excluded, *quarantined(harness)})
    assert barred < 20  # of about 400 turns


def test_a_fault_that_the_agent_reports_takes_the_place_of_a_quarantine():
    harness = Harness(machine("bad"), machine("good"))
    closed = structs.replace(harness.cell.machines["bad"], quarantine=Quarantine(3, 600, harness.cell.now_s + 600))
    harness.controller._rules.quarantines._active["bad"] = closed.quarantine
    harness.controller._ctx.updates.put_machine(closed)
    harness.handle(events.Connected(structs.replace(closed.spec, faults=("it is out of disk",))))
    harness.wait(1)
    assert quarantined(harness) == []
