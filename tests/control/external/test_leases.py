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
from tests.rigs.harness import Harness, key, machine


def lease(harness, name="f", cpu=1, memory="1Gi", resources=(), **more):
    document = {"name": name, "resources": {"cpu": cpu, "memory": memory, **dict(resources)}} | more
    return harness.ask(lease_shape(Policies()).read(from_data(document)))


def renew(harness, slot, idle=None):
    return harness.ask(RenewLease(slot.job, slot.id, idle))


def fill(harness, **how):
    slots = []
    with pytest.raises(RefusedError, match="gets no slot"):
        slots.extend(lease(harness, **how) for _ in range(10_000))
    return slots


def endings(harness):
    return [each.cause for each in harness.decisions if each.outcome is Outcome.RELEASED]


def test_a_lease_lasts_while_it_is_renewed_and_is_freed_when_it_is_not():
    harness = Harness(machine("a"))
    slot = lease(harness, ttl="10s")
    for _ in range(3):
        harness.wait(9)
        renew(harness, slot)
    harness.wait(10)
    assert (endings(harness), harness.job("f").assignments, harness.job("f").by_task) == (["lease_expired"], {}, {})
    assert harness.cell.columns.free[0].tolist() == harness.cell.columns.capacity[0].tolist()
    with pytest.raises(NotFoundError, match="expired"):
        renew(harness, slot)


def test_a_slot_is_recycled_however_often_it_is_renewed():
    harness = Harness(machine("a"), slot_life_s=25)
    slot = lease(harness, ttl="10s")
    for _ in range(4):
        harness.wait(6)
        renew(harness, slot)
    harness.wait(1)
    assert endings(harness) == ["recycled"]


def test_a_release_may_be_repeated_and_wakes_what_waits():
    harness = Harness(machine("a"))
    slot = lease(harness, cpu=4)
    harness.run("next", kind="batch")
    for _ in range(2):
        harness.ask(ReleaseLease(slot.job, slot.id))
    assert (endings(harness), harness.homes("next")) == (["released"], ["a"])


def test_no_agent_hears_of_a_slot():
    harness = Harness(machine("a"))
    lease(harness)
    harness.handle(Drain(["a"], True, None), Connected(machine("a")))
    assert not any(desired.run or desired.stop for _, desired in harness.sent)


def test_quota_counts_slots_as_they_come_and_go():
    harness = Harness(machine("a"))
    harness.namespace(quota={"batch": {"cpu": 3}})
    small, _ = lease(harness), lease(harness, cpu=2)
    with pytest.raises(RefusedError, match="over its namespace's batch quota"):
        lease(harness, "g")
    assert harness.decisions[-1].outcome is Outcome.REJECTED_QUOTA
    harness.ask(ReleaseLease(small.job, small.id))
    assert lease(harness, "g").machine == "a"


@pytest.mark.parametrize(("resource", "much"), [("network", "4Gbit"), ("disk", "40Gi")])
def test_load_is_levelled_on_network_and_disk_too(resource, much):
    harness = Harness(*(machine(name, 64, 64, network_bps=10**10, disk_bytes=100 * GIB) for name in "ab"))
    lease(harness, "hog", resources={resource: much}, constraints="machine == a")
    lease(harness, "busy", cpu=8, constraints="machine == b")
    assert (lease(harness, "hungry", resources={resource: much}).machine, lease(harness, "plain").machine) == ("b", "a")


@pytest.mark.parametrize(("apart", "names"), [("function", "ffff"), ("tenant", "fghi")])
def test_slots_keep_apart_even_where_the_load_would_not(apart, names):
    harness = Harness(machine("huge", 640, 640), *(machine(name) for name in "abc"))
    assert len({lease(harness, name, apart=apart).machine for name in names}) == 4


@pytest.mark.parametrize("priority", ["batch", "production"])
def test_idle_slots_oversubscribe_cpu_within_the_goal_and_never_memory(priority):
    harness = Harness(machine("a", 32, 1000), machine("b", 32, 20))
    there = Counter(each.machine for each in fill(harness, idle=True, priority=priority))
    assert (there["a"] > 3 * 32, there["b"]) == (True, 20)
    busy = np.random.default_rng(1).binomial(there["a"], 0.1, 200_000)
    assert (busy > 32).mean() < 0.001


def test_the_accounting_stays_right_through_any_mixture_of_requests():
    harness, chance, slots = Harness(machine("a", 16, 64), machine("b", 16, 64)), random.Random(3), []
    for _ in range(300):
        if slots and chance.random() < 0.6:
            slot = slots.pop(chance.randrange(len(slots)))
            slots += [renew(harness, slot, chance.random() < 0.7)]
            if chance.random() < 0.6:
                harness.ask(ReleaseLease(slot.job, slots.pop().id))
        elif len(slots) < 12:
            priority, busy = chance.choice([100, 200]), chance.choice(["5%", "50%", "100%"])
            slots.append(lease(harness, f"f{priority}", priority=priority, busy=busy, idle=chance.random() < 0.5))
        for name in "ab":
            placement.check_machine(harness.cell, name)
    for slot in slots:
        harness.ask(ReleaseLease(slot.job, slot.id))
    assert harness.cell.columns.free[:2].tolist() == harness.cell.columns.capacity[:2].tolist()


def test_a_preemptor_starts_only_when_the_lease_is_over():
    harness = Harness(machine("a"))
    slot = lease(harness, cpu=4, ttl="100s")
    harness.run("web")
    harness.wait(95)
    assert (renew(harness, slot).stop, harness.live()[0].withheld) == ("preempted", True)
    harness.wait(5)
    assert (endings(harness), harness.live()[0].withheld) == (["preempted"], False)


def test_an_update_whose_surge_follows_a_slot_goes_through():
    harness = Harness(machine("a"))
    harness.run("web", resources={"cpu": 2})
    harness.obey()
    slot = lease(harness, cpu=2)
    harness.run("web", resources={"cpu": 2}, env={"V": "2"})
    harness.ask(ReleaseLease(slot.job, slot.id))
    harness.obey()
    assert [each.version for each in harness.live()] == [2]


def test_a_slot_never_preempts_and_is_lost_with_its_machine():
    harness = Harness(machine("a"))
    harness.run("low", priority=0, resources={"cpu": 2})
    assert len(fill(harness, priority=200, ttl="5m")) == 2
    harness.silent.add("a")
    harness.wait(62)
    assert endings(harness) == ["machine_lost"] * 2


def test_a_function_and_a_job_cannot_be_taken_for_each_other():
    harness = Harness(machine("a"))
    harness.run("job", kind="batch")
    lease(harness)
    for attempt in (
        lambda: lease(harness, "job"),
        lambda: harness.run("f", kind="batch"),
        lambda: harness.ask(Scale(key("f"), 2)),
    ):
        with pytest.raises(RefusedError, match=r"is a (job|function)"):
            attempt()


@pytest.mark.parametrize(
    "wrong", [{"ttl": "6m"}, {"command": "x"}, {"busy": "0%"}, {"purchase": "spot", "priority": 200}]
)
def test_a_bad_request_names_its_field(wrong):
    with pytest.raises(InvalidInputError) as caught:
        lease(Harness(), **wrong)
    assert caught.value.problems[0].field in wrong


def test_a_request_that_is_refused_changes_nothing_but_the_record():
    harness = Harness(machine("a"))
    lease(harness, priority=200)
    before = harness.job("f").job
    with pytest.raises(RefusedError, match="slots of another priority"):
        lease(harness, priority=0)
    for name in "fg":
        with pytest.raises(RefusedError, match="not enough CPU"):
            lease(harness, name, cpu=9, priority=200)
    assert [job.job for job in harness.cell.jobs.values()] == [before]
