import pytest

from packhorse.control.placement.verify import verify
from packhorse.model import event as events
from packhorse.model.plan import Placement, Plan
from tests.rigs.harness import Harness, key, machine

GOOD = Placement(0, "a", (0,), (20_000,))


def verdict(*placements, version=1):
    harness = Harness(machine("a", gpus=2), machine("b", gpus=2), machine("down", gpus=2))
    harness.handle(events.Disconnected("down"))
    harness.run(kind="batch", replicas=0, resources={"cpu": 2, "gpu": 0.6}, ports={"http": {}})
    harness.job().scheduling.waiting = dict.fromkeys(range(4))
    plan = Plan(job=key("web"), version=version, scheduler="test", policy="", placements=list(placements))
    return verify(harness.cell, plan)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ([Placement(1, "nowhere", (0,), (20_000,))], "no such machine"),
        ([Placement(1, "down", (0,), (20_000,))], "not ready"),
        ([Placement(0, "b", (0,), (20_000,))], "not waiting"),
        ([Placement(9, "b", (0,), (20_000,))], "not waiting"),
        ([Placement(n, "b", (n % 2,), (20_000 + n,)) for n in (1, 2, 3)], "room for 2 of these 3"),
        ([Placement(n, "b", (0,), (20_000 + n,)) for n in (1, 2)], "GPU 0 has no room"),
        ([Placement(1, "b", (-1,), (20_000,))], "GPU -1 has no room"),
        ([Placement(1, "b", (), (20_000,))], "1 different devices"),
        ([Placement(n, "b", (n - 1,), (20_000,)) for n in (1, 2)], "port 20000 is taken"),
        ([Placement(1, "b", (0,), (22,))], "cannot serve"),
    ],
)
def test_one_machines_placements_fail_together_and_spare_the_others(bad, reason):
    result = verdict(GOOD, *bad)
    assert result.accepted == [GOOD]
    assert [(each.placement, reason in each.reason) for each in result.conflicts] == [(each, True) for each in bad]


def test_a_plan_for_another_version_is_refused():
    assert verdict(GOOD, version=2).accepted == []


@pytest.mark.parametrize(
    ("placement", "reason"),
    [
        (Placement(0, "a", victims=(1,), awaits=(1,)), None),
        (Placement(0, "a"), "not enough CPU"),
        (Placement(0, "a", awaits=(1,)), "not leaving"),
        (Placement(0, "a", victims=(99,)), "has ended"),
        (Placement(0, "a", victims=(1, 1)), "already leaving"),
        (Placement(0, "a", victims=(2,)), "do not allow"),
        (Placement(0, "a", victims=(3,)), "whole or not at all"),
        (Placement(0, "b", victims=(1,)), "not on the machine"),
    ],
)
def test_victims_are_checked_like_everything_else(placement, reason):
    harness, one = Harness(machine("a"), machine("b", cpu=1)), {"kind": "batch", "resources": {"cpu": 1}}
    harness.run("low", priority=0, constraints="machine == a", **one)
    harness.run("equal", **one | {"constraints": "machine == a"})
    harness.run("gang", priority=0, replicas=3, gang=True, **one)
    harness.run(replicas=0, **one)
    harness.job().scheduling.waiting = {0: None}
    result = verify(harness.cell, Plan(job=key("web"), version=1, scheduler="test", policy="", placements=[placement]))
    assert [reason in each.reason for each in result.conflicts] == [True] * bool(reason)


def test_part_of_a_gang_is_refused():
    harness = Harness(machine("a"))
    harness.run(kind="batch", gang=True, replicas=3, resources={"cpu": 2})
    for tasks in (2, 3):
        plan = Plan(
            job=key("web"), version=1, scheduler="", policy="", placements=[Placement(n, "a") for n in range(tasks)]
        )
        assert verify(harness.cell, plan).accepted == []
