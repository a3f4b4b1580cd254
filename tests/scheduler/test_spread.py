from collections import Counter

import pytest

from packhorse.model import event as events
from tests.rigs.desk import Desk, job_spec, key, machine


def counts(desk, by=lambda name: name):
    return sorted(Counter(map(by, desk.homes())).values(), reverse=True)


def zoned(*names, **facts):
    return [machine(name, zone=name[0], **facts) for name in names]


@pytest.mark.parametrize(("replicas", "expected"), [(3, [1, 1, 1]), (5, [2, 2, 1]), (7, [3, 2, 2])])
def test_replicas_share_machines_only_when_they_must_and_then_evenly(replicas, expected):
    desk = Desk(machine("a", cpu=64), machine("b"), machine("c"), machine("too-small", cpu=0.01))
    desk.run(replicas=replicas)
    assert counts(desk) == expected


def test_with_enough_machines_but_no_room_the_replica_waits_and_prefer_is_offered():
    desk = Desk(machine("a"), machine("b"))
    desk.run("hog", resources={"cpu": 4}, constraints="machine == b")
    desk.run(replicas=2)
    assert (desk.homes(), "host: prefer" in desk.view().task(1).reason) == (["a"], True)
    first = desk.live()[0]
    desk.run(replicas=2, spread={"host": "prefer"})
    assert (desk.homes(), desk.live()[0]) == (["a", "a"], first)


def test_an_update_ends_with_the_spread_it_began_with():
    desk = Desk(*zoned("a1", "a2", "b1"))
    desk.run(replicas=5)
    desk.obey()
    desk.run(replicas=5, command="new")
    desk.obey()
    assert (counts(desk), {each.version for each in desk.live()}) == ([2, 2, 1], {2})


def test_a_second_zone_is_used_even_against_a_preference_and_waited_for_if_full():
    desk = Desk(*zoned("a1", "a2", "a3", "b1"))
    desk.run(replicas=3, preferences="zone == a", resources={"cpu": 3})
    assert counts(desk, lambda name: name[0]) == [2, 1]
    desk.handle(*map(events.Connected, zoned("a4")))
    desk.run("more", replicas=2, resources={"cpu": 2})
    assert (len(desk.homes("more")), "with spread: {zone: prefer}" in desk.view("more").advice(1)) == (1, True)


def test_counts_are_even_over_zones_then_racks_then_power():
    names = [zone + rack + power for zone in "ab" for rack in "12" for power in "xyz"]
    desk = Desk(*(machine(name, zone=name[0], rack=name[:2], labels={"power": name[2]}) for name in names))
    desk.run(replicas=6)
    assert [counts(desk, by) for by in (lambda n: n[0], lambda n: n[:2], lambda n: n[2])] == [
        [3, 3],
        [2, 2, 1, 1],
        [2, 2, 2],
    ]


def test_max_skew_is_hard_for_any_label():
    desk = Desk(machine("big", labels={"row": "1"}), machine("small", cpu=1, labels={"row": "2"}), machine("no-row"))
    desk.run(kind="batch", replicas=6, resources={"cpu": 1}, spread={"max_skew": {"row": 2}})
    assert Counter(desk.homes()) == {"big": 3, "small": 1}


def test_max_per_machine():
    desk = Desk(machine("a"), machine("b"))
    desk.run(kind="batch", replicas=5, max_per_machine=2)
    assert counts(desk) == [2, 2]


def racks(**sizes):
    return [machine(f"{rack}{n}", gpus=1, rack=rack, zone=rack) for rack, size in sizes.items() for n in range(size)]


@pytest.mark.parametrize("kind", ["service", "batch"])
@pytest.mark.parametrize(("replicas", "expected"), [(4, [4]), (7, [4, 3]), (8, [4, 3, 1])])
def test_gpu_tasks_use_as_few_racks_as_can_hold_them(kind, replicas, expected):
    desk = Desk(*racks(a=1, b=2, c=4, d=3))
    desk.run(kind=kind, replicas=replicas, resources={"gpu": 1})
    assert counts(desk, lambda name: name[0]) == expected


def test_a_hard_together_places_all_in_one_domain_or_none():
    desk = Desk(*racks(a=2, b=2))
    desk.run(kind="batch", replicas=3, resources={"gpu": 1}, together="require")
    assert (desk.homes(), desk.view().advice(0)) == ([], "It would fit with together: {within: rack, mode: prefer}.")
    desk.handle(events.Connected(machine("b9", gpus=1, rack="b", zone="b")))
    assert sorted(desk.homes()) == ["b0", "b1", "b9"]


def test_a_hard_together_notices_room_freed_on_one_machine_of_the_domain():
    desk = Desk(*racks(a=2))
    desk.run("first", kind="batch", resources={"gpu": 1})
    desk.run(kind="batch", replicas=2, resources={"gpu": 1}, together="require")
    desk.finish(*desk.live("first"))
    assert len(desk.homes()) == 2


@pytest.mark.parametrize("mode", ["require", "prefer"])
@pytest.mark.parametrize("upheaval", ["update", "drain", "loss"])
def test_a_gpu_job_moves_as_one_to_a_rack_that_holds_it(mode, upheaval):
    desk = Desk(*racks(a=4))
    desk.run(replicas=4, resources={"gpu": 1}, together=mode)
    desk.obey()
    desk.handle(*map(events.Connected, racks(b=1, c=4)))
    if upheaval == "update":
        desk.run(replicas=4, resources={"gpu": 1}, together=mode, command="new")
    elif upheaval == "drain":
        desk.handle(events.Drain(desk.homes()))
    else:
        desk.silent = set(desk.homes())
        desk.wait(60)
    desk.obey()
    assert sorted(desk.homes()) == ["c0", "c1", "c2", "c3"]


def test_a_hard_together_updates_in_place_when_no_other_rack_would_do():
    desk = Desk(*racks(a=3, b=1))
    for command in ("old", "new"):
        desk.run(replicas=3, resources={"gpu": 1}, together="require", command=command)
        desk.obey()
    assert sorted((each.machine, each.version) for each in desk.live()) == [("a0", 2), ("a1", 2), ("a2", 2)]


def test_racks_of_one_name_in_two_zones_are_two_racks():
    desk = Desk(*(machine(zone + rack + n, zone=zone, rack=rack) for zone in "ab" for rack in "12" for n in "xy"))
    desk.run(replicas=4)
    assert counts(desk, lambda name: name[:2]) == [1, 1, 1, 1]


def test_scaling_down_gives_up_an_unreachable_task_before_a_sound_one():
    desk = Desk(*zoned("a1", "b1", "c1"))
    desk.run(replicas=3)
    desk.obey()
    desk.handle(events.Disconnected(desk.homes()[0]), events.Scale(key("web"), 1))
    assert [each.task for each in desk.live() if each.active] == [1]


def test_scaling_down_keeps_max_skew_and_the_fullest_rack():
    desk = Desk(*zoned("a1", "a2", "a3", "a4", "b1"))
    desk.run(replicas=8, spread={"host": "prefer", "max_skew": {"zone": 1}})
    desk.handle(events.Scale(key("web"), 4))
    assert counts(desk, lambda name: name[0]) == [2, 2]
    desk = Desk(*racks(a=2))
    desk.run(replicas=5, resources={"gpu": 1})
    desk.handle(*map(events.Connected, racks(b=3)))
    desk.handle(events.Scale(key("web"), 3))
    assert sorted(desk.homes()) == ["b0", "b1", "b2"]


def test_the_defaults_depend_on_the_job():
    def modes(**fields):
        spec = job_spec(**fields)
        return spec.spread.host, spec.spread.zone, spec.spread.rack, spec.together.mode

    assert modes() == ("require", "require", "prefer", "off")
    assert modes(kind="batch") == ("off", "off", "off", "off")
    assert modes(resources={"gpu": 1}) == ("require", "off", "off", "prefer")
    assert modes(resources={"gpu": 1}, spread={"zone": "prefer"}) == ("require", "prefer", "prefer", "off")


def test_scaling_down_keeps_the_best_spread_and_scaling_up_fills_the_gaps():
    desk = Desk(*zoned("a1", "a2"))
    desk.run(replicas=3)
    desk.handle(*map(events.Connected, zoned("b1")), events.Scale(key("web"), 4))
    desk.obey()
    before = desk.live()
    desk.handle(events.Scale(key("web"), 2))
    desk.obey()
    assert desk.live() == [before[0], before[3]]
    desk.handle(events.Scale(key("web"), 3))
    assert list(desk.view().states) == [0, 1, 3]


def test_a_drain_starts_the_replacement_first():
    desk = Desk(machine("a"), machine("b"), machine("c"), machine("d"))
    desk.run(replicas=2)
    desk.obey()
    desk.handle(events.Drain(desk.homes()))
    while desk.obey_once():
        assert sum(each.active and each.progress.healthy for each in desk.live()) == 2
    assert sorted(desk.homes()) == ["c", "d"]
