import pytest

from tests.rigs.scenario import batch, budget, hosts, lives, play, reason, starts, victims

SLOT = {"cpu": 2, "memory": "1Gi"}


def reserving(count=1, **resources):
    return {"name": "team", "reserved": {"count": count, "resources": SLOT | resources}}


def own(name="own", at="0s", **fields):
    return batch(name, at, namespace="team", purchase="reserved", **fields)


def test_idle_reserved_room_is_lent_to_spot_work_alone_and_taken_back_whatever_the_budget():
    result = play(
        batch("greedy", replicas=4, priority=399),
        batch("spot", "10s", replicas=4, purchase="spot", priority=199, behave={"shutdown": "10s"}),
        own(at="1m", replicas=2, priority=0, runtime="1m"),
        machines=hosts("a"),
        namespaces=[reserving(), budget(0)],
    )
    assert (starts(result, "greedy"), starts(result, "own")) == ([0, 0], [70, 70])
    assert (victims(result), starts(result, "spot")) == ([(60, "spot")] * 2, [10, 10, 130, 130])


def test_the_reason_names_reserved_room():
    result = play(batch("greedy", replicas=3), machines=hosts("a"), namespaces=[reserving()])
    assert "kept as reserved room" in reason(result, "greedy")
    assert "purchase: spot" in reason(result, "greedy")


def test_taking_room_back_spends_no_budget_and_reserved_work_is_never_a_victim():
    result = play(
        batch("spot", replicas=4, purchase="spot"),
        own(at="1m", replicas=2, priority=0),
        batch("high", "2m", replicas=4, priority=399, namespace="other"),
        machines=hosts("a"),
        namespaces=[reserving()],
        until="3m",
    )
    assert victims(result) == [(60, "spot"), (60, "spot"), (120, "spot")]


def test_a_preemptor_passes_over_spot_work_that_sits_in_reserved_room():
    result = play(
        batch("plain", replicas=2, priority=50),
        batch("spot", replicas=2, purchase="spot", priority=0),
        batch("high", "1m", priority=150),
        machines=hosts("a"),
        namespaces=[reserving(), budget(100)],
        until="61s",
    )
    assert victims(result)[0] == (60, "plain")


def test_reserved_devices_stay_whole():
    result = play(
        batch("shards", replicas=16, cpu=0.1, gpu=0.25),
        own(at="1m", gpu=2),
        machines=hosts("g", 8, gpus=4),
        namespaces=[reserving(gpu=2)],
    )
    assert (len(starts(result, "shards")), starts(result, "own"), victims(result)) == (8, [60], [])


def test_reserved_room_moves_off_a_lost_machine_before_the_queue_can_take_the_new_one():
    result = play(
        own(replicas=2),
        batch("greedy", replicas=8, priority=399),
        {"at": "1m", "fail": "a"},
        {"at": "5m", "add": hosts("b")},
        machines=hosts("a"),
        namespaces=[reserving()],
    )
    assert (
        sorted(job for job, machine in lives(result, "job", "machine") if machine == "b")
        == ["greedy"] * 2 + ["own"] * 2
    )


@pytest.mark.parametrize(("in_the_way", "start"), [({"runtime": "200s", "priority": 299}, 200), ({"priority": 0}, 120)])
def test_reserved_room_that_moves_to_a_full_machine_waits_for_its_work_or_preempts_it(in_the_way, start):
    result = play(
        own(cpu=2, priority=200),
        batch("other", replicas=20, constraints="machine == b", **in_the_way),
        {"at": "1s", "add": hosts("b")},
        {"at": "65s", "fail": "a"},
        machines=hosts("a"),
        namespaces=[reserving()],
    )
    assert starts(result, "own") == [0, pytest.approx(start, abs=5)]


def test_reserved_work_takes_borrowers_before_lower_priorities():
    result = play(
        batch("plain", replicas=2, priority=0),
        batch("spot", replicas=2, purchase="spot", priority=5),
        own(at="1m", priority=200),
        machines=hosts("a"),
        namespaces=[reserving()],
    )
    assert victims(result) == [(60, "spot")]


def test_reserved_jobs_cannot_ask_for_more_than_is_reserved():
    result = play(
        own("wide", replicas=3),
        own("tall", cpu=3),
        batch("stranger", purchase="reserved"),
        own(replicas=2),
        {"at": "1m", "set_namespace": {"name": "team"}},
        {"at": "1m", "set_namespace": reserving(count=5)},
        namespaces=[reserving()],
    )
    expected = [
        "over its namespace's reserved room by 1 CPU",
        "none that holds",
        "has none;",
        "stop some first",
        "the cell has 8 CPU",
    ]
    assert [words in each["reason"] for words, each in zip(expected, result["rejected"], strict=True)] == [True] * 5
