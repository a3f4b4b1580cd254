"""Rebalancing repairs placements in few moves, within each job's allowance, and then stays still."""

import random
from collections import Counter

import pytest

from tests.rigs import scenario
from tests.rigs.scenario import batch, homes, hosts, lives, moves, run, service, starts, use, victims

ZONES = hosts(["a1", "a2", "a3", "a4"], zone="a") + hosts(["b1", "b2", "b3", "b4"], zone="b")
ZONE_B = ["b1", "b2", "b3", "b4"]
OUTAGE = [{"at": "1m", "fail": ZONE_B}, {"at": "10m", "recover": ZONE_B}]


def play(*events, settings=None, **rest):
    """Play a cell that moves tasks only when it is asked to. `test_automatic_moves.py` has the default."""
    return scenario.play(*events, settings=settings or {"rebalance_every": "never"}, **rest)


def rebalance(*times):
    return [{"at": each, "rebalance": True} for each in times]


def zones(result, job="web"):
    return Counter(each[0] for each in homes(result, job))


def fewest_healthy(result, job, since_s):
    spans = lives(result, "healthy", "stopping", job=job)
    spans = [
        (healthy, stopping or ended or 1e9)
        for (healthy, stopping), (ended,) in zip(spans, lives(result, "ended", job=job), strict=True)
        if healthy is not None
    ]
    return min(sum(start <= at < end for start, end in spans) for _, at in spans if since_s <= at < 1e9)


def most_at_once(result, job):
    spans = [(start, end or 1e9) for start, end in lives(result, "started", "ended", job=job)]
    return max(sum(start <= at < end for start, end in spans) for at, _ in spans)


def scattered(*jobs):
    """Start each job on a separate machine, and then leave it free to move anywhere."""
    names = [f"m{at}" for at in range(len(jobs))]
    events = [{"at": "0s", "cordon": names}]
    for at, (name, job) in enumerate(zip(names, jobs, strict=True)):
        events += [
            {"at": f"{at + 1}s", "uncordon": name},
            job | {"at": f"{at + 1}s"},
            {"at": f"{at + 1.5}s", "cordon": name},
        ]
    return hosts(names), [*events, {"at": "1m", "uncordon": names}]


def test_fragments_are_gathered_for_a_blocked_job_in_two_moves():
    events, at = [{"at": "0s", "cordon": list("abc")}], 0
    for machine, sizes in {"a": (4, 2, 1), "b": (4, 2), "c": (4, 2, 1)}.items():
        at += 2
        jobs = [run(f"{at}s", name=f"{machine}{size}", resources={"gpu": size}) for size in sizes]
        events += [{"at": f"{at}s", "uncordon": machine}, *jobs, {"at": f"{at + 1}s", "cordon": machine}]
    events += [{"at": "1m", "uncordon": list("abc")}, run("2m", name="big", resources={"gpu": 4})]
    result = play(*events, *rebalance("3m", "6m"), machines=hosts("abc", gpus=8))
    assert [(at, goal) for at, _, _, goal in moves(result)] == [(180, "blocked")] * 2
    assert 180 < starts(result, "big")[0] < 190
    assert (
        "to make room for big" in next(each for each in result["decisions"] if each["outcome"] == "migrated")["reason"]
    )


@pytest.mark.parametrize("trouble", [[], [{"at": "735s", "restart_master": True}]])
def test_replicas_move_back_to_a_zone_that_returns_one_at_a_time(trouble):
    web = run(replicas=4, behave={"startup": "20s", "shutdown": "5s"})
    result = play(web, *OUTAGE, *trouble, *rebalance("12m", "20m"), machines=ZONES, until="25m")
    assert zones(result) == {"a": 2, "b": 2}
    assert (
        [goal for at, _, _, goal in moves(result) if at < 1200] == ["spread"] * 2 == [each[3] for each in moves(result)]
    )
    assert (fewest_healthy(result, "web", 720), most_at_once(result, "web")) == (4, 5)


def test_a_job_that_allows_no_surge_has_each_task_stopped_first():
    web = run(replicas=4, update={"max_surge": 0, "max_unavailable": 1}, behave={"startup": "20s", "shutdown": "5s"})
    result = play(web, *OUTAGE, *rebalance("12m"), machines=ZONES, until="20m")
    assert (zones(result), fewest_healthy(result, "web", 720), most_at_once(result, "web")) == ({"a": 2, "b": 2}, 3, 4)


def test_moves_and_a_drain_spend_one_allowance():
    web = run(replicas=4, behave={"startup": "20s"})
    result = play(
        web, *OUTAGE, *rebalance("12m"), {"at": "725s", "drain": ["a1", "a2", "a3"]}, machines=ZONES, until="20m"
    )
    assert (fewest_healthy(result, "web", 720), most_at_once(result, "web")) == (4, 5)


def test_a_setting_turns_moves_off_and_another_makes_them_periodic():
    events = run(replicas=4), *OUTAGE
    assert not moves(play(*events, machines=ZONES, until="30m"))
    result = play(*events, machines=ZONES, until="2h", settings={"rebalance_every": "5m"})
    assert (zones(result), len(moves(result))) == ({"a": 2, "b": 2}, 2)


def test_a_move_that_does_not_become_healthy_is_taken_back():
    web = run(replicas=2, health={"command": "x"}, update={"deadline": "2m"})
    slow = {"at": "11m", "job": "web", "behave": {"startup": "8m"}}
    result = play(web, *OUTAGE, slow, *rebalance("12m"), machines=ZONES, until="30m")
    assert (zones(result), len(moves(result))) == ({"a": 2}, 1)
    assert [(machine[0], end) for machine, end in lives(result, "machine", "end")][-1] == ("b", "stopped")


def test_machines_that_are_not_needed_are_emptied():
    machines, events = scattered(*(service(f"s{n}") for n in range(6)))
    result = play(*events, *rebalance("3m", "6m"), machines=machines)
    assert len({machine for n in range(6) for machine in homes(result, f"s{n}")}) == 2
    assert [(at < 360, goal) for at, _, _, goal in moves(result)] == [(True, "empty")] * 4


def test_emptying_keeps_the_spread_and_overloads_nothing():
    assert not moves(play(run(replicas=4), *rebalance("3m"), machines=ZONES))
    machines, events = scattered(*(service(name, cpu=0.1, uses={"cpu": 3}, sizing="declared") for name in "xy"))
    assert not moves(play(*events, *rebalance("3m"), machines=machines))


@pytest.mark.parametrize(
    "tie",
    [
        {"stateful": True},
        {"movable": False},
        {"volumes": {"data": "data"}},
        {"at_most_once": True},
        {"gang": True},
        {"kind": "batch"},
    ],
)
def test_work_that_cannot_move_is_never_moved(tie):
    machines, events = scattered(service("x", **tie), service("y", **tie))
    assert not moves(play(*events, *rebalance("3m"), machines=machines))


def test_a_task_that_is_pinned_or_that_another_must_be_near_stays():
    pinned = [service(name, constraints=[f"machine == m{at}"]) for at, name in enumerate("xy")]
    machines, events = scattered(*pinned)
    assert not moves(play(*events, *rebalance("3m"), machines=machines))
    machines, events = scattered(service("db", labels={"app": "db"}), service("other", stateful=True, cpu=2))
    near = service("app", "2m", affinity=[{"labels": {"app": "db"}}])
    assert not moves(play(*events, near, *rebalance("3m"), machines=machines))


def test_batch_work_that_can_resume_moves_and_never_runs_twice():
    resumable = batch("x", runtime="10m", movable=True, behave={"shutdown": "20s"})
    machines, events = scattered(resumable, service("y", stateful=True))
    result = play(*events, *rebalance("3m"), machines=machines, until="20m")
    assert lives(result, "machine", "started", "end", job="x") == [("m0", 1, "evicted"), ("m1", 200, "succeeded")]


def test_a_hot_machine_is_relieved_by_one_move_and_no_more():
    crowd = [service(name, uses={"cpu": 1}) for name in "wxyz"]
    events = *crowd, {"at": "1m", "add": hosts("b")}, use("2m", "x", cpu=2), *rebalance("5m", "10m", "15m")
    result = play(*events, machines=hosts("a"), until="20m")
    assert [(machine, goal) for _, _, machine, goal in moves(result)] == [("b", "hot")]


@pytest.mark.parametrize("seed", range(25))
def test_a_second_rebalance_moves_nothing(seed):
    pick = random.Random(seed).choice
    machines = [
        each | {"zone": "abc"[at % 3], "gpus": 4} for at, each in enumerate(hosts([f"m{n}" for n in range(9)], 8))
    ]
    away = [each["name"] for each in machines if each["zone"] == "c"]
    jobs = [
        run(
            f"{n}s",
            name=f"j{n}",
            replicas=pick([1, 1, 2, 3, 5]),
            resources={"cpu": pick([0.5, 1, 2, 3]), "gpu": pick([0, 0, 1, 2])},
            policy="random",
        )
        for n in range(pick([6, 10, 16]))
    ]
    events = {"at": "0s", "cordon": away}, *jobs, {"at": "1m", "stop": "j0"}, {"at": "2m", "uncordon": away}
    result = play(*events, *rebalance("4m", "9m"), machines=machines)
    made = moves(result)
    assert [each for each in made if each[0] >= 540] == []
    assert len(made) == len(
        {(each["job"], each["task"]) for each in result["decisions"] if each["outcome"] == "migrated"}
    )


def test_continuous_rebalancing_settles_under_a_load_that_comes_and_goes():
    names = [f"s{n}" for n in range(6)]
    swings = [use(f"{hour}h", name, cpu=1.5 if hour % 2 else 0.2) for hour in range(1, 8) for name in names]
    jobs = (service(name, cpu=0.5, uses={"cpu": 0.2}) for name in names)
    result = play(*jobs, *swings, machines=hosts("abc"), until="8h", settings={"rebalance_every": "10m"})
    assert 0 < max(at for at, *_ in moves(result)) < 2 * 3600


@pytest.mark.parametrize(("budget", "in_b"), [("100%", 2), ("0%", 0)])
def test_production_regains_its_spread_from_lower_work_within_that_works_budget(budget, in_b):
    backlog = batch("backlog", "5m", replicas=40, cpu=2, priority=0, namespace="low")
    low = [{"name": "low", "preemption_budget": budget}]
    events = run(replicas=4), *OUTAGE, backlog, *rebalance("12m", "20m")
    result = play(*events, machines=ZONES, until="25m", namespaces=low)
    assert (zones(result)["b"], len(moves(result)), len(victims(result))) == (in_b,) * 3
