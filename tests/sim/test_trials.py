"""Only an approved version spreads."""

import pytest

from packhorse.model import event as events
from tests.rigs.harness import Harness, job_spec, key, machine
from tests.rigs.scenario import fewest_serving, homes, hosts, lives, moments, play, run, serving, still_running

MANUAL = {"canary": 1, "promote": "manual"}
CHECKED = {"health": {"command": "ok"}}
BROKEN = {"healthy": False}


def web(at="0s", command="v1", behave=None, **fields):
    return run(at, behave, command=command, **{"replicas": 4} | fields)


def started_since(result, at_s):
    return [version for version, started in lives(result, "version", "started", job="web") if started >= at_s]


def test_a_drain_goes_on_beside_a_canary_and_moves_tasks_in_the_old_version():
    steps = web(update=MANUAL, **CHECKED), web("2m", "v2", update=MANUAL, **CHECKED), {"at": "5m", "drain": list("bcd")}
    result = play(*steps, machines=hosts("abcdefgh"), until="15m")
    assert (still_running(result), fewest_serving(result, 5)) == ([1, 1, 1, 1, 2], 5)
    assert not {"b", "c", "d"} & set(homes(result, "web"))


def test_a_canary_and_the_old_task_beside_it_both_leave_a_drained_machine():
    steps = web(replicas=1), web("1m", "v2", replicas=1, update=MANUAL), {"at": "2m", "add": hosts("b")}
    result = play(*steps, {"at": "3m", "drain": "a"}, machines=hosts("a"))
    assert (still_running(result), homes(result, "web")) == ([1, 2], ["b", "b"])
    assert all(1 in serving(result, at) for at in moments(result))


def test_canaries_run_beside_the_old_tasks_as_far_as_the_surge_allows():
    update = {"max_surge": 2, "max_unavailable": 1, "canary": 2, "promote": "manual", "auto_revert": False}
    assert still_running(play(web(replicas=2), web("2m", "v2", replicas=2, update=update))) == [1, 1, 2, 2]
    narrow = update | {"max_surge": 1, "max_unavailable": None}
    assert still_running(play(web(replicas=2), web("2m", "v2", replicas=2, update=narrow))) == [1, 2, 2]


@pytest.mark.parametrize(
    ("behave", "update"),
    [(None, MANUAL), (BROKEN, {"deadline": "1h"}), (BROKEN, {"deadline": "30s", "auto_revert": False})],
    ids=["canary", "never healthy", "halted"],
)
@pytest.mark.parametrize(
    "upset",
    [{"scale": "web", "replicas": 6}, {"drain": list("cd")}, {"fail": "d"}, {"taint": "d", "taints": "broken:evict"}],
    ids=lambda upset: next(iter(upset)),
)
@pytest.mark.parametrize("scheduler", ["default", "outside"])
def test_tasks_that_are_added_moved_or_replaced_get_the_last_good_version(behave, update, upset, scheduler):
    fields = {"update": update, "scheduler": scheduler, "namespace": "team"}
    upset = {"at": "3m"} | upset | ({"namespace": "team"} if "scale" in upset else {})
    steps = {"at": "0s", "scheduler": "outside"}, web(**fields), web("1m", "v2", behave, **fields), upset
    result = play(*steps, machines=hosts("abcdef"), until="6m")
    running = [version for version in still_running(result) if version == 1]
    assert len(running) == upset.get("replicas", 4)
    assert len(still_running(result)) <= len(running) + 1
    assert not {"c", "d"} & set(homes(result, "web")) or "drain" not in upset


def test_a_task_that_is_added_during_the_trial_is_updated_once_the_version_is_approved():
    result = play(web(), web("1m", "v2"), {"at": "2m", "scale": "web", "replicas": 5}, machines=hosts("abcde"))
    assert (serving(result, 300), serving(result, 400)) == ([1, 2, 2, 2, 2], [2, 2, 2, 2, 3])


@pytest.mark.parametrize("runtime", ["20s", "100s", "290s"])
@pytest.mark.parametrize(
    "fields", [{}, {"gang": True}, {"volumes": {"data": "data"}}, {"kind": "system", "replicas": None}]
)
def test_a_version_that_crashes_late_is_taken_back(runtime, fields):
    fields = {"replicas": 2} | fields
    result = play(web(**fields), web("2m", "v2", {"runtime": runtime, "exit_code": 3}, **fields), until="30m")
    assert still_running(result) == [3, 3]
    assert max(moments(result)) < 25 * 60


def test_crashes_hold_up_a_long_update_before_it_has_reached_most_tasks():
    crashing = {"runtime": "20s", "exit_code": 3}
    result = play(web(replicas=100), web("1m", "v2", crashing, replicas=100), machines=hosts("abcdefgh"))
    assert len({task for task, version in lives(result, "task", "version") if version == 2}) < 30
    assert set(still_running(result)) == {1, 3}


def test_a_crash_restarts_the_soak_of_a_canary():
    update = {"canary": 1, "soak": "60s"}
    steps = web(update=update), web("1m", "v2", {"runtime": "50s"} | {"exit_code": 1}, update=update)
    result = play(*steps, {"at": "115s", "job": "web", "behave": {"runtime": "1d"}})
    [second_task] = [
        started for task, version, started in lives(result, "task", "version", "started") if (task, version) == (1, 2)
    ]
    assert second_task == pytest.approx(60 + 50 + 60, abs=3)


def test_a_service_that_exits_cleanly_now_and_then_passes_its_trial():
    worker = {"runtime": "90s"}
    assert still_running(play(web(behave=worker), web("1m", "v2", worker), until="20m")) == [2] * 4


def test_an_update_during_an_outage_still_stops_at_its_canary():
    outage = {"at": "3m", "job": "web", "behave": BROKEN}
    result = play(web(update=MANUAL, **CHECKED), outage, web("4m", "v2", update=MANUAL, **CHECKED))
    assert still_running(result) == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("fields", [{}, {"volumes": {"data": "data"}}])
def test_a_broken_update_to_a_broken_service_takes_one_task_and_is_taken_back(fields):
    result = play(web(behave=BROKEN, **fields, **CHECKED), web("4m", "v2", BROKEN, **fields, **CHECKED))
    assert (started_since(result, 240).count(2), 2 in still_running(result)) == (1, False)


def test_the_fix_for_a_broken_service_spreads_faster_as_it_proves_itself():
    result = play(web(behave=BROKEN, replicas=32), web("1m", "v2", {"startup": "10s"}, replicas=32), until="3m")
    assert serving(result, 60 + 7 * 11) == [2] * 32


def test_a_task_gets_the_new_version_if_only_that_can_be_placed():
    old, new = ({"replicas": 2, "constraints": f"machine == {name}"} for name in "ab")
    result = play(web(**old), {"at": "1m", "fail": "a"}, web("130s", "v2", **new))
    assert homes(result, "web") == ["b", "b"]


def test_a_good_version_is_not_blamed_for_a_bad_machine():
    result = play(web(replicas=1), web("1m", "v2", {"fails_on": "a"}, replicas=1), until="12m")
    assert (still_running(result), homes(result, "web")) == ([2], ["b"])


def test_the_last_good_version_is_not_given_beyond_the_quota():
    namespaces = [{"name": "default", "quota": {"production": {"cpu": 1}}}]
    big, small = web(replicas=1, resources={"cpu": 1}), web("1m", "v2", resources={"cpu": 0.25}, update=MANUAL)
    assert still_running(play(big, small, namespaces=namespaces)).count(1) == 1


@pytest.mark.parametrize("request_", ["again", "restart"])
def test_running_a_service_again_is_a_trial_and_going_back_keeps_the_tasks_from_before(request_):
    harness = Harness(machine("a"), machine("b"))
    harness.run(replicas=2)
    harness.obey()
    before = harness.live()
    harness.handle(events.Restart(key("web")) if request_ == "restart" else events.Submit([job_spec(replicas=2)], True))
    assert (harness.view().summary().rollout, len(harness.live())) == ("rolling", 3)
    harness.wait(1)
    harness.handle(events.PushErrorRate("default", 90))
    harness.wait(1)
    harness.obey()
    assert (harness.view().summary().rollout, harness.job().job.failed_versions) == ("reverted", (2,))
    assert harness.live()[1] == before[1]
    assert len(harness.live()) == 2


def test_a_version_that_halts_late_stays_halted_and_marked_until_it_is_promoted():
    harness = Harness(machine("a"))
    for command in ("v1", "v2"):
        harness.run(command=command, update={"auto_revert": False})
        harness.obey()
    harness.wait(1)
    harness.handle(events.PushErrorRate("default", 90))
    harness.wait(400)
    assert (harness.view().summary().rollout, harness.job().job.failed_versions) == ("halted", (2,))
    harness.handle(events.Promote(key("web")))
    assert harness.job().job.failed_versions == ()


@pytest.mark.parametrize("ending", ["crash", "rollback", "approval"])
def test_a_smaller_version_holds_the_room_for_going_back_until_it_is_approved(ending):
    large, small = {"resources": {"cpu": 4}}, {"resources": {"cpu": 2}}
    steps = [web(**large), run("10s", name="rival", namespace="other", replicas=4, **small)]
    steps += [web("1m", "v2", {"runtime": "100s", "exit_code": 1} if ending == "crash" else None, **small)]
    steps += [{"at": "2m", "restart_master": True}] + [web("3m", **large)] * (ending == "rollback")
    result = play(*steps, machines=hosts("abcd"), until="15m")
    rivals = [started for (started,) in lives(result, "started", job="rival")]
    assert still_running(result) == [2 if ending == "approval" else 3] * 4
    assert (len(rivals), min(rivals, default=999) > 360) == (4 * (ending == "approval"), True)


def test_a_version_that_has_never_served_does_not_displace_its_fix():
    crash = {"runtime": "0s", "exit_code": 1}
    steps = web(behave=crash), web("2m", "cure"), {"at": "3m", "scale": "web", "replicas": 6}
    result = play(*steps, web("4m", "bad", crash, replicas=6), until="15m")
    assert (1 in started_since(result, 180), still_running(result)) == (False, [2, 2, 2, 2, 3, 3])


def test_a_version_that_served_before_an_outage_is_still_worth_going_back_to():
    outage = {"at": "1m", "job": "web", "behave": {"runtime": "0s", "exit_code": 1}}
    result = play(web(), outage, web("5m", "v2", {"runtime": "90s", "exit_code": 1}), until="20m")
    assert started_since(result, 600)[-1] == 3
