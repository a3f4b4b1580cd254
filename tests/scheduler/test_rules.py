import pytest

from packhorse.model import event as events
from packhorse.model.attempt import End, Exit
from packhorse.model.event import InventoryReported
from packhorse.model.inventory import CachedAsset, Inventory
from packhorse.model.machine import Driver
from packhorse.model.taint import Taint
from tests.rigs.desk import Desk, key, machine


def test_constraints_all_hold_and_a_group_needs_one():
    desk = Desk(*(machine(name, zone=name[0], labels={"gen": name[1]}) for name in ("a1", "a2", "b1", "b2", "c2")))
    desk.run(kind="system", constraints=["gen >= 2", {"any": ["zone == a", "machine matches c*"]}])
    assert desk.homes() == ["a2", "c2"]


def test_preferences_add_up_and_never_hold_a_task_back():
    desk = Desk(
        machine("none"), machine("ssd", labels={"disk": "ssd"}), machine("both", zone="a", labels={"disk": "ssd"})
    )
    desk.run(
        kind="batch", replicas=3, resources={"cpu": 4}, preferences=["disk == ssd", {"rule": "zone == a", "weight": 5}]
    )
    assert desk.homes() == ["both", "ssd", "none"]


def test_taints_block_avoid_and_evict():
    desk = Desk(
        machine("blocked", taints=(Taint.parse("gpu=yes"),)),
        machine("shunned", taints=(Taint.parse("old:avoid"),)),
        machine("plain"),
    )
    desk.run(kind="batch", replicas=3, resources={"cpu": 3})
    assert desk.homes() == ["plain", "shunned"]
    desk.run("brave", kind="system", tolerations=["gpu", "repair"])
    desk.handle(events.Retaint("plain", [Taint.parse("repair:evict")]))
    assert (desk.homes(), desk.homes("brave")) == (["shunned"], ["blocked", "shunned", "plain"])
    desk.obey()
    desk.handle(events.Retaint("plain", remove_keys=["repair"]))
    assert sorted(desk.homes()) == ["plain", "shunned"]


def test_a_dedicated_machine_runs_only_its_namespace():
    desk = Desk(machine("theirs", dedicated_to="team"))
    desk.run()
    desk.run("ours", namespace="team")
    assert (desk.homes(), len(desk.cell.residents["theirs"])) == ([], 1)


def test_custom_resources_are_counted_and_given_back():
    desk = Desk(machine("a"), machine("b", custom={"licence": 3}))
    desk.run(kind="batch", replicas=2, resources={"custom": {"licence": 2}})
    assert desk.homes() == ["b"]
    assert desk.view().advice(1) == "It would fit with custom: {licence: 1}."
    desk.finish(*desk.live())
    assert desk.states() == ["succeeded", "starting"]


def test_affinity_waits_for_its_partner_and_then_follows_it():
    desk = Desk(machine("a1", zone="a"), machine("b1", zone="b"), machine("b2", zone="b"))
    desk.run(replicas=2, affinity={"labels": {"app": "db"}, "within": "zone"}, spread={"zone": "off"})
    desk.run("stranger", namespace="other", labels={"app": "db"}, constraints="zone == a")
    assert desk.homes() == []
    desk.run("db", labels={"app": "db"}, constraints="machine == b1")
    assert sorted(desk.homes()) == ["b1", "b2"]


@pytest.mark.parametrize("order", [("shy", "loud"), ("loud", "shy")])
def test_anti_affinity_holds_whichever_comes_first_and_ends_when_one_leaves(order):
    desk = Desk(machine("a", rack="r"), machine("b", rack="r"))
    jobs = {"shy": {"anti_affinity": {"labels": {"app": "x"}, "within": "rack"}}, "loud": {"labels": {"app": "x"}}}
    for name in order:
        desk.run(name, **jobs[name])
    assert desk.homes(order[1]) == []
    desk.handle(events.Stop(key(order[0])))
    desk.obey()
    assert len(desk.homes(order[1])) == 1


def test_a_weighted_anti_affinity_is_only_a_wish():
    desk = Desk(machine("a"), machine("b"))
    desk.run("loud", labels={"app": "x"})
    desk.run(kind="batch", replicas=2, resources={"cpu": 3}, anti_affinity={"labels": {"app": "x"}, "weight": 10})
    assert desk.homes() == ["b", "a"]


@pytest.mark.parametrize("weight", [None, 10])
def test_an_anti_affinity_to_its_own_labels_keeps_a_jobs_tasks_apart(weight):
    desk = Desk(*map(machine, "abc"))
    desk.run(kind="batch", replicas=3, labels={"app": "x"}, anti_affinity={"labels": {"app": "x"}, "weight": weight})
    assert sorted(desk.homes()) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"resources": {"cpu": 2, "memory": "16Gi"}}, "not enough memory"),
        ({"spread": {"max_skew": {"zoen": 1}}}, "without a zoen attribute"),
        ({"resources": {"gpu_memory": "8Gi"}}, "none is free"),
        ({"policy": {"spread": "zoen"}}, "no machine has the attribute zoen"),
    ],
)
def test_the_lasting_reason_is_the_one_given(fields, words):
    desk = Desk(machine("a"))
    desk.run("hog", resources={"cpu": 3})
    desk.run(**fields)
    assert words in desk.view().summary().note


def test_ordered_strategies_nest():
    desk = Desk(*(machine(f"{zone}{gib}", memory_gib=gib, zone=zone) for zone in "ab" for gib in (8, 2)))
    desk.run(kind="batch", replicas=6, resources={"memory": "1Gi"}, policy=[{"spread": "zone"}, {"binpack": "memory"}])
    assert sorted(desk.homes()) == ["a2", "a2", "a8", "b2", "b2", "b8"]
    desk.run(
        "flat",
        kind="batch",
        replicas=2,
        resources={"memory": "1Gi"},
        policy=[{"binpack": "memory"}, {"spread": "zone"}],
    )
    assert len(set(desk.homes("flat"))) == 1


def test_random_differs_from_job_to_job_and_uses_every_machine():
    desk = Desk(*(machine(name, cpu=99, memory_gib=99) for name in "abcd"), policy="random")
    for number in range(400):
        desk.run(f"j{number}", kind="batch")
    assert all(70 <= len(residents) <= 130 for residents in desk.cell.residents.values())


def test_hybrid_keeps_cpu_work_off_the_cores_that_gpus_need():
    desk = Desk(machine("gpu", cpu=8, gpus=2), machine("plain", cpu=64))
    desk.run("train", kind="batch", resources={"cpu": 4, "gpu": 1})
    desk.run("crunch", kind="batch", resources={"cpu": 4})
    assert desk.homes("crunch") == ["plain"]


def test_hybrid_spares_gpu_machines_before_any_gpu_job_has_come():
    desk = Desk(machine("gpu", cpu=8, gpus=2), machine("plain", cpu=12))
    desk.run(kind="batch", replicas=4, resources={"cpu": 4})
    assert desk.homes() == ["plain", "plain", "plain", "gpu"]


def test_hybrid_prefers_a_warm_image_and_a_mix_of_priorities():
    desk = Desk(*(machine(name, drivers=tuple(Driver)) for name in "abc"))
    for name in "abc":
        desk.handle(InventoryReported(Inventory(name, (CachedAsset.nominal(f"docker.io/library/{name}:1"),))))
    desk.run("warm", image="b:1")
    desk.run("batch", kind="batch", constraints="machine == c")
    desk.run("second")
    assert (desk.homes("warm"), desk.homes("second")) == (["b"], ["c"])


def test_a_task_that_keeps_failing_moves_and_its_job_avoids_that_machine():
    desk = Desk(machine("a"), machine("b"))
    desk.run()
    desk.report(*desk.live(), attempt=4, failures=3, streak=3, last_exit=Exit(3, End.FAILED, 1))
    assert desk.homes() == ["b"]
    assert desk.view().summary().failed
    desk.report(desk.live()[1], attempt=8, failures=6, streak=6, last_exit=Exit(7, End.FAILED, 1))
    assert desk.homes() == ["b"]


def test_a_machine_that_fails_every_batch_task_stops_getting_them():
    desk = Desk(machine("bad", cpu=1), machine("good", cpu=1))
    desk.run(kind="batch", replicas=4, resources={"cpu": 1})
    for _ in range(3):
        desk.finish(next(each for each in desk.live() if each.machine == "bad"), End.FAILED, 1)
    desk.finish(*desk.live())
    desk.handle(events.Scale(key("web"), 5))
    assert desk.homes() == ["good"]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"resources": {"memory": "9Gi"}}, "with memory: 8Gi"),
        ({"resources": {"cpu": 6, "memory": "7Gi"}}, "with cpu: 4, or with memory: 6.5Gi"),
        ({"resources": {"cpu": 9, "memory": "9Gi"}}, "with cpu: 8 and with memory: 6.5Gi"),
        ({"constraints": "zone == x"}, "without the constraint `zone == x`"),
    ],
)
def test_the_smallest_change_is_offered(fields, advice):
    desk = Desk(machine("a"), machine("b", cpu=8, memory_gib=6.5))
    desk.run(**fields)
    found = desk.view().advice(0)
    assert sorted(found.removeprefix("It would fit ").rstrip(".").split(", or ")) == sorted(advice.split(", or "))
