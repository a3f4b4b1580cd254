"""Room that a task gives up for its own update, restart or move is held for it."""

import pytest

from tests.rigs.scenario import batch, budget, hosts, lives, play, run, starts

SLOW_TO_STOP = {"shutdown": "20s"}
BIG = {"resources": {"cpu": 3}}


def rival(at="1m", **fields):
    return run(at, name="rival", **BIG | fields)


@pytest.mark.parametrize(
    "fields",
    [{"volumes": {"data": "data"}}, {"at_most_once": True}, {}, {"kind": "system"}, {"kind": "batch"}, {"gang": True}],
    ids=lambda fields: "".join(map(str, fields)) or "plain",
)
@pytest.mark.parametrize("rivals_fields", [{}, {"priority": 290, "namespace": "other"}])
def test_a_task_keeps_its_room_through_its_own_update(fields, rivals_fields):
    fields = BIG | {"priority": 200} | fields
    filler = batch("filler", cpu=0.5, priority=0)  # with something to preempt, the rival looks at room that is leaving
    steps = run(behave=SLOW_TO_STOP, **fields), filler, rival(**rivals_fields), run("2m", command="v2", **fields)
    result = play(*steps, machines=hosts("a"))
    assert (lives(result, "version", "started", job="web"), starts(result, "rival")) == ([(1, 0), (2, 140)], [])


def test_a_larger_version_also_keeps_the_free_room_that_it_needs():
    fields = {"volumes": {"data": "data"}}
    steps = run(behave=SLOW_TO_STOP, **BIG, **fields), run("2m", resources={"cpu": 4}, **fields)
    result = play(*steps, rival("125s", resources={"cpu": 1}), machines=hosts("a"))
    assert (starts(result, "web"), starts(result, "rival")) == ([0, 140], [])


def test_a_task_that_must_stop_before_it_moves_has_its_new_place_first():
    steps = run(behave=SLOW_TO_STOP, at_most_once=True, **BIG), {"at": "1m", "drain": "a"}, rival("65s", priority=290)
    result = play(*steps)
    assert (lives(result, "machine", "started", job="web"), starts(result, "rival")) == ([("a", 0), ("b", 80)], [])


@pytest.mark.parametrize("overtaker", [[], [batch("small", "30s", cpu=0.1, runtime="1s", max_runtime="1m")]])
def test_a_gang_keeps_its_machines_while_it_starts_again(overtaker):
    gang = batch("train", replicas=2, cpu=3, gang=True, retries=1, runtime="5m", behave=SLOW_TO_STOP)
    crash = [
        {"at": at, "job": "train", "behave": {"fails_on": machines}} for at, machines in (("1m", "a"), ("61s", []))
    ]
    result = play(gang, batch("rival", "10s", cpu=3, runtime="1h", priority=105), *overtaker, *crash)
    assert (starts(result, "train"), starts(result, "rival")) == ([0, 0, 80.5, 80.5], [380.5])


def test_a_higher_priority_may_still_preempt_a_task_that_is_being_updated():
    fields = BIG | {"priority": 100}
    steps = run(behave=SLOW_TO_STOP, **fields), run("1m", command="v2", **fields), rival("65s")
    result = play(*steps, machines=hosts("a"), namespaces=[budget(100)])
    assert (starts(result, "web"), starts(result, "rival")) == ([0], [80])


def test_room_is_not_held_behind_a_task_that_cannot_be_killed():
    fields = {"at_most_once": True}
    result = play(run(behave={"shutdown": "never"}, **fields), run("1m", command="v2", **fields), until="5m")
    assert starts(result, "web") == [0]
    assert [each["outcome"] for each in result["decisions"]] == ["placed", "placed", "released"]


def test_an_offer_of_the_rest_of_its_machine_does_not_keep_a_task_from_its_own_room():
    fields = BIG | {"priority": 100, "volumes": {"data": "data"}, "health": {"command": "ok"}}
    slow = {"at": "1m", "framework": "offers", "lag": "4s"}, batch("theirs", "1m", cpu=0.5, scheduler="offers")
    result = play(
        run(behave={"healthy": False}, **fields), *slow, run("66s", command="v2", **fields), machines=hosts("a")
    )
    assert lives(result, "version", "started", job="web") == [(1, 0), (2, 66)]
