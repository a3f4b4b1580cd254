from collections import Counter

import pytest

from packhorse.model import event as events
from tests.rigs.harness import Harness, job_spec, key, machine


def counts(harness, by=lambda name: name):
    return sorted(Counter(map(by, harness.homes())).values(), reverse=True)


def zoned(*names, **facts):
    return [machine(name, zone=name[0], **facts) for name in names]


@pytest.mark.parametrize(("replicas", "expected"), [(3, [1, 1, 1]), (5, [2, 2, 1]), (7, [3, 2, 2])])
def test_replicas_share_machines_only_when_they_must_and_then_evenly(replicas, expected):
    harness = Harness(machine("a", cpu=64), machine("b"), machine("c"), machine("too-small", cpu=0.01))
    harness.run(replicas=replicas)
    assert counts(harness) == expected


def test_with_enough_machines_but_no_room_the_replica_waits_and_prefer_is_offered():
    harness = Harness(machine("a"), machine("b"))
    harness.run("hog", resources={"cpu": 4}, constraints="machine == b")
    harness.run(replicas=2)
    assert (harness.homes(), "host: prefer" in harness.view().task(1).reason) == (["a"], True)
    first = harness.live()[0]
    harness.run(replicas=2, spread={"host": "prefer"})
    assert (harness.homes(), harness.live()[0]) == (["a", "a"], first)


def test_an_update_ends_with_the_spread_it_began_with():
    harness = Harness(*zoned("a1", "a2", "b1"))
    harness.run(replicas=5)
    harness.obey()
    harness.run(replicas=5, command="new")
    harness.obey()
    assert (counts(harness), {each.version for each in harness.live()}) == ([2, 2, 1], {2})


def test_a_second_zone_is_used_even_against_a_preference_and_waited_for_if_full():
    harness = Harness(*zoned("a1", "a2", "a3", "b1"))
    harness.run(replicas=3, preferences="zone == a", resources={"cpu": 3})
    assert counts(harness, lambda name: name[0]) == [2, 1]
    harness.handle(*map(events.Connected, zoned("a4")))
    harness.run("more", replicas=2, resources={"cpu": 2})
    assert (len(harness.homes("more")), "with spread: {zone: prefer}" in harness.view("more").advice(1)) == (1, True)


def test_counts_are_even_over_zones_then_racks_then_power():
    names = [zone + rack + power for zone in "ab" for rack in "12" for power in "xyz"]
    harness = Harness(*(machine(name, zone=name[0], rack=name[:2], labels={"power": name[2]}) for name in names))
    harness.run(replicas=6)
    assert [counts(harness, by) for by in (lambda n: n[0], lambda n: n[:2], lambda n: n[2])] == [
        [3, 3],
        [2, 2, 1, 1],
        [2, 2, 2],
    ]


def test_max_skew_is_hard_for_any_label():
    harness = Harness(
        machine("big", labels={"row": "1"}), machine("small", cpu=1, labels={"row": "2"}), machine("no-row")
    )
    harness.run(kind="batch", replicas=6, resources={"cpu": 1}, spread={"max_skew": {"row": 2}})
    assert Counter(harness.homes()) == {"big": 3, "small": 1}


def test_max_per_machine():
    harness = Harness(machine("a"), machine("b"))
    harness.run(kind="batch", replicas=5, max_per_machine=2)
    assert counts(harness) == [2, 2]


def racks(**sizes):
    return [machine(f"{rack}{n}", gpus=1, rack=rack, zone=rack) for rack, size in sizes.items() for n in range(size)]


@pytest.mark.parametrize("kind", ["service", "batch"])
@pytest.mark.parametrize(("replicas", "expected"), [(4, [4]), (7, [4, 3]), (8, [4, 3, 1])])
def test_gpu_tasks_use_as_few_racks_as_can_hold_them(kind, replicas, expected):
    harness = Harness(*racks(a=1, b=2, c=4, d=3))
    harness.run(kind=kind, replicas=replicas, resources={"gpu": 1})
    assert counts(harness, lambda name: name[0]) == expected


def test_a_hard_together_places_all_in_one_domain_or_none():
    harness = Harness(*racks(a=2, b=2))
    harness.run(kind="batch", replicas=3, resources={"gpu": 1}, together="require")
    assert (harness.homes(), harness.view().advice(0)) == (
        [],
        "It would fit with together: {within: rack, mode: prefer}.",
    )
    harness.handle(events.Connected(machine("b9", gpus=1, rack="b", zone="b")))
    assert sorted(harness.homes()) == ["b0", "b1", "b9"]


def test_a_hard_together_notices_room_freed_on_one_machine_of_the_domain():
    harness = Harness(*racks(a=2))
    harness.run("first", kind="batch", resources={"gpu": 1})
    harness.run(kind="batch", replicas=2, resources={"gpu": 1}, together="require")
    harness.finish(*harness.live("first"))
    assert len(harness.homes()) == 2


@pytest.mark.parametrize("mode", ["require", "prefer"])
@pytest.mark.parametrize("upheaval", ["update", "drain", "loss"])
def test_a_gpu_job_moves_as_one_to_a_rack_that_holds_it(mode, upheaval):
    harness = Harness(*racks(a=4))
    harness.run(replicas=4, resources={"gpu": 1}, together=mode)
    harness.obey()
    harness.handle(*map(events.Connected, racks(b=1, c=4)))
    if upheaval == "update":
        harness.run(replicas=4, resources={"gpu": 1}, together=mode, command="new")
    elif upheaval == "drain":
        harness.handle(events.Drain(harness.homes()))
    else:
        harness.silent = set(harness.homes())
        harness.wait(60)
    harness.obey()
    assert sorted(harness.homes()) == ["c0", "c1", "c2", "c3"]


def test_a_hard_together_updates_in_place_when_no_other_rack_would_do():
    harness = Harness(*racks(a=3, b=1))
    for command in ("old", "new"):
        harness.run(replicas=3, resources={"gpu": 1}, together="require", command=command)
        harness.obey()
    assert sorted((each.machine, each.version) for each in harness.live()) == [("a0", 2), ("a1", 2), ("a2", 2)]


def test_racks_of_one_name_in_two_zones_are_two_racks():
    harness = Harness(*(machine(zone + rack + n, zone=zone, rack=rack) for zone in "ab" for rack in "12" for n in "xy"))
    harness.run(replicas=4)
    assert counts(harness, lambda name: name[:2]) == [1, 1, 1, 1]


def test_scaling_down_drops_an_unreachable_task_before_a_healthy_one():
    harness = Harness(*zoned("a1", "b1", "c1"))
    harness.run(replicas=3)
    harness.obey()
    harness.handle(events.Disconnected(harness.homes()[0]), events.Scale(key("web"), 1))
    assert [each.task for each in harness.live() if each.active] == [1]


def test_scaling_down_keeps_max_skew_and_the_fullest_rack():
    harness = Harness(*zoned("a1", "a2", "a3", "a4", "b1"))
    harness.run(replicas=8, spread={"host": "prefer", "max_skew": {"zone": 1}})
    harness.handle(events.Scale(key("web"), 4))
    assert counts(harness, lambda name: name[0]) == [2, 2]
    harness = Harness(*racks(a=2))
    harness.run(replicas=5, resources={"gpu": 1})
    harness.handle(*map(events.Connected, racks(b=3)))
    harness.handle(events.Scale(key("web"), 3))
    assert sorted(harness.homes()) == ["b0", "b1", "b2"]


def test_the_defaults_depend_on_the_job():
    def modes(**fields):
        spec = job_spec(**fields)
        return spec.spread.host, spec.spread.zone, spec.spread.rack, spec.together.mode

    assert modes() == ("require", "require", "prefer", "off")
    assert modes(kind="batch") == ("off", "off", "off", "off")
    assert modes(resources={"gpu": 1}) == ("require", "off", "off", "prefer")
    assert modes(resources={"gpu": 1}, spread={"zone": "prefer"}) == ("require", "prefer", "prefer", "off")


def test_scaling_down_keeps_the_best_spread_and_scaling_up_fills_the_gaps():
    harness = Harness(*zoned("a1", "a2"))
    harness.run(replicas=3)
    harness.handle(*map(events.Connected, zoned("b1")), events.Scale(key("web"), 4))
    harness.obey()
    before = harness.live()
    harness.handle(events.Scale(key("web"), 2))
    harness.obey()
    assert harness.live() == [before[0], before[3]]
    harness.handle(events.Scale(key("web"), 3))
    assert list(harness.view().states.tasks()) == [0, 1, 3]


def test_a_drain_starts_the_replacement_first():
    harness = Harness(machine("a"), machine("b"), machine("c"), machine("d"))
    harness.run(replicas=2)
    harness.obey()
    harness.handle(events.Drain(harness.homes()))
    while harness.obey_once():
        assert sum(each.active and each.progress.healthy for each in harness.live()) == 2
    assert sorted(harness.homes()) == ["c", "d"]
