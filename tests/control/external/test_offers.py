import itertools

import pytest

from packhorse.control.external.offers import LASTS_S
from packhorse.model.event import Connected, NotFoundError
from packhorse.model.external import Accept, AskForOffers, Decline, Register
from packhorse.model.offer import OfferedRoom
from packhorse.model.quantities import GIB
from tests.rigs.desk import Desk, job_spec, machine

TASKS = {"a": {"cpu": 1, "memory": "4Gi"}, "b": {"cpu": 3, "memory": "1Gi"}}


def task(framework, name="task", **more):
    return job_spec(name, kind="batch", resources=TASKS[framework], scheduler=framework, **more)


def offers(desk, framework):
    return desk.ask(AskForOffers(framework))[0]


def wait(desk, seconds, framework="a"):
    for _ in range(seconds):
        offers(desk, framework)
        desk.wait(1)


@pytest.fixture
def desk():
    desk = Desk(machine("m", 4, 16))
    desk.ask(Register("a", task("a")))
    return desk


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_greedy_frameworks_end_with_three_and_two_tasks(order):
    """The example of Ghodsi et al., Dominant Resource Fairness (2011)."""
    desk, started, numbers = Desk(), dict.fromkeys(order, 0), itertools.count()
    for name in order:
        desk.ask(Register(name, task(name)))
    desk.handle(Connected(machine("m", 9, 18)))
    for name in order * 10:
        for offer in offers(desk, name):
            most = offer.room.holds(OfferedRoom.of(task(name).resources), 100)
            ((_, verdict),) = desk.ask(Accept(name, offer.id, [task(name, f"j{next(numbers)}", replicas=most)]))
            started[name] += len(verdict.accepted)
    assert started == {"a": 3, "b": 2}


def test_tasks_take_no_more_than_was_offered_and_the_rest_wait(desk):
    (offer,) = offers(desk, "a")
    desk.ask(Accept("a", offer.id, [task("a", replicas=6)]))
    assert (len(desk.homes("task")), len(desk.job("task").waiting)) == (4, 2)
    assert {(each.scheduler, each.policy) for each in desk.decisions if each.machine} == {("a", "offer@1")}


def test_a_stuck_framework_cannot_hoard(desk):
    (offer,) = offers(desk, "a")
    desk.run("equal", kind="batch")
    assert (desk.homes("equal"), "offer" in desk.view("equal").task(0).reason) == ([], True)
    wait(desk, int(LASTS_S))
    assert (desk.homes("equal"), offers(desk, "a")) == (["m"], [])
    with pytest.raises(NotFoundError, match="not open"):
        desk.ask(Accept("a", offer.id, [task("a")]))
    assert len(desk.cell.jobs) == 1


def test_an_offer_is_rescinded_for_higher_priority(desk):
    (before,) = offers(desk, "a")
    desk.run("urgent", resources={"cpu": 2})
    (after,) = offers(desk, "a")
    assert (desk.homes("urgent"), after.id != before.id, after.room.cpu_milli) == (["m"], True, 2000)


def test_a_declined_machine_is_not_offered_until_the_time_is_up(desk):
    desk.ask(Decline("a", offers(desk, "a")[0].id, 20))
    wait(desk, 19)
    assert offers(desk, "a") == []
    wait(desk, 2)
    assert len(offers(desk, "a")) == 1


def test_a_filter_lets_through_what_is_large_enough(desk):
    desk.ask(Decline("a", offers(desk, "a")[0].id, 600, everywhere=True, unless=OfferedRoom(memory_bytes=32 * GIB)))
    desk.handle(Connected(machine("small", 4, 16)), Connected(machine("large", 4, 64)))
    wait(desk, 1)
    assert [each.machine for each in offers(desk, "a")] == ["large"]
