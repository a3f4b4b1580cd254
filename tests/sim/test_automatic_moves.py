"""Under the default settings, the master moves what it must, replacement first, and nothing else."""

import pytest

from packhorse.scheduler.rebalance.planner import propose
from tests.rigs.scenario import (
    batch,
    budget,
    fewest_serving,
    homes,
    hosts,
    lives,
    moves,
    play,
    run,
    service,
    starts,
    use,
    victims,
    world_of,
)
from tests.sim.test_rebalancing import OUTAGE, ZONES, scattered, zones


def on_a_full_machine(**web):
    """After kubernetes 140984 and karpenter-provider-aws 4793."""
    agent = run("2m", name="agent", kind="system", priority=299, resources={"cpu": 0.5})
    events = run(replicas=4, resources={"cpu": 1}, **web), {"at": "1m", "add": hosts("bc")}, agent
    return play(*events, machines=hosts("a"), until="15m")


def test_a_system_job_gets_room_on_a_full_machine():
    result = on_a_full_machine()
    assert homes(result, "agent") == ["a", "b", "c"]
    assert [(job, goal) for _, job, _, goal in moves(result)] == [("web", "blocked")]


def test_a_system_job_that_one_machine_cannot_take_still_gets_room_on_the_next():
    stuck, free = service("db", cpu=4, stateful=True), service("web", "1s", cpu=4)
    agent = run("2m", name="agent", kind="system", priority=299, resources={"cpu": 0.5})
    result = play(stuck, free, {"at": "1m", "add": hosts("c", 8)}, agent, machines=hosts("ab"))
    assert homes(result, "agent") == ["b", "c"]


@pytest.mark.parametrize("tie", [{"movable": False}, {"stateful": True}, {"update": {"max_surge": 0}}])
def test_a_task_that_would_have_to_stop_first_stays(tie):
    assert not moves(on_a_full_machine(**tie))


def test_a_job_can_agree_to_stop_first():
    assert homes(on_a_full_machine(update={"max_surge": 0}, movable=True), "agent") == ["a", "b", "c"]


@pytest.mark.parametrize("trouble", [[], [{"at": "12m", "restart_master": True}]])
def test_spread_returns_once_the_zone_has_been_back_for_a_while(trouble):
    result = play(run(replicas=4, behave={"startup": "20s"}), *OUTAGE, *trouble, machines=ZONES, until="30m")
    assert zones(result) == {"a": 2, "b": 2}
    assert [(at >= 900, goal) for at, _, _, goal in moves(result)] == [(True, "spread")] * 2
    assert fewest_serving(result, 660) == 4


def crowd(*changes, until="20m", **rest):
    jobs = [service(name, uses={"cpu": 0.8}) for name in "wxyz"]
    return play(*jobs, {"at": "1m", "add": hosts("b")}, *changes, machines=hosts("a"), until=until, **rest)


def test_a_machine_is_relieved_before_it_is_overloaded():
    result = crowd(*(use("5m", name, cpu=1.15) for name in "wx"), use("5m", "y", cpu=0.3), use("5m", "z", cpu=1.25))
    assert not moves(result)  # 3.85 cores are within what the four are charged
    grown = [service(name, cpu=0.5, uses={"cpu": 0.5}) for name in "wxyz"]
    growth = [use("5m", name, cpu=0.95) for name in "wxyz"]
    result = play(*grown, {"at": "1m", "add": hosts("b")}, *growth, machines=hosts("a"), until="20m")
    assert [(420 < at < 600, machine, goal) for at, _, machine, goal in moves(result)] == [(True, "b", "hot")]


def test_a_passing_spike_moves_nothing_and_a_lasting_one_does():
    assert not moves(crowd(use("5m", "x", cpu=3), use("6m", "x", cpu=0.8)))
    assert len(moves(crowd(use("5m", "x", cpu=2)))) == 1
    assert not moves(crowd(use("5m", "x", cpu=2), settings={"rebalance_every": "never"}))


def test_nothing_moves_when_no_machine_would_be_better():
    assert not moves(play(service("x", uses={"cpu": 3.9}), machines=hosts("ab"), until="20m"))


def test_relief_waits_for_a_rollout_of_the_task_and_takes_another():
    update = run("4m", name="x", command="v2", resources={"cpu": 1, "memory": "1Gi"}, behave={"usage": {"cpu": 2}})
    pinned = update | {"run": update["run"] | {"constraints": ["machine == a"], "update": {"trial": "30m"}}}
    moved = {job for _, job, _, _ in moves(crowd(pinned, use("3m", "w", cpu=1.5)))}
    assert moved
    assert "x" not in moved


def test_a_gang_of_another_namespace_gets_room_after_it_has_waited():
    machines, events = scattered(*(service(name) for name in "xyz"))
    gang = batch("train", "2m", replicas=2, cpu=4, gang=True, namespace="lab")
    result = play(*events, gang, machines=machines, namespaces=[{"name": "lab"}], until="20m")
    assert [goal for *_, goal in moves(result)] == ["blocked"] * 2
    assert [420 <= each < 720 for each in starts(result, "train")] == [True, True]


def test_machines_are_emptied_only_if_the_cell_asks_and_the_tasks_have_settled():
    machines, events = scattered(*(service(name) for name in "xyz"))
    assert not moves(play(*events, machines=machines, until="30m"))
    result = play(*events, machines=machines, until="30m", settings={"rebalance_every": "1m"})
    assert [(at > 120, goal) for at, _, _, goal in moves(result)] == [(True, "empty")] * 2
    assert len({machine for machine, ended in lives(result, "machine", "ended") if ended is None}) == 1


def test_spread_that_nobody_asked_for_preempts_nothing():
    backlog = batch("backlog", "5m", replicas=40, cpu=2, priority=0)
    result = play(run(replicas=4), *OUTAGE, backlog, machines=ZONES, until="30m", namespaces=[budget(100)])
    assert (moves(result), victims(result)) == ([], [])


def test_slow_moves_of_another_job_do_not_hold_up_a_system_job():
    slow = run(name="slow", replicas=30, constraints=["zone == s"], behave={"startup": "8m"})
    web = run(replicas=4, resources={"cpu": 1}, constraints=["zone == w"], spread={"host": "off"})
    more = {"at": "10m", "add": hosts("b", zone="w") + hosts("t", zone="s")}
    agent = run("25m", name="agent", kind="system", priority=299, resources={"cpu": 0.5})
    result = play(slow, web, more, agent, machines=hosts("a", zone="w") + hosts("s", zone="s"), until="27m")
    assert (homes(result, "agent"), moves(result)[0][1]) == (list("abst"), "slow")


def with_monitoring(spare, *more, **web):
    full = [run(name=name, replicas=2, resources={"cpu": 2}, behave={"startup": "20s"}, **web) for name in "xy"]
    agent = run("2m", name="agent", kind="system", resources={"cpu": 0.5})
    added = [{"at": "1m", "add": hosts(spare)}] * bool(spare)
    return play(*full, *added, agent, *more, machines=hosts("ab"), namespaces=[budget(100)], until="15m")


@pytest.mark.parametrize("trouble", [[], [{"at": "130s", "restart_master": True}]])
def test_a_system_job_that_could_preempt_production_has_it_moved_instead(trouble):
    result = with_monitoring("cd", *trouble)
    assert (homes(result, "agent"), victims(result), len(moves(result))) == (list("abcd"), [], 2)
    assert max(starts(result, "agent")) < 200


def test_a_system_job_still_preempts_if_no_move_can_help_or_the_moves_fail():
    assert (
        starts(with_monitoring(""), "agent") == starts(with_monitoring("cd", movable=False), "agent")[2:] == [120] * 2
    )
    slow = [{"at": "110s", "job": name, "behave": {"startup": "100s"}} for name in "xy"]
    assert homes(with_monitoring("cd", *slow, health={"command": "x"}, update={"deadline": "1m"}), "agent") == list(
        "abcd"
    )


def test_room_for_batch_work_is_not_made_at_the_cost_of_spread():
    web, big = run(replicas=2, resources={"cpu": 1}), batch("big", "1m", cpu=4)
    machines = hosts("a", zone="a") + hosts("b", zone="b") + hosts("c", 2, zone="a")
    pinned = service("db", constraints=["machine == a"], stateful=True)
    assert not moves(play(pinned, web, big, machines=machines, until="30m"))


@pytest.mark.parametrize("settings", [{}, {"rebalance_every": "5m"}])
def test_a_jump_in_memory_evicts_nothing_while_machines_stand_empty(settings):
    fields = {"memory": "16Gi", "uses": {"cpu": 0.1, "memory": "4Gi"}, "observe": {"history": "5m"}}
    events = service("web", spread={"host": "off"}, **fields), {"at": "70m", "scale": "web", "replicas": 14}
    result = play(*events, use("100m", "web", memory="6Gi"), machines=hosts("abcd"), until="107m", settings=settings)
    released = [each["reason"] for each in result["decisions"] if each["outcome"] == "released"]
    assert [each for each in released if "it was moved" not in each] == []
    assert len(homes(result, "web")) == 14


def test_a_job_that_has_no_history_yet_is_given_room_to_grow():
    fields = {"uses": {"memory": "4Gi"}, "limits": {"memory": "8Gi"}, "spread": {"host": "off"}}
    web = service("web", cpu=0.1, memory="4Gi", replicas=16, **fields)
    result = play(web, use("5m", "web", memory="5.5Gi"), machines=hosts("ab"), until="8m")
    assert [end for (end,) in lives(result, "end") if end] == []


def test_room_for_batch_work_is_not_made_out_of_the_room_to_grow():
    def with_batch_work(**limits):
        fields = {"cpu": 0.1, "memory": "8Gi", "uses": {"memory": "8Gi"}, "spread": {"host": "off"}} | limits
        pair = (service(name, at, replicas=4, **fields) for name, at in (("x", "0s"), ("y", "2m")))
        steps = {"at": "1m", "cordon": "a"}, {"at": "1m", "add": hosts("b")}, {"at": "3m", "uncordon": "a"}
        return play(*pair, *steps, batch("big", "4m", cpu=4), machines=hosts("a"), until="20m")

    assert len(moves(with_batch_work())) == 4
    assert not moves(with_batch_work(limits={"memory": "16Gi"}))


@pytest.mark.parametrize("startup", ["1s", "40s"])
def test_a_system_job_waits_for_its_moves_however_many_they_are(startup):
    web = run(replicas=80, resources={"cpu": 2}, behave={"startup": startup})
    agent = run("5m", name="agent", kind="system", resources={"cpu": 0.5})
    full, spare = (hosts([f"{name}{n}" for n in range(40)]) for name in "ab")
    result = play(web, {"at": "2m", "add": spare}, agent, machines=full, namespaces=[budget(100)], until="50m")
    assert (victims(result), len(homes(result, "agent")), len(moves(result))) == ([], 80, 40)


@pytest.mark.parametrize("history", ["5m", "1d"])
@pytest.mark.parametrize("settings", [{}, {"rebalance_every": "5m"}])
def test_room_to_grow_is_regained_after_a_drain(history, settings):
    fields = {"uses": {"cpu": 0.1, "memory": "4Gi"}, "limits": {"memory": "8Gi"}, "observe": {"history": history}}
    jobs = [service(f"s{n}", cpu=0.1, memory="4Gi", **fields) for n in range(13)]
    maintenance = {"at": "10m", "drain": "b"}, {"at": "20m", "undrain": "b"}
    jump = [use("100m", f"s{n}", memory="5.5Gi") for n in range(13)]
    result = play(*jobs, *maintenance, *jump, machines=hosts("ab"), until="102m", settings=settings)
    assert [job for job, ended in lives(result, "job", "ended") if ended and ended >= 6000] == []
    assert 1 <= len(moves(result)) <= 5


def test_a_task_that_has_no_room_to_grow_anywhere_stays():
    big = service("big", memory="54Gi", uses={"cpu": 0.1, "memory": "30Gi"}, limits={"memory": "100Gi"})
    world = world_of(big, machines=hosts("ab"))
    world.run()
    proposal = propose(world.cell)
    assert (proposal.moves, proposal.complete) == ([], True)


@pytest.mark.parametrize("asked", [(), ({"at": "25m", "rebalance": True},)])
def test_room_to_grow_is_not_worth_a_preference(asked):
    fields = {"uses": {"cpu": 0.1, "memory": "4Gi"}, "limits": {"memory": "8Gi"}, "preferences": ["disk == ssd"]}
    jobs = [service(f"s{n}", cpu=0.1, memory="4Gi", **fields) for n in range(14)]
    machines = hosts("a", labels={"disk": "ssd"}) + hosts("b")
    assert moves(play(*jobs, *asked, machines=machines, until="40m")) == []
