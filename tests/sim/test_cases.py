"""Faults that users have reported against other schedulers, each with the right outcome."""

import pytest

from tests.rigs.scenario import batch, budget, hosts, lives, play, reason, run, starts, victims

OPEN = [budget(100)]


def test_one_core_costs_one_eviction():
    result = play(
        batch("low", replicas=11, priority=10),
        batch("high", "1m", priority=150),
        machines=hosts("a", 11),
        namespaces=OPEN,
    )
    assert (victims(result), starts(result, "high")) == ([(60, "low")], [60])


def test_room_is_held_for_a_preemptor_while_its_victims_exit():
    result = play(
        batch("low", replicas=8, priority=10, stop_grace="1m", behave={"shutdown": "30s"}),
        batch("high", "1m", cpu=4, priority=150),
        batch("later", "70s", priority=50),
        machines=hosts("a"),
        namespaces=OPEN,
    )
    assert victims(result) == [(60, "low")] * 4
    assert (starts(result, "high"), starts(result, "low"), starts(result, "later")) == ([90], [0] * 4, [])


@pytest.mark.parametrize(
    "more",
    [
        {"constraints": ["zone == nowhere"]},
        {"ports": {"http": {"host": 9000}}},
        {"gang": True, "replicas": 4},
        {"anti_affinity": {"labels": {"app": "db"}}},
    ],
)
def test_nobody_is_evicted_for_a_task_that_fails_a_later_check(more):
    result = play(
        run(name="db", resources={"cpu": 1}, ports={"http": {"host": 9000}}, labels={"app": "db"}),
        batch("low", replicas=3, priority=10),
        batch("high", "1m", priority=150, **more),
        machines=hosts("a"),
        namespaces=OPEN,
    )
    assert (victims(result), starts(result, "high")) == ([], [])


def test_a_victim_that_is_first_by_fair_share_does_not_take_its_room_back():
    result = play(
        batch("steady", namespace="a", replicas=3),
        batch("idle", namespace="b", priority="best-effort", behave={"shutdown": "5s"}),
        batch("more", "1m", namespace="a"),
        machines=hosts("m"),
        namespaces=[budget(100, "b")],
    )
    assert (victims(result), starts(result, "more"), starts(result, "idle")) == ([(60, "idle")], [65], [0])


def test_a_budget_of_zero_is_named_as_the_reason():
    result = play(
        batch("hundred", cpu=2, priority=100, constraints="machine == a"),
        batch("one", cpu=2, priority=1, namespace="safe", constraints="machine == a"),
        batch("fifty", cpu=2, priority=50, namespace="safe", constraints="machine == b"),
        batch("high", "1m", cpu=4, priority=250),
        namespaces=[*OPEN, budget(0, "safe")],
    )
    assert (victims(result), starts(result, "high")) == ([], [])
    assert "preemption budget" in reason(result, "high")
    assert "safe" not in reason(result, "high")


@pytest.mark.parametrize(("single", "expected"), [(1, ["single"]), (0, ["gang", "gang"])])
def test_a_gang_is_the_costlier_victim_and_is_evicted_whole(single, expected):
    result = play(
        batch("gang", replicas=2, cpu=4, gang=True, priority=10),
        batch("single", replicas=single, cpu=4, priority=10),
        batch("high", "1m", cpu=4, priority=150, runtime="1m"),
        machines=hosts("abc"[: 2 + single]),
        namespaces=OPEN,
    )
    assert [job for _, job in victims(result)] == expected
    assert starts(result, expected[0]) == [0] * len(expected) + [120] * len(expected)


def stream(**fields):
    """Generate one-GPU jobs that arrive faster than they end."""
    return [batch(f"s{n}", f"{10 * n}s", gpu=1, runtime="100s", **fields) for n in range(50)]


EIGHT_GPUS = hosts("g", 64, gpus=8)


@pytest.mark.parametrize("max_runtime", [None, "100s"])
def test_a_stream_of_small_jobs_does_not_starve_a_large_one(max_runtime):
    result = play(*stream(max_runtime=max_runtime), batch("large", "75s", gpu=8, runtime="1m"), machines=EIGHT_GPUS)
    assert starts(result, "large") == [170]  # when the last of those ahead of it ends
    assert starts(result, "s8") == [230]


def test_a_stream_of_small_jobs_does_not_starve_a_system_job():
    daemon = run("75s", name="daemon", kind="system", resources={"gpu": 8})
    assert starts(play(*stream(), daemon, machines=EIGHT_GPUS, namespaces=[budget(0)]), "daemon") == [170]


def test_only_work_that_ends_in_time_or_can_be_evicted_backfills():
    result = play(
        batch("long", gpu=1, runtime="5m", max_runtime="5m"),
        batch("large", "10s", gpu=8, runtime="1m"),
        batch("brief", "20s", gpu=1, runtime="1m", max_runtime="1m"),
        batch("slow", "20s", gpu=1, runtime="1m", max_runtime="6m"),
        batch("retried", "20s", gpu=1, runtime="1m", max_runtime="1m", retries=5),
        batch("unknown", "20s", gpu=1, runtime="1m"),
        batch("humble", "20s", gpu=1, priority="best-effort"),
        batch("protected", "20s", gpu=1, priority="best-effort", namespace="safe"),
        batch("cpu-only", "20s"),
        machines=EIGHT_GPUS,
        namespaces=[*OPEN, budget(0, "safe")],
    )
    first = {job: starts(result, job)[0] for job in {each["job"] for each in result["attempts"]}}
    assert first == {"long": 0, "large": 300} | dict.fromkeys(["brief", "humble", "cpu-only"], 20) | dict.fromkeys(
        ["slow", "retried", "unknown", "protected"], 360
    )


def test_freed_room_goes_by_priority_and_then_by_arrival():
    waiting = [("twenty", 20), ("first", 25), ("second", 25)]
    result = play(
        batch("running", priority=25, runtime="1m"),
        *(batch(name, f"{at}s", priority=priority, runtime="1m") for at, (name, priority) in enumerate(waiting, 1)),
        machines=hosts("a", 1),
    )
    assert lives(result, "job") == [("running",), ("first",), ("second",), ("twenty",)]


def test_system_jobs_land_on_a_new_machine_first():
    result = play(
        run(replicas=8, resources={"cpu": 1}, priority=399),
        run(name="daemon", kind="system", resources={"cpu": 1}, priority=0, namespace="safe"),
        {"at": "1m", "add": hosts("a")},
        machines=[],
        namespaces=[budget(0, "safe")],
    )
    assert sorted(lives(result, "job")) == [("daemon",), ("web",), ("web",), ("web",)]


def test_a_refused_job_moves_no_usage_however_often_it_is_sent():
    result = play(
        batch("first", replicas=2),
        *(batch("greedy", f"{n}s", replicas=3) for n in range(1, 21)),
        batch("exact", "1m", replicas=2),
        batch("over", "2m"),
        namespaces=[{"name": "default", "quota": {"batch": {"cpu": 4}}}],
    )
    assert [each["job"] for each in result["rejected"]] == ["greedy"] * 20 + ["over"]
    assert [each["outcome"] for each in result["decisions"]].count("rejected_quota") == 21
    assert starts(result, "exact") == [60, 60]


@pytest.mark.parametrize("step", ["1d", "-1d"])
def test_a_step_of_the_clock_changes_nothing(step):
    steps = [
        batch("low", replicas=7, priority=10),
        batch("timed", max_runtime="9m", priority=150),
        batch("high", "1m", replicas=2, priority=150),
        {"at": "3m", "restart_master": True},
    ]
    steady, stepped = play(*steps), play(*steps, {"at": "2m", "step_clock": step})
    assert stepped["attempts"] == steady["attempts"]
    assert victims(stepped) == [(60, "low"), (361, "low")]


@pytest.mark.parametrize(
    ("night", "seconds"), [("2026-03-28T23:00Z", 2 * 3600), ("2026-10-24T23:00Z", 3600)], ids=["skipped", "repeated"]
)
@pytest.mark.parametrize("restart_at", [None, "59m", "61m", "119m", "121m"])
def test_a_daily_job_runs_once_on_the_night_the_clocks_change(night, seconds, restart_at):
    result = play(
        batch("nightly", runtime="10s", schedule={"cron": "0 2 * * *", "time_zone": "Europe/Berlin"}),
        *([{"at": restart_at, "restart_master": True}] if restart_at else []),
        start=night,
        until="4h",
        machines=hosts("a"),
    )
    assert starts(result, "nightly") == [seconds]


def test_two_dynamic_ports_use_up_a_range_of_two():
    result = play(batch("pair", replicas=2, ports={"one": {}, "two": {}}), machines=hosts("a", ports=2))
    assert [sorted(ports.values()) for (ports,) in lives(result, "ports")] == [[20_000, 20_001]]
    assert "not enough free ports" in reason(result, "pair")


def test_gpu_memory_is_not_rounded_in_the_tasks_favour():
    tasks = batch("shard", replicas=24, resources={"gpu_memory": "2000Mi"})
    assert len(starts(play(tasks, machines=hosts("g", gpus=1, gpu_memory="46068Mi")), "shard")) == 23
