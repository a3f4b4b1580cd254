import pytest

from packhorse.model import event as events
from packhorse.model.attempt import End, Exit
from packhorse.model.event import InventoryReported
from packhorse.model.inventory import CachedAsset, Inventory
from packhorse.model.machine import Driver
from packhorse.model.taint import Taint
from tests.rigs.harness import Harness, key, machine


def test_constraints_all_hold_and_a_group_needs_one():
    harness = Harness(
        *(machine(name, zone=name[0], labels={"gen": name[1]}) for name in ("a1", "a2", "b1", "b2", "c2"))
    )
    harness.run(kind="system", constraints=["gen >= 2", {"any": ["zone == a", "machine matches c*"]}])
    assert harness.homes() == ["a2", "c2"]


def test_preferences_add_up_and_never_hold_a_task_back():
    harness = Harness(
        machine("none"), machine("ssd", labels={"disk": "ssd"}), machine("both", zone="a", labels={"disk": "ssd"})
    )
    harness.run(
        kind="batch", replicas=3, resources={"cpu": 4}, preferences=["disk == ssd", {"rule": "zone == a", "weight": 5}]
    )
    assert harness.homes() == ["both", "ssd", "none"]


def test_taints_block_avoid_and_evict():
    harness = Harness(
        machine("blocked", taints=(Taint.parse("gpu=yes"),)),
        machine("shunned", taints=(Taint.parse("old:avoid"),)),
        machine("plain"),
    )
    harness.run(kind="batch", replicas=3, resources={"cpu": 3})
    assert harness.homes() == ["plain", "shunned"]
    harness.run("brave", kind="system", tolerations=["gpu", "repair"])
    harness.handle(events.Retaint("plain", [Taint.parse("repair:evict")]))
    assert (harness.homes(), harness.homes("brave")) == (["shunned"], ["blocked", "shunned", "plain"])
    harness.obey()
    harness.handle(events.Retaint("plain", remove_keys=["repair"]))
    assert sorted(harness.homes()) == ["plain", "shunned"]


def test_a_dedicated_machine_runs_only_its_namespace():
    harness = Harness(machine("theirs", dedicated_to="team"))
    harness.run()
    harness.run("ours", namespace="team")
    assert (harness.homes(), len(harness.cell.residents["theirs"])) == ([], 1)


def test_custom_resources_are_counted_and_given_back():
    harness = Harness(machine("a"), machine("b", custom={"licence": 3}))
    harness.run(kind="batch", replicas=2, resources={"custom": {"licence": 2}})
    assert harness.homes() == ["b"]
    assert harness.view().advice(1) == "It would fit with custom: {licence: 1}."
    harness.finish(*harness.live())
    assert harness.states() == ["succeeded", "starting"]


def test_affinity_waits_for_its_partner_and_then_follows_it():
    harness = Harness(machine("a1", zone="a"), machine("b1", zone="b"), machine("b2", zone="b"))
    harness.run(replicas=2, affinity={"labels": {"app": "db"}, "within": "zone"}, spread={"zone": "off"})
    harness.run("stranger", namespace="other", labels={"app": "db"}, constraints="zone == a")
    assert harness.homes() == []
    harness.run("db", labels={"app": "db"}, constraints="machine == b1")
    assert sorted(harness.homes()) == ["b1", "b2"]


@pytest.mark.parametrize("order", [("shy", "loud"), ("loud", "shy")])
def test_anti_affinity_holds_whichever_comes_first_and_ends_when_one_leaves(order):
    harness = Harness(machine("a", rack="r"), machine("b", rack="r"))
    jobs = {"shy": {"anti_affinity": {"labels": {"app": "x"}, "within": "rack"}}, "loud": {"labels": {"app": "x"}}}
    for name in order:
        harness.run(name, **jobs[name])
    assert harness.homes(order[1]) == []
    harness.handle(events.Stop(key(order[0])))
    harness.obey()
    assert len(harness.homes(order[1])) == 1


def test_a_weighted_anti_affinity_is_only_a_preference():
    harness = Harness(machine("a"), machine("b"))
    harness.run("loud", labels={"app": "x"})
    harness.run(kind="batch", replicas=2, resources={"cpu": 3}, anti_affinity={"labels": {"app": "x"}, "weight": 10})
    assert harness.homes() == ["b", "a"]


@pytest.mark.parametrize("weight", [None, 10])
def test_an_anti_affinity_to_its_own_labels_keeps_a_jobs_tasks_apart(weight):
    harness = Harness(*map(machine, "abc"))
    harness.run(kind="batch", replicas=3, labels={"app": "x"}, anti_affinity={"labels": {"app": "x"}, "weight": weight})
    assert sorted(harness.homes()) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"resources": {"cpu": 2, "memory": "16Gi"}}, "not enough memory"),
        ({"spread": {"max_skew": {"zoen": 1}}}, "without a zoen attribute"),
        ({"resources": {"gpu_memory": "8Gi"}}, "none is free"),
        ({"policy": {"spread": "zoen"}}, "no machine has the attribute zoen"),
    ],
)
def test_a_permanent_reason_is_given_before_a_temporary_one(fields, words):
    harness = Harness(machine("a"))
    harness.run("hog", resources={"cpu": 3})
    harness.run(**fields)
    assert words in harness.view().summary().note


def test_ordered_strategies_nest():
    harness = Harness(*(machine(f"{zone}{gib}", memory_gib=gib, zone=zone) for zone in "ab" for gib in (8, 2)))
    harness.run(
        kind="batch", replicas=6, resources={"memory": "1Gi"}, policy=[{"spread": "zone"}, {"binpack": "memory"}]
    )
    assert sorted(harness.homes()) == ["a2", "a2", "a8", "b2", "b2", "b8"]
    harness.run(
        "flat",
        kind="batch",
        replicas=2,
        resources={"memory": "1Gi"},
        policy=[{"binpack": "memory"}, {"spread": "zone"}],
    )
    assert len(set(harness.homes("flat"))) == 1


def test_random_differs_from_job_to_job_and_uses_every_machine():
    harness = Harness(*(machine(name, cpu=99, memory_gib=99) for name in "abcd"), policy="random")
    for number in range(400):
        harness.run(f"j{number}", kind="batch")
    assert all(70 <= len(residents) <= 130 for residents in harness.cell.residents.values())


def test_hybrid_keeps_cpu_work_off_the_cores_that_gpus_need():
    harness = Harness(machine("gpu", cpu=8, gpus=2), machine("plain", cpu=64))
    harness.run("train", kind="batch", resources={"cpu": 4, "gpu": 1})
    harness.run("crunch", kind="batch", resources={"cpu": 4})
    assert harness.homes("crunch") == ["plain"]


def test_hybrid_spares_gpu_machines_before_any_gpu_job_has_come():
    harness = Harness(machine("gpu", cpu=8, gpus=2), machine("plain", cpu=12))
    harness.run(kind="batch", replicas=4, resources={"cpu": 4})
    assert harness.homes() == ["plain", "plain", "plain", "gpu"]


def test_hybrid_prefers_a_cached_image_and_a_mix_of_priorities():
    harness = Harness(*(machine(name, drivers=tuple(Driver)) for name in "abc"))
    for name in "abc":
        harness.handle(InventoryReported(Inventory(name, (CachedAsset.nominal(f"docker.io/library/{name}:1"),))))
    harness.run("warm", image="b:1")
    harness.run("batch", kind="batch", constraints="machine == c")
    harness.run("second")
    assert (harness.homes("warm"), harness.homes("second")) == (["b"], ["c"])


def test_a_task_that_keeps_failing_moves_and_its_job_avoids_that_machine():
    harness = Harness(machine("a"), machine("b"))
    harness.run()
    harness.report(*harness.live(), attempt=4, failures=3, streak=3, last_exit=Exit(3, End.FAILED, 1))
    assert harness.homes() == ["b"]
    assert harness.view().summary().failed
    harness.report(harness.live()[1], attempt=8, failures=6, streak=6, last_exit=Exit(7, End.FAILED, 1))
    assert harness.homes() == ["b"]


def test_a_machine_that_fails_every_batch_task_stops_getting_them():
    harness = Harness(machine("bad", cpu=1), machine("good", cpu=1))
    harness.run(kind="batch", replicas=4, resources={"cpu": 1})
    for _ in range(3):
        harness.finish(next(each for each in harness.live() if each.machine == "bad"), End.FAILED, 1)
    harness.finish(*harness.live())
    harness.handle(events.Scale(key("web"), 5))
    assert harness.homes() == ["good"]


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
    harness = Harness(machine("a"), machine("b", cpu=8, memory_gib=6.5))
    harness.run(**fields)
    found = harness.view().advice(0)
    assert sorted(found.removeprefix("It would fit ").rstrip(".").split(", or ")) == sorted(advice.split(", or "))
