"""The default policy opens a machine only when that is worth it."""

import pytest

from packhorse.scheduler import sampling
from tests.rigs.harness import Harness, machine


def cell_of(count, cpu=12, **facts):
    return Harness(*(machine(f"m{n}", cpu, 256, **facts) for n in range(count)))


def in_use(harness):
    return int((harness.cell.columns.tasks > 0).sum())


def place(harness, *cores, **fields):
    for cpu in cores:
        harness.run(f"j{len(harness.cell.jobs)}", resources={"cpu": cpu}, **fields)


def test_tasks_fill_one_machine_before_the_next():
    harness = cell_of(10)
    place(harness, *[1, 2, 1, 2] * 6, kind="batch")
    assert in_use(harness) == 3


@pytest.mark.parametrize(("full", "opens"), [(60, True), (6, False)])
def test_a_large_cell_opens_a_machine_rather_than_leave_room_that_nothing_can_fill(full, opens):
    harness = cell_of(70)
    for cpu in (4, 6):
        harness.run(f"fill{cpu}", kind="batch", replicas=6 * full // cpu, resources={"cpu": cpu})
    place(harness, 6, 4, kind="batch")
    assert in_use(harness) == full + 1 + opens


def test_the_machine_with_the_most_tasks_is_kept_on_and_system_tasks_do_not_count():
    harness = cell_of(3)
    harness.run("agent", kind="system")
    place(harness, 6, constraints=["machine == m1"])
    place(harness, 1, 1, 1, constraints=["machine == m2"])
    harness.run("web", resources={"cpu": 1})
    assert (harness.homes("web"), in_use(harness)) == (["m2"], 2)


def test_spread_uses_the_machines_that_are_in_use():
    harness = Harness(*(machine(f"m{n}", 12, 256, zone="abc"[n % 3]) for n in range(30)))
    for number in range(8):
        harness.run(f"web{number}", replicas=3, resources={"cpu": 1})
    assert in_use(harness) == 3


@pytest.mark.parametrize("policy", ["hybrid", "best-fit"])
def test_a_sample_finds_the_few_machines_in_use_that_have_room(policy, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLED_ABOVE_MACHINES", 1)
    monkeypatch.setattr(sampling, "_FEASIBLE_WANTED", 2)
    harness = cell_of(200)
    place(harness, *[3] * 40, kind="batch", policy=policy)
    assert in_use(harness) == 10


def test_whole_gpus_open_the_machine_that_holds_most():
    harness = Harness(*(machine(f"m{n}", 16 * gpus, 256, gpus=gpus) for n, gpus in enumerate([2, 2, 8, 2, 2])))
    for number in range(8):
        harness.run(f"j{number}", kind="batch", resources={"gpu": 1})
    assert in_use(harness) == 1
