import pytest

from packhorse.model.decision import Outcome
from packhorse.model.event import RefusedError
from packhorse.model.external import AskForWork, Propose
from packhorse.model.plan import Placement, Plan
from tests.rigs.harness import Harness, key, machine


def propose(harness, name, *places, by="mine", version=1, victims=(), **how):
    placements = [Placement(task, where, victims=victims) for task, where in enumerate(places)]
    plan = Plan(job=key(name), version=version, scheduler=by, policy="custom", placements=placements)
    return harness.ask(Propose(plan, **how))


def reasons(verdict):
    return {each.placement.task: each.reason for each in verdict.conflicts}


@pytest.fixture
def harness():
    harness = Harness(machine("a"), machine("b"))
    harness.run("pair", kind="batch", replicas=2, resources={"cpu": 3}, scheduler="mine")
    return harness


def test_a_job_waits_for_its_own_scheduler_and_says_so(harness):
    assert harness.homes("pair") == []
    assert "mine" in harness.view("pair").task(0).reason
    assert [(each.job, each.tasks) for each in harness.ask(AskForWork("mine", "1"))] == [(key("pair"), [0, 1])]
    assert harness.ask(AskForWork("other", "1")) == []


def test_an_old_revision_is_no_conflict(harness):
    harness.run("small", resources={"cpu": 0.5})
    assert reasons(propose(harness, "pair", "a", "b", revision=1)) == {}
    assert {each.scheduler for each in harness.decisions if each.job == key("pair") and each.machine} == {"mine"}


@pytest.mark.parametrize(("whole", "homes"), [(False, ["a"]), (True, [])])
def test_a_plan_is_incremental_or_all_or_nothing(harness, whole, homes):
    harness.run("rival", resources={"cpu": 2}, constraints="machine == b")
    refused = reasons(propose(harness, "pair", "a", "b", all_or_nothing=whole))
    assert "not enough CPU" in refused[1]
    assert (harness.homes("pair"), 0 in refused) == (homes, whole)


def test_a_task_is_placed_once(harness):
    propose(harness, "pair", "a")
    assert reasons(propose(harness, "pair", "b")) == {0: "task 0 is not waiting for a place"}


def test_another_schedulers_job_is_refused(harness):
    with pytest.raises(RefusedError, match="placed by the scheduler mine"):
        propose(harness, "pair", "a", by="thief")


def test_a_plan_cannot_bypass_priority_budget_or_quota(harness):
    harness.namespace("team", preemption_budget="0%", quota={"batch": {"cpu": 3}})
    harness.run("equal", kind="batch", resources={"cpu": 4}, constraints="machine == a")
    harness.run("lower", namespace="team", kind="batch", priority=0, resources={"cpu": 4})
    for name in ("equal", "team/lower"):
        (victim,) = harness.live(name)
        assert "do not allow" in reasons(propose(harness, "pair", victim.machine, victims=(victim.id,)))[0]
    for name in ("first", "second"):
        harness.run(name, namespace="team", kind="batch", resources={"cpu": 3}, over_quota="queue", scheduler="mine")
    assert "may start now" in reasons(propose(harness, "team/second", "a"))[0]
    assert not any(each.outcome is Outcome.PREEMPTED for each in harness.decisions)


def test_replicas_share_the_queue_and_take_over_from_a_silent_replica():
    harness = Harness(machine("a"))
    for number in range(12):
        harness.run(f"j{number}", resources={"cpu": f"{100 + number}m"}, scheduler="mine")
    harness.ask(AskForWork("mine", "2"))
    first, second = ({each.job for each in harness.ask(AskForWork("mine", name))} for name in "12")
    assert (bool(first), bool(second), first & second, len(first | second)) == (True, True, set(), 12)
    harness.wait(6)
    assert len(harness.ask(AskForWork("mine", "1"))) == 12


def test_a_declined_job_shows_the_reason_and_comes_up_again(harness):
    harness.ask(AskForWork("mine", "1"))
    propose(harness, "pair", declined="it is too early")
    assert "it is too early" in harness.view("pair").task(0).reason
    asked = []
    for _ in range(11):
        asked.append(bool(harness.ask(AskForWork("mine", "1"))))
        harness.wait(1)
    assert (asked[0], asked[-1]) == (False, True)


def test_a_task_cannot_start_in_the_room_of_a_later_placements_victim():
    harness = Harness(machine("a"))
    harness.run("low", kind="batch", priority=0, resources={"cpu": 4})
    harness.run("pair", kind="batch", replicas=2, resources={"cpu": 2}, scheduler="mine")
    victims = (harness.live("low")[0].id,)

    def verdict(first, second):
        placements = [Placement(0, "a", victims=first), Placement(1, "a", victims=second)]
        return harness.ask(
            Propose(Plan(job=key("pair"), version=1, scheduler="mine", policy="", placements=placements))
        )

    assert "name them earlier" in reasons(verdict((), victims))[0]
    assert [each.awaits for each in verdict(victims, ()).accepted] == [victims, victims]
