import numpy as np
import pytest

from packhorse.model import event as events
from packhorse.model.quantities import GIB, MIB
from packhorse.plugins import Policies
from packhorse.scheduler.policy import Scores
from tests.rigs.harness import Harness, key, machine


def reason(harness, name="web", task=0):
    return harness.view(name).task(task).reason


def test_round_robin_takes_turns_across_jobs():
    harness = Harness(machine("a"), machine("b"), machine("c"), policy="round-robin")
    harness.run("first", kind="batch", replicas=4)
    harness.run("second", kind="batch", replicas=2)
    assert harness.homes("first") + harness.homes("second") == list("abcabc")


def test_best_fit_fills_the_tightest_machine_first():
    harness = Harness(machine("large", cpu=8), machine("small", cpu=2))
    harness.run(kind="batch", replicas=3, resources={"cpu": 1}, policy="best-fit")
    assert harness.homes() == ["small", "small", "large"]


def test_e_pvm_levels_the_load():
    harness = Harness(machine("a"), machine("b"), policy="e-pvm")
    harness.run("hot", kind="batch", resources={"cpu": 2, "memory": "1Gi"})
    harness.run("fat", kind="batch", resources={"cpu": 1, "memory": "4Gi"})
    harness.run("also-fat", kind="batch", resources={"cpu": 0.1, "memory": "2Gi"})
    assert [harness.homes(name) for name in ("hot", "fat", "also-fat")] == [["a"], ["b"], ["a"]]
    assert harness.decisions[0].score == pytest.approx(2**0.5 - 1 + 2**0.125 - 1)


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"cpu": 1.5}, "not enough CPU (needs 1.5 cores; the most free is 1 core, on a)"),
        ({"memory": "3Gi"}, "not enough memory (needs 3Gi; the most free is 2Gi, on a)"),
        ({"disk": "5Gi"}, "not enough disk (needs 5Gi; none is free)"),
        ({"network": "400Mbit"}, "not enough network bandwidth (needs 400Mbit; the most free is 200Mbit, on a)"),
        ({"gpu": 0.6}, "not enough GPU (needs 0.6; the most free is 0.4, on a)"),
        ({"gpu": 1}, "not enough GPU (needs 1; none is free)"),
    ],
)
def test_each_resource_is_counted_and_named(request_, words):
    harness = Harness(machine("a", disk_bytes=10 * GIB, network_bps=10**9, gpus=2))
    harness.run(replicas=3, resources=request_)
    assert harness.states() == ["starting", "starting", "pending"]
    assert words in reason(harness, task=2)


def test_fractions_share_a_device_and_leave_the_others_whole():
    harness = Harness(machine("a", gpus=3))
    harness.run("halves", replicas=2, resources={"gpu": 0.5})
    harness.run("pair", resources={"gpu": 2})
    assert [each.gpus for each in harness.live("halves") + harness.live("pair")] == [(0,), (0,), (1, 2)]


def test_gpu_memory_is_not_overbooked_nor_wasted():
    harness = Harness(machine("a", gpus=1, gpu_memory_bytes=46_068 * MIB))
    harness.run(kind="batch", replicas=24, resources={"gpu_memory": "2000Mi"})
    assert len(harness.live()) == 23
    assert "GPU memory" in reason(harness, task=23)


def test_a_gpu_model_is_matched():
    harness = Harness(machine("a", gpus=1, gpu_model="T4"), machine("b", gpus=1, gpu_model="A100"))
    harness.run(kind="batch", replicas=2, resources={"gpu": 1, "gpu_model": "a100"})
    assert harness.homes() == ["b"]
    assert "wrong GPU model" in reason(harness, task=1)


def test_two_dynamic_ports_from_a_range_of_two():
    harness = Harness(machine("a", first_port=5000, last_port=5001))
    harness.run(replicas=2, ports={"x": {}, "y": {}})
    assert [sorted(each.ports) for each in harness.live()] == [[5000, 5001]]
    assert "ports" in reason(harness, task=1)


def test_a_fixed_port_is_used_once_on_each_machine_and_uses_up_the_range():
    harness = Harness(machine("a", first_port=5000, last_port=5001), machine("b", first_port=5000, last_port=5000))
    harness.run(kind="batch", replicas=2, ports={"any": {}, "fixed": {"host": 5000}})
    assert [(each.machine, each.ports) for each in harness.live()] == [("a", (5001, 5000))]
    assert "port 5000 is taken" in reason(harness, task=1)


def test_an_image_waits_for_a_machine_that_can_run_it():
    harness = Harness(machine("a"))
    harness.run(image="python:3.13")
    assert "container" in reason(harness)


def test_a_job_that_cannot_fit_is_recorded_once_and_blocks_nobody():
    harness = Harness(machine("a"))
    harness.run("huge", resources={"cpu": 8})
    for round_ in range(5):
        harness.run(f"small-{round_}", kind="batch")
        harness.finish(*harness.live(f"small-{round_}"))
        harness.wait(30)
    assert [each.outcome for each in harness.decisions if each.job == key("huge")] == ["pending"]


def test_a_new_reason_is_a_new_decision():
    harness = Harness()
    harness.run(priority=100, resources={"cpu": 2, "memory": "4Gi"})
    for each in (machine("a", cpu=1), machine("b", memory_gib=1), machine("c")):
        harness.handle(events.Connected(each))
    assert [each.cause or each.machine for each in harness.decisions] == ["no_machines", "cpu", "memory", "c"]


def test_freed_room_that_is_not_enough_can_still_change_the_reason():
    harness = Harness(machine("a"))
    harness.run("hot", kind="batch", resources={"cpu": 3})
    harness.run("fat", kind="batch", resources={"memory": "6Gi"})
    harness.run(priority=100, resources={"cpu": 2, "memory": "4Gi"})
    harness.finish(*harness.live("hot"))
    assert [each.cause for each in harness.decisions if each.job == key("web")] == ["cpu", "memory"]


def test_freed_room_goes_to_the_earliest_arrival():
    harness = Harness(machine("a", cpu=1))
    for name, cpu in (("first", 1), ("second", 0.9), ("third", 1)):
        harness.run(name, kind="batch", resources={"cpu": cpu})
    harness.finish(*harness.live("first"))
    assert (harness.homes("second"), harness.homes("third")) == (["a"], [])


def test_system_jobs_land_on_a_new_machine_before_anything_else():
    harness = Harness()
    harness.run("greedy", kind="batch", replicas=9, resources={"cpu": 1})
    harness.run("daemon", kind="system", resources={"cpu": 1})
    harness.handle(events.Connected(machine("a")))
    assert (len(harness.live("daemon")), len(harness.live("greedy"))) == (1, 3)


@pytest.mark.parametrize(
    ("score", "error"),
    [
        (lambda machines: 1 / 0, "ZeroDivisionError"),
        (lambda machines: Scores(np.full((len(machines), 1), np.nan)), "not finite"),
        (lambda machines: Scores(np.zeros((len(machines), 1)), np.zeros(len(machines), int)), "GPU 0 has no room"),
    ],
)
def test_a_broken_policy_parks_its_job_and_no_other(score, error):
    class Broken:
        version, parts = 1, ("x",)

        def score(self, machines, task):
            return score(machines)

    harness = Harness(machine("a", gpus=4), policies=dict(Policies()) | {"broken": Broken()})
    harness.run("bad", kind="batch", replicas=2, resources={"gpu": 1}, policy="broken")
    harness.run("good", kind="batch", resources={"gpu": 1})
    assert (harness.homes("bad"), harness.homes("good")) == ([], ["a"])
    assert error in harness.decisions[0].grounds.funnel.error
