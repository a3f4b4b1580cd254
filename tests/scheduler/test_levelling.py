"""Measured production goes where it raises the peaks least, on as few machines as hold them."""

from collections import Counter

import numpy as np
import pytest

from packhorse.master.views.machine_status import machine_statuses
from packhorse.model.external import AskForOffers, Register
from packhorse.model.quantities import GIB
from packhorse.model.viewer import SEES_ALL
from packhorse.sim.experiments.consolidation.packing import consolidated
from tests.control.whatif.test_what_if import ask
from tests.rigs.harness import job_spec
from tests.rigs.measured import MeasuredCell, between


def test_jobs_that_are_busy_at_different_hours_share_and_those_that_are_not_do_not():
    cell = MeasuredCell("abcd")
    for name, hours in {"noon": (12, 13), "lunch": (12, 13), "night": (2, 3), "backup": (2, 3)}.items():
        cell.start(name, between(*hours, 6))
    assert cell.homes("noon") != cell.homes("lunch")
    assert cell.homes("night") != cell.homes("backup")
    assert cell.in_use() == 2


def test_the_replicas_of_one_plan_are_levelled_too():
    cell = MeasuredCell("abcd")
    for name in "ab":
        cell.start(name, lambda n: 1, constraints=[f"machine == {name}"])
    cell.start("web", between(12, 13, 2), replicas=6, spread={"host": "off"})
    assert sorted(cell.homes("web")) == list("aaabbb")


def test_peaks_on_different_days_open_a_machine_but_keep_no_task_waiting():
    for names, in_use in (("abc", 2), ("a", 1)):
        cell = MeasuredCell(names)
        for day in range(2):
            cell.start(f"j{day}", lambda n, day=day: 6 if n % (7 * 288) == day * 288 else 1)
        assert (cell.in_use(), len(cell.homes("j1"))) == (in_use, 1)


def test_one_machine_keeps_room_for_a_large_task():
    cell = MeasuredCell("abc")
    cell.start("large", lambda n: 4)
    for number in range(14):  # their peaks crowd a machine long before it is full
        cell.start(f"j{number}", lambda n, number=number: 2 if n % (7 * 288) == number // 2 * 288 + number % 2 else 1)
    cell.start("larger", lambda n: 7)
    assert cell.homes("larger")


def memory_at(hour):
    return between(hour, hour + 2, 40, idle=2)


def test_memory_is_shared_by_the_hour_but_only_by_tasks_that_can_move():
    for first, second, shares in (
        ({}, memory_at(18), True),
        ({}, memory_at(9), False),
        ({"stateful": True}, memory_at(18), False),
    ):
        cell = MeasuredCell("a")
        cell.start("first", lambda n: 1, memory_at(9), **first)
        cell.report_use()
        cell.start("second", lambda n: 1, second)
        assert bool(cell.homes("second")) is shares


def test_measured_work_leaves_alone_what_declared_work_and_unmovable_batch_work_lend():
    for fields in ({"sizing": "declared"}, {"kind": "batch", "stateful": True, "sizing": "declared"}):
        cell = MeasuredCell("a")
        cell.start("first", lambda n: 1, resources={"memory": "40Gi"}, **fields)
        cell.report_use()
        cell.start("second", lambda n: 1, memory_at(18), preemption={"evict_others": False})
        assert not cell.homes("second")


@pytest.mark.parametrize(
    ("names", "resources", "most_on_one"),
    [("abc", {}, 10), ("abc", {"memory": "16Gi"}, 10), ("abc", {"memory": "4600Mi"}, 14), ("a", {}, 14)],
)
def test_memory_has_room_to_grow_up_to_its_limit_while_a_machine_is_empty(names, resources, most_on_one):
    cell = MeasuredCell(names)
    cell.start("web", lambda n: 0.1, lambda n: 4, replicas=14, spread={"host": "off"}, resources=resources)
    assert max(Counter(cell.homes("web")).values()) <= most_on_one
    assert (len(cell.homes("web")), cell.in_use()) == (14, 1 + (most_on_one < 14))


def test_declared_production_leaves_that_room_too():
    cell = MeasuredCell("ab")
    cell.start("web", lambda n: 0.1, lambda n: 30)
    for name, memory in (("small", "10Gi"), ("more", "10Gi")):
        cell.run(name, sizing="declared", resources={"memory": memory})
    assert cell.homes("web") == cell.homes("small") != cell.homes("more")


def sharing_memory(names="a"):
    """Two services whose charges together exceed the machine."""
    cell = MeasuredCell(names)
    for name, hour in (("day", 9), ("night", 18)):
        cell.start(name, lambda n: 1, memory_at(hour), constraints=["machine == a"])
        cell.report_use()
    assert cell.homes("day") == cell.homes("night") == ["a"]
    return cell


@pytest.mark.parametrize("fields", [{"kind": "system"}, {}, {"stateful": True}, {"gang": True}])
def test_other_production_fits_beside_the_joint_peak_of_tasks_that_share_memory(fields):
    cell = sharing_memory()
    for name, memory in (("small", "12Gi"), ("more", "5Gi")):
        cell.run(name, resources={"memory": memory}, preemption={"evict_others": False}, **fields)
    assert (cell.homes("small"), cell.homes("more")) == (["a"], [])


def test_the_room_beside_that_joint_peak_is_shown_and_offered():
    cell = sharing_memory()
    (shown,) = machine_statuses(cell.cell, ["a"], {"a"}, SEES_ALL)
    cell.ask(Register("outside", job_spec("task", scheduler="outside")))
    (offer,) = cell.ask(AskForOffers("outside"))[0]
    assert 12 * GIB < shown.free_for_production.memory_bytes == offer.room.memory_bytes < 17 * GIB


def test_a_repacked_cell_shares_memory_as_the_real_one_does():
    cell = sharing_memory("ab")
    assert len(consolidated(cell.cell, cell.settings, cell.policies, 1, lambda *_: None).kept) == 1
    assert [each.pending for each in ask(cell, policy="best-fit").packings] == [0, 0, 0]


@pytest.mark.parametrize("seed", range(4))
def test_rare_bursts_of_memory_that_could_coincide_are_kept_apart(seed):
    cell, lots = MeasuredCell("a"), np.random.default_rng(seed).random((2, 9973))
    for at, name in enumerate("xy"):
        cell.start(name, lambda n: 1, lambda n, at=at: 40 if lots[at, n % 9973] < 0.02 and n < cell.interval else 2)
        cell.report_use()
    assert not cell.homes("y")
