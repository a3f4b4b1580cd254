"""A task within its memory request is safe."""

import pytest

from tests.rigs.scenario import hosts, lives, play, service, starts, use

ONE = hosts("a", memory="8Gi")
SOON = {"observe": {"history": "10m"}}
TIED = [{"stateful": True}, {"volumes": {"data": "data"}}, {"at_most_once": True}]


def killed(result):
    return [job for job, end in lives(result, "job", "end") if end]


@pytest.mark.parametrize("tie", TIED, ids=lambda tie: next(iter(tie)))
@pytest.mark.parametrize("priority", [100, 200])
def test_two_tasks_that_cannot_move_never_share_memory_that_both_may_need(tie, priority):
    fields = {"memory": "6Gi", "priority": priority} | tie | SOON
    steps = service("db1", uses={"memory": "500Mi"}, **fields), service("db2", "2h", uses={"memory": "5Gi"}, **fields)
    result = play(*steps, use("3h", "db1", memory="5Gi"), machines=ONE, until="4h")
    assert (killed(result), starts(result, "db2")) == ([], [])


def test_the_task_that_can_move_is_evicted_when_memory_runs_out():
    quiet = service("web", memory="6Gi", uses={"memory": "500Mi"}, priority=250, **SOON)
    database = service("db", "2h", memory="6Gi", uses={"memory": "5Gi"}, stateful=True)
    result = play(quiet, database, use("3h", "web", memory="5Gi"), machines=ONE, until="4h")
    assert (set(killed(result)), starts(result, "db")) == ({"web"}, [7200])


def test_work_that_borrows_a_databases_memory_goes_first_whatever_its_priority():
    database = service("db", memory="6Gi", uses={"memory": "500Mi"}, stateful=True, priority=100)
    borrower = service("web", "1h", memory="5Gi", priority=105)
    result = play(database, borrower, use("2h", "db", memory="5Gi"), machines=ONE, until="3h")
    assert (starts(result, "web")[0], set(killed(result))) == (3600, {"web"})


def test_measured_work_that_shares_memory_goes_before_declared_work_of_a_lower_priority():
    declared = service("plain", memory="2Gi", uses={"memory": "1900Mi"}, sizing="declared", priority=200)
    measured = service("web", memory="7Gi", uses={"memory": "500Mi"}, priority=250, **SOON)
    result = play(measured, declared | {"at": "1h"}, use("2h", "web", memory="6500Mi"), machines=ONE, until="3h")
    assert (starts(result, "plain"), set(killed(result))) == ([3600], {"web"})


def test_priority_decides_between_a_measured_job_and_one_that_has_no_history_yet():
    new = service("new", "110m", memory="2Gi", uses={"memory": "1900Mi"}, priority=200)
    measured = service("web", memory="7Gi", uses={"memory": "500Mi"}, priority=250, **SOON)
    result = play(measured, new, use("2h", "web", memory="6500Mi"), machines=ONE, until="130m")
    assert (starts(result, "new")[0], set(killed(result))) == (6600, {"new"})


def test_a_running_job_that_turns_to_declared_sizing_is_spared_from_then_on():
    fields = {"memory": "2Gi", "uses": {"memory": "1900Mi"}, "priority": 200}
    measured = service("web", memory="7Gi", uses={"memory": "500Mi"}, priority=250, **SOON)
    turns = service("plain", "100m", **fields), service("plain", "110m", sizing="declared", **fields)
    result = play(measured, *turns, use("2h", "web", memory="6500Mi"), machines=ONE, until="130m")
    assert (starts(result, "plain"), set(killed(result))) == ([6000], {"web"})
