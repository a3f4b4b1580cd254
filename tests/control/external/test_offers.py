import itertools

import pytest

from packhorse.control.external.offers import LASTS_S
from packhorse.model.event import Connected, NotFoundError
from packhorse.model.external import Accept, AskForOffers, Decline, Register
from packhorse.model.offer import OfferedRoom
from packhorse.model.quantities import GIB
from tests.rigs.harness import Harness, job_spec, machine

TASKS = {"a": {"cpu": 1, "memory": "4Gi"}, "b": {"cpu": 3, "memory": "1Gi"}}


def task(framework, name="task", **more):
    return job_spec(name, kind="batch", resources=TASKS[framework], scheduler=framework, **more)


def offers(harness, framework):
    return harness.ask(AskForOffers(framework))[0]


def wait(harness, seconds, framework="a"):
    for _ in range(seconds):
        offers(harness, framework)
        harness.wait(1)


@pytest.fixture
def harness():
    harness = Harness(machine("m", 4, 16))
    harness.ask(Register("a", task("a")))
    return harness


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_greedy_frameworks_end_with_three_and_two_tasks(order):
    """The example of Ghodsi et al., Dominant Resource Fairness (2011)."""
    harness, started, numbers = Harness(), dict.fromkeys(order, 0), itertools.count()
    for name in order:
        harness.ask(Register(name, task(name)))
    harness.handle(Connected(machine("m", 9, 18)))
    for name in order * 10:
        for offer in offers(harness, name):
            most = offer.room.holds(OfferedRoom.of(task(name).resources), 100)
            ((_, verdict),) = harness.ask(Accept(name, offer.id, [task(name, f"j{next(numbers)}", replicas=most)]))
            started[name] += len(verdict.accepted)
    assert started == {"a": 3, "b": 2}


def test_tasks_take_no_more_than_was_offered_and_the_rest_wait(harness):
    (offer,) = offers(harness, "a")
    harness.ask(Accept("a", offer.id, [task("a", replicas=6)]))
    assert (len(harness.homes("task")), len(harness.job("task").scheduling.waiting)) == (4, 2)
    assert {(each.scheduler, each.policy) for each in harness.decisions if each.machine} == {("a", "offer@1")}


def test_a_stuck_framework_cannot_hoard(harness):
    (offer,) = offers(harness, "a")
    harness.run("equal", kind="batch")
    assert (harness.homes("equal"), "offer" in harness.view("equal").task(0).reason) == ([], True)
    wait(harness, int(LASTS_S))
    assert (harness.homes("equal"), offers(harness, "a")) == (["m"], [])
    with pytest.raises(NotFoundError, match="not open"):
        harness.ask(Accept("a", offer.id, [task("a")]))
    assert len(harness.cell.jobs) == 1


def test_an_offer_is_rescinded_for_higher_priority(harness):
    (before,) = offers(harness, "a")
    harness.run("urgent", resources={"cpu": 2})
    (after,) = offers(harness, "a")
    assert (harness.homes("urgent"), after.id != before.id, after.room.cpu_milli) == (["m"], True, 2000)


def test_a_declined_machine_is_not_offered_until_the_time_is_up(harness):
    harness.ask(Decline("a", offers(harness, "a")[0].id, 20))
    wait(harness, 19)
    assert offers(harness, "a") == []
    wait(harness, 2)
    assert len(offers(harness, "a")) == 1


def test_a_filter_lets_through_what_is_large_enough(harness):
    harness.ask(
        Decline("a", offers(harness, "a")[0].id, 600, everywhere=True, unless=OfferedRoom(memory_bytes=32 * GIB))
    )
    harness.handle(Connected(machine("small", 4, 16)), Connected(machine("large", 4, 64)))
    wait(harness, 1)
    assert [each.machine for each in offers(harness, "a")] == ["large"]
