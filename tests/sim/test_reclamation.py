"""Idle room is lent to the lower bands, and taken back by the agent alone."""

import pytest

from tests.rigs.scenario import batch, homes, hosts, lives, play, reason, service, starts, use

ONE = hosts("a", memory="8Gi")
IDLE = service("web", cpu=3, memory="7Gi", uses={"cpu": 0.1, "memory": "500Mi"})


def borrower(name="crunch", at="1s", memory="4Gi", uses=None, cpu=1, **fields):
    return batch(name, at, resources={"cpu": cpu, "memory": memory}, behave={"usage": uses}, **fields)


def ends(result, job):
    return [end for (end,) in lives(result, "end", job=job)]


@pytest.mark.parametrize(
    ("memory", "earliest_s", "latest_s"), [("1500Mi", 300, 480), ("4Gi", 600, 900), ("6Gi", 900, 1800)]
)
def test_idle_room_becomes_lendable_gradually_after_five_minutes(memory, earliest_s, latest_s):
    (started,) = starts(play(IDLE, borrower(memory=memory), machines=ONE, until="40m"), "crunch")
    assert earliest_s < started < latest_s


def test_a_margin_is_never_lent_and_nor_is_room_that_is_used():
    assert not starts(play(IDLE, borrower(memory="7650Mi"), machines=ONE, until="2h"), "crunch")
    assert not starts(play(service("web", memory="7Gi"), borrower(), machines=ONE, until="1h"), "crunch")


def test_lending_can_be_turned_off():
    result = play(IDLE, borrower(), machines=ONE, until="1h", settings={"lend_after": "never"})
    assert not starts(result, "crunch")


def test_production_never_relies_on_lent_room():
    result = play(IDLE, service("api", "40m", memory="2Gi"), machines=ONE, until="50m")
    assert "not enough memory (needs 2Gi; the most free is 1Gi" in reason(result, "api")


def test_production_gets_its_own_room_beside_a_borrower_or_by_preempting_it():
    result = play(IDLE, borrower(), service("api", "40m"), machines=ONE, until="50m")
    assert (starts(result, "api"), ends(result, "crunch")) == ([2400], [None])
    result = play(IDLE, borrower(memory="6800Mi"), service("api", "50m"), machines=ONE, until="51m")
    assert (starts(result, "api"), ends(result, "crunch")) == ([3000], ["preempted"])


@pytest.mark.parametrize("trouble", [[], [{"at": "39m", "kill_master": "5m"}], [{"at": "2399s", "partition": "a"}]])
def test_a_borrower_is_evicted_at_once_with_no_master_budget_or_notice(trouble):
    slow_to_stop = borrower(purchase="spot")
    slow_to_stop["behave"]["shutdown"] = "1m"
    events = IDLE, slow_to_stop, *trouble, use("40m", "web", memory="6Gi"), {"at": "2410s", "heal": "a"}
    result = play(*events, machines=ONE, until="1h", namespaces=[{"name": "default", "preemption_budget": "0%"}])
    ((ended, end),) = lives(result, "ended", "end", job="crunch")
    assert (end, ends(result, "web")) == ("evicted", [None])
    assert 2400 < ended <= 2405
    (released,) = (each for each in result["decisions"] if each["outcome"] == "released")
    assert "was evicted: its machine ran short of memory, and it was the next in line" in released["reason"]
    assert "not enough memory" in reason(result, "crunch")  # the reservation rose with the use


def test_an_evicted_task_spends_no_retry_and_runs_again_when_there_is_room():
    events = IDLE, borrower(runtime="30m"), use("20m", "web", memory="6Gi"), use("25m", "web", memory="1Gi")
    assert ends(play(*events, machines=ONE, until="2h"), "crunch") == ["evicted", "succeeded"]


def test_tasks_over_their_request_go_first_and_then_the_lowest_priority():
    loose = {"limits": {"memory": "8Gi"}}
    jobs = [borrower(f"p{each}", memory="2Gi", priority=each, **loose) for each in (10, 100, 150)]
    result = play(
        IDLE, *jobs, use("40m", "p150", memory="4Gi"), use("41m", "web", memory="5Gi"), machines=ONE, until="42m"
    )
    gone = sorted((ended, job) for job, ended, end in lives(result, "job", "ended", "end") if end == "evicted")
    assert [job for _, job in gone if job != "p150"] == ["p10"]
    assert gone[0][1] == "p150"


def test_a_victim_does_not_come_back_to_memory_that_another_task_overuses():
    greedy = service("web", memory="2Gi", sizing="declared", limits={"memory": "8Gi"})
    result = play(
        greedy,
        borrower(memory="5Gi"),
        use("1m", "web", memory="2900Mi"),
        service("x", "2m", memory="1Gi"),
        machines=ONE,
        until="4m",
    )
    assert ends(result, "web")[0] == "evicted"  # it is the one that is over its request
    assert len(ends(result, "web")) < 10  # and it backs off


def test_cpu_is_throttled_by_band_and_nothing_is_killed_for_it():
    hog = borrower(cpu=3, memory="1Gi", uses={"cpu": 4})
    result = play(IDLE, hog, use("40m", "web", cpu=3), machines=ONE, until="50m")
    (web, crunch) = lives(result, "end", "cpu_throttled")
    assert web[0] is crunch[0] is None
    assert web[1] < 1 < 1500 < crunch[1]


def test_a_task_that_fills_the_disk_is_evicted_before_one_within_its_request():
    tidy = batch("tidy", priority=0, resources={"disk": "4Gi"}, behave={"usage": {"disk": "4Gi"}})
    events = tidy, batch("messy", resources={"disk": "1Gi"}), use("1m", "messy", disk="7Gi")
    result = play(*events, machines=hosts("a", disk="10Gi"), until="62s", settings={"usage_every": "2s"})
    assert (ends(result, "tidy"), ends(result, "messy")[0]) == ([None], "evicted")


def test_a_restarted_task_takes_its_whole_charge_again():
    crashes = IDLE | {"behave": IDLE["behave"] | {"runtime": "30m", "exit_code": 1}}
    assert starts(play(crashes, borrower(at="31m"), machines=ONE, until="1h"), "crunch")[0] > 35 * 60


def test_nothing_is_lent_beside_reserved_room():
    reserved = {"name": "r", "reserved": [{"count": 1, "resources": {"cpu": 1, "memory": "1Gi"}}]}
    assert not starts(play(IDLE, borrower(), machines=ONE, until="1h", namespaces=[reserved]), "crunch")


def test_loans_outlive_a_master():
    events = IDLE, {"at": "40m", "restart_master": True}, borrower(at="2410s")
    assert homes(play(*events, machines=ONE, until="2411s"), "crunch") == ["a"]


def test_of_equal_priorities_the_borrower_goes_and_not_the_lender():
    lender = borrower("first", "0s", "7Gi", {"memory": "500Mi"})
    result = play(lender, borrower(), use("40m", "first", memory="6Gi"), machines=ONE, until="41m")
    assert (ends(result, "first"), ends(result, "crunch")) == ([None], ["evicted"])


def test_a_leaking_task_counts_as_over_its_request_although_its_charge_grows():
    leak = service("leak", memory="256Mi", limits={"memory": "8Gi"}, observe={"history": "10m"})
    growth = [use(f"{20 + n}m", "leak", memory=f"{256 + 200 * n}Mi") for n in range(23)]
    result = play(leak, service("db", "1s", memory="4Gi", sizing="declared"), *growth, machines=ONE, until="45m")
    assert (ends(result, "leak")[0], ends(result, "db")) == ("evicted", [None])


def test_a_task_that_can_never_keep_within_the_machine_fails_in_the_end():
    messy = batch("messy", behave={"usage": {"disk": "12Gi"}}, retries=1)
    assert ends(play(messy, machines=hosts("a", disk="10Gi")), "messy") == ["evicted"] * 3 + ["failed"]


def test_an_update_takes_back_its_own_room_from_borrowers_that_cannot_be_preempted():
    update = service("web", "1h", cpu=3, memory="7Gi", env={"V": "2"})
    immune = [{"name": "default", "preemption_budget": "0%"}]
    slow_to_stop = IDLE | {"behave": IDLE["behave"] | {"shutdown": "20s"}}
    result = play(slow_to_stop, borrower(), update, machines=ONE, until="62m", namespaces=immune)
    assert lives(result, "version", "started", "ended", job="web") == [(1, 0, 3620), (2, 3620, None)]
