import random
from collections import Counter

import numpy as np
import pytest

from packhorse.formats.jobfile.hosted import lease_shape
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.schema.tree import from_data
from packhorse.model.decision import Outcome
from packhorse.model.event import Connected, Drain, NotFoundError, RefusedError, Scale
from packhorse.model.external import ReleaseLease, RenewLease
from packhorse.model.quantities import GIB
from packhorse.plugins import Policies
from packhorse.sim.invariants import placement
from tests.rigs.desk import Desk, key, machine


def lease(desk, name="f", cpu=1, memory="1Gi", resources=(), **more):
    document = {"name": name, "resources": {"cpu": cpu, "memory": memory, **dict(resources)}} | more
    return desk.ask(lease_shape(Policies()).read(from_data(document)))


def renew(desk, slot, idle=None):
    return desk.ask(RenewLease(slot.job, slot.id, idle))


def fill(desk, **how):
    slots = []
    with pytest.raises(RefusedError, match="gets no slot"):
        slots.extend(lease(desk, **how) for _ in range(10_000))
    return slots


def endings(desk):
    return [each.cause for each in desk.decisions if each.outcome is Outcome.RELEASED]


def test_a_lease_lasts_while_it_is_renewed_and_is_freed_when_it_is_not():
    desk = Desk(machine("a"))
    slot = lease(desk, ttl="10s")
    for _ in range(3):
        desk.wait(9)
        renew(desk, slot)
    desk.wait(10)
    assert (endings(desk), desk.job("f").assignments, desk.job("f").by_task) == (["lease_expired"], {}, {})
    assert desk.cell.columns.free[0].tolist() == desk.cell.columns.capacity[0].tolist()
    with pytest.raises(NotFoundError, match="expired"):
        renew(desk, slot)


def test_a_slot_is_recycled_however_often_it_is_renewed():
    desk = Desk(machine("a"), slot_life_s=25)
    slot = lease(desk, ttl="10s")
    for _ in range(4):
        desk.wait(6)
        renew(desk, slot)
    desk.wait(1)
    assert endings(desk) == ["recycled"]


def test_a_release_may_be_repeated_and_wakes_what_waits():
    desk = Desk(machine("a"))
    slot = lease(desk, cpu=4)
    desk.run("next", kind="batch")
    for _ in range(2):
        desk.ask(ReleaseLease(slot.job, slot.id))
    assert (endings(desk), desk.homes("next")) == (["released"], ["a"])


def test_no_agent_hears_of_a_slot():
    desk = Desk(machine("a"))
    lease(desk)
    desk.handle(Drain(["a"], True, None), Connected(machine("a")))
    assert not any(desired.run or desired.stop for _, desired in desk.sent)


def test_quota_counts_slots_as_they_come_and_go():
    desk = Desk(machine("a"))
    desk.namespace(quota={"batch": {"cpu": 3}})
    small, _ = lease(desk), lease(desk, cpu=2)
    with pytest.raises(RefusedError, match="over its namespace's batch quota"):
        lease(desk, "g")
    assert desk.decisions[-1].outcome is Outcome.REJECTED_QUOTA
    desk.ask(ReleaseLease(small.job, small.id))
    assert lease(desk, "g").machine == "a"


@pytest.mark.parametrize(("resource", "much"), [("network", "4Gbit"), ("disk", "40Gi")])
def test_load_is_levelled_on_network_and_disk_too(resource, much):
    desk = Desk(*(machine(name, 64, 64, network_bps=10**10, disk_bytes=100 * GIB) for name in "ab"))
    lease(desk, "hog", resources={resource: much}, constraints="machine == a")
    lease(desk, "busy", cpu=8, constraints="machine == b")
    assert (lease(desk, "hungry", resources={resource: much}).machine, lease(desk, "plain").machine) == ("b", "a")


@pytest.mark.parametrize(("apart", "names"), [("function", "ffff"), ("tenant", "fghi")])
def test_slots_keep_apart_even_where_the_load_would_not(apart, names):
    desk = Desk(machine("huge", 640, 640), *(machine(name) for name in "abc"))
    assert len({lease(desk, name, apart=apart).machine for name in names}) == 4


@pytest.mark.parametrize("priority", ["batch", "production"])
def test_idle_slots_oversubscribe_cpu_within_the_goal_and_never_memory(priority):
    desk = Desk(machine("a", 32, 1000), machine("b", 32, 20))
    there = Counter(each.machine for each in fill(desk, idle=True, priority=priority))
    assert (there["a"] > 3 * 32, there["b"]) == (True, 20)
    busy = np.random.default_rng(1).binomial(there["a"], 0.1, 200_000)
    assert (busy > 32).mean() < 0.001


def test_the_books_balance_through_any_mixture():
    desk, chance, slots = Desk(machine("a", 16, 64), machine("b", 16, 64)), random.Random(3), []
    for _ in range(300):
        if slots and chance.random() < 0.6:
            slot = slots.pop(chance.randrange(len(slots)))
            slots += [renew(desk, slot, chance.random() < 0.7)]
            if chance.random() < 0.6:
                desk.ask(ReleaseLease(slot.job, slots.pop().id))
        elif len(slots) < 12:
            priority, busy = chance.choice([100, 200]), chance.choice(["5%", "50%", "100%"])
            slots.append(lease(desk, f"f{priority}", priority=priority, busy=busy, idle=chance.random() < 0.5))
        for name in "ab":
            placement.check_machine(desk.cell, name)
    for slot in slots:
        desk.ask(ReleaseLease(slot.job, slot.id))
    assert desk.cell.columns.free[:2].tolist() == desk.cell.columns.capacity[:2].tolist()


def test_a_preemptor_starts_only_when_the_lease_is_over():
    desk = Desk(machine("a"))
    slot = lease(desk, cpu=4, ttl="100s")
    desk.run("web")
    desk.wait(95)
    assert (renew(desk, slot).stop, desk.live()[0].withheld) == ("preempted", True)
    desk.wait(5)
    assert (endings(desk), desk.live()[0].withheld) == (["preempted"], False)


def test_an_update_whose_surge_follows_a_slot_goes_through():
    desk = Desk(machine("a"))
    desk.run("web", resources={"cpu": 2})
    desk.obey()
    slot = lease(desk, cpu=2)
    desk.run("web", resources={"cpu": 2}, env={"V": "2"})
    desk.ask(ReleaseLease(slot.job, slot.id))
    desk.obey()
    assert [each.version for each in desk.live()] == [2]


def test_a_slot_never_preempts_and_is_lost_with_its_machine():
    desk = Desk(machine("a"))
    desk.run("low", priority=0, resources={"cpu": 2})
    assert len(fill(desk, priority=200, ttl="5m")) == 2
    desk.silent.add("a")
    desk.wait(62)
    assert endings(desk) == ["machine_lost"] * 2


def test_a_function_and_a_job_cannot_be_taken_for_each_other():
    desk = Desk(machine("a"))
    desk.run("job", kind="batch")
    lease(desk)
    for attempt in (
        lambda: lease(desk, "job"),
        lambda: desk.run("f", kind="batch"),
        lambda: desk.ask(Scale(key("f"), 2)),
    ):
        with pytest.raises(RefusedError, match=r"is a (job|function)"):
            attempt()


@pytest.mark.parametrize(
    "wrong", [{"ttl": "6m"}, {"command": "x"}, {"busy": "0%"}, {"purchase": "spot", "priority": 200}]
)
def test_a_bad_request_names_its_field(wrong):
    with pytest.raises(InvalidInputError) as caught:
        lease(Desk(), **wrong)
    assert caught.value.problems[0].field in wrong


def test_a_request_that_is_refused_changes_nothing_but_the_record():
    desk = Desk(machine("a"))
    lease(desk, priority=200)
    before = desk.job("f").job
    with pytest.raises(RefusedError, match="slots of another priority"):
        lease(desk, priority=0)
    for name in "fg":
        with pytest.raises(RefusedError, match="not enough CPU"):
            lease(desk, name, cpu=9, priority=200)
    assert [job.job for job in desk.cell.jobs.values()] == [before]
