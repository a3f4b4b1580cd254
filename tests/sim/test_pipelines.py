"""Fair share, `after`, `parallelism`, and queuing for quota."""

from collections import Counter

import pytest

from packhorse.control.admission import quota
from packhorse.sim.invariants.placement import BrokenInvariantError
from tests.rigs.scenario import batch, hosts, lives, play, reason, run, starts


def test_namespaces_share_by_their_dominant_resource():
    result = play(
        batch("memory", namespace="a", replicas=9, resources={"cpu": 1, "memory": "4Gi"}),
        batch("cores", namespace="b", replicas=9, resources={"cpu": 3, "memory": "1Gi"}),
        {"at": "1s", "add": hosts("m", 9, memory="18Gi")},
        machines=[],
    )
    assert Counter(lives(result, "job")) == {("memory",): 3, ("cores",): 2}


def test_a_latecomer_gets_its_half_as_room_frees_and_priority_comes_first():
    result = play(
        batch("early", namespace="a", replicas=100, runtime="1m"),
        batch("late", "1s", namespace="b", replicas=100, runtime="1m"),
        batch("urgent", "61s", namespace="a", replicas=8, runtime="1m", priority=105),
        until="150s",
    )
    assert Counter(lives(result, "started", "job")) == {
        (0, "early"): 8,
        (60, "early"): 4,
        (60, "late"): 4,
        (120, "urgent"): 8,
    }


def test_a_large_job_is_not_starved_by_a_namespace_whose_share_falls_as_the_room_drains():
    result = play(
        run(namespace="a", resources={"cpu": 2}, constraints="machine == b"),
        *(batch(f"s{n}", f"{10 * n}s", namespace="b", runtime="45s", constraints="machine == a") for n in range(40)),
        batch("large", "35s", namespace="a", cpu=4),
    )
    assert starts(result, "large") == [75]


def test_a_pipeline_runs_in_order_and_across_a_restart():
    result = play(
        run(name="db", behave={"startup": "20s"}),
        batch("fetch", replicas=2, runtime="1m"),
        batch("train", runtime="1m", after=["fetch", "db"]),
        batch("watch", after={"job": "train", "until": "healthy"}),
        run(after="train"),
        run(name="api", after="db"),
        {"at": "30s", "restart_master": True},
    )
    assert [starts(result, job) for job in ("api", "train", "watch", "web")] == [[20], [60], [61], [120]]


def test_a_failed_dependency_is_named_however_far_up_and_a_rerun_lets_the_rest_go_on():
    steps = (
        batch("a", runtime="1m", behave={"exit_code": 1}),
        batch("b", after="a", runtime="1m"),
        batch("c", after="b"),
    )
    assert reason(play(*steps), "c") == "it waits for b, which waits for a, which failed."
    assert starts(play(*steps, batch("a", "2m", runtime="1m", command="mended")), "c") == [240]


def test_a_cycle_and_a_wait_that_could_never_end_are_refused():
    result = play(
        batch("a"),
        batch("b", after="a"),
        batch("c", after="b"),
        batch("a", after="c"),
        batch("d", after="aa"),
        run(),
        batch("e", after={"job": "web", "until": "succeeded"}),
    )
    cycle, unknown, endless = (each["reason"] for each in result["rejected"])
    assert ("a after c after b after a" in cycle, "no such job" in unknown, "never does" in endless) == (True,) * 3
    assert lives(result, "version", job="a") == [(1,)]


def test_parallelism_caps_a_job_and_is_all_that_quota_counts():
    steps, limit = [batch("sweep", replicas=7, parallelism=3, runtime="1m")], {"batch": {"tasks": 3}}
    result = play(*steps, {"at": "90s", "restart_master": True}, namespaces=[{"name": "default", "quota": limit}])
    assert starts(result, "sweep") == [0, 0, 0, 60, 60, 60, 120]
    assert "parallelism allows 3 tasks" in reason(play(*steps, until="30s"), "sweep")


def test_tasks_on_a_lost_machine_do_not_use_up_parallelism():
    result = play(
        batch("sweep", replicas=4, parallelism=2, runtime="2m"),
        {"at": "5s", "fail": "a"},
        {"at": "5s", "add": hosts("b")},
        machines=hosts("a"),
    )
    assert [end for (end,) in lives(result, "end")] == ["lost"] * 2 + ["succeeded"] * 4


def test_a_reason_that_keeps_changing_is_not_recorded_for_every_task():
    large = [batch(f"large{n}", f"{n}m", cpu=4, runtime="10s", priority=105) for n in range(1, 10)]
    sweep = [batch(f"sweep{n}", replicas=100, cpu=1 + n % 2 / 2, runtime=f"{31 + n}s") for n in range(5)]
    assert sum(each["outcome"] == "pending" for each in play(*sweep, *large)["decisions"]) < 4000


FOUR_CORES = [{"name": "default", "quota": {"batch": {"cpu": 4}}}]


def test_jobs_queue_for_quota_in_order_and_one_that_could_never_fit_is_refused():
    steps = (
        batch("first", replicas=3, runtime="1m"),
        batch("large", replicas=4, runtime="1m", over_quota="queue"),
        batch("small", runtime="1m", over_quota="queue"),
        batch("huge", replicas=5, over_quota="queue"),
    )
    result = play(*steps, {"at": "30s", "restart_master": True}, namespaces=FOUR_CORES)
    assert (starts(result, "large"), starts(result, "small")) == ([60] * 4, [120])
    assert [each["job"] for each in result["rejected"]] == ["huge"]
    assert "batch quota by 3 CPU" in reason(play(*steps, namespaces=FOUR_CORES, until="30s"), "large")


def test_the_stages_of_a_pipeline_that_queue_take_quota_in_turn():
    stage = {"replicas": 4, "runtime": "1m", "over_quota": "queue"}
    result = play(
        batch("a", **stage), batch("b", after="a", **stage), batch("c", after="b", **stage), namespaces=FOUR_CORES
    )
    assert starts(result, "c") == [120] * 4


def test_quota_that_is_pledged_to_a_dependent_does_not_keep_its_dependency_waiting():
    result = play(
        batch("first", replicas=2, runtime="10s"),
        batch("a", replicas=4, runtime="1m", over_quota="queue"),
        batch("b", after="a"),
        namespaces=FOUR_CORES,
    )
    assert (starts(result, "a"), starts(result, "b")) == ([10] * 4, [70])


def test_a_queued_job_that_the_cell_could_never_hold_takes_no_quota():
    steps = batch("huge", cpu=4, over_quota="queue"), batch("small", over_quota="queue")
    result = play(*steps, machines=hosts("a", 2), namespaces=FOUR_CORES)
    assert (starts(result, "small"), "until the cell could hold it" in reason(result, "huge")) == ([0], True)


def test_a_quota_allows_nothing_outside_its_period_and_stops_nothing_when_it_ends():
    period = {"batch": {"from": "2026-01-01T00:02Z", "until": "2026-01-01T00:04Z"}}
    result = play(
        batch("early"),
        batch("patient", over_quota="queue"),
        batch("late", "5m", over_quota="queue"),
        namespaces=[{"name": "default", "quota": period}],
    )
    assert lives(result, "job", "started", "ended") == [("patient", 120, None)]
    assert [each["reason"].partition("which ")[2][:5] for each in result["rejected"]] == ["begin", "ended"]


def test_the_simulator_catches_a_quota_that_is_not_kept(monkeypatch):
    monkeypatch.setattr(quota, "shortfall", lambda *arguments: None)
    with pytest.raises(BrokenInvariantError, match="over its batch cpu"):
        play(batch("greedy", replicas=5), namespaces=FOUR_CORES)
