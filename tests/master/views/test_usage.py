"""What the API says of charges, moves and evictions."""

import pytest

from packhorse.master.views.cell_usage import totals
from packhorse.master.views.compliance import compliance
from packhorse.master.views.job_usage import job_usage, job_usage_detail, suggested
from packhorse.master.views.machine_status import is_overfull
from packhorse.master.views.why import decision_record, explain_now
from packhorse.model import event as events
from packhorse.model.attempt import End, Exit, Phase
from packhorse.model.move import Goal, Move
from packhorse.model.quantities import GIB, MIB
from packhorse.model.sizing import DAY_S, CpuMemory, Observe
from packhorse.model.usage import Compliance, Intervals, Loans, Sample, Use
from packhorse.model.viewer import SEES_ALL
from packhorse.wire.api import Size
from tests.rigs.harness import Harness, key, machine


def seed(harness, cpu_milli, memory_bytes=100 * MIB, hours=48, name="web"):
    samples = [Sample(harness.cell.now_s - 3600 * hour, 3600, cpu_milli, memory_bytes) for hour in range(1, hours + 1)]
    harness.handle(events.Seed(key(name), samples))


def test_a_task_that_waits_for_more_than_it_requested_says_why():
    harness = Harness(machine("a"))
    harness.run("other", resources={"cpu": 3})
    seed(harness, 2000)
    harness.run()
    note = "each task is charged 2 CPU and 110Mi, not its request of 0.1 CPU and 128Mi (observed p95"
    assert "needs 2 cores" in (reason := harness.view().task(0).reason)
    assert note in reason
    assert note in explain_now(harness.view(), 0).charge_note
    assert harness.view("other").status([0]).charge_note == ""


def test_the_reason_for_a_charge_follows_the_jobs_life():
    harness = Harness(machine("a"))
    seed(harness, 500, hours=3)
    assert job_usage(harness.cell, key("web")).basis == "not_run"
    harness.run(limits={"cpu": 2})
    usage = job_usage(harness.cell, key("web"))
    assert (usage.reason, usage.caveat) == ("too little history, 3h of 1d", "its history is still short, 3h of 1d")
    seed(harness, 500)
    harness.obey()
    usage = job_usage_detail(harness.cell, key("web"))
    assert (usage.basis, usage.caveat, {day.cpu_percentile_milli for day in usage.days}) == ("observed", "", {500})
    harness.wait(100)
    harness.handle(
        events.UsageReported("a", [Use(harness.live()[0].id, 60, 2000, 3000, MIB, throttled=0.25)]), events.Tick()
    )
    usage = job_usage(harness.cell, key("web"))
    assert (usage.reason, usage.now.throttled) == ("grown above its p95 of 0.5 CPU; CPU held to its limit", 0.25)
    harness.run(command="serve --better")
    assert job_usage(harness.cell, key("web")).basis == "trial"


@pytest.mark.parametrize(
    ("use", "request_"),
    [((0, 0), (10, 16 * MIB)), ((123, 100 * MIB), (130, 112 * MIB)), ((12_300, 14 * GIB), (13_000, 15.5 * GIB))],
)
def test_a_suggestion_is_rounded_up(use, request_):
    assert suggested(CpuMemory(*use), Observe()) == request_


def test_totals_count_each_version_and_only_machines_that_are_ready():
    harness = Harness(machine("a"), machine("b"))
    harness.run(constraints=["machine = a"], resources={"cpu": 1, "memory": "1Gi"})
    harness.run("far", constraints=["machine = b"])
    harness.obey()
    harness.handle(events.UsageReported("b", [Use(harness.live("far")[0].id, 60, 50, 50, MIB)]))
    harness.run(constraints=["machine = a"], resources={"cpu": 2, "memory": "1Gi"})
    harness.silent.add("b")
    harness.wait(35)
    found = totals(harness.cell)
    assert (found.capacity, found.used) == (Size(4000, 8 * GIB), Size(0, 0))
    assert found.requested == found.allocated == Size(3000, 2 * GIB)


def test_headroom_is_what_peaks_need_beyond_the_charge():
    harness = Harness(machine("a"))
    times = range(int(harness.cell.now_s) - 2 * DAY_S, int(harness.cell.now_s), 300)
    harness.handle(
        events.Seed(key("web"), [Sample(at, 300, 2000 if n % 50 == 0 else 500, MIB) for n, at in enumerate(times)])
    )
    harness.run(priority="production")
    found = totals(harness.cell)
    assert (found.allocated.cpu_milli, found.headroom.cpu_milli) == (500, pytest.approx(1500, rel=0.1))


def test_compliance_is_over_the_days_that_are_kept():
    harness = Harness()
    today = int(harness.cell.now_s // DAY_S)
    assert compliance(harness.cell).cpu.achieved_percent is None
    harness.cell.apply(Compliance({today - 40: Intervals(9, 9, 9), today - 1: Intervals(150, 1), today: Intervals(50)}))
    found = compliance(harness.cell)
    assert [(each.achieved_percent, each.met) for each in (found.cpu, found.memory)] == [(99.5, False), (100, True)]


def test_lent_room_that_is_taken_back_is_no_warning_but_productions_growth_is():
    harness = Harness(machine("a"))
    harness.run(priority="production", replicas=2, spread={"host": "off"}, resources={"cpu": 2})
    harness.obey()
    harness.handle(events.UsageReported("a", loans=Loans("a", {each.id: (100, MIB) for each in harness.live()})))
    harness.run("borrower", priority="batch", resources={"cpu": 2})
    harness.handle(events.UsageReported("a", loans=Loans("a")))
    assert (harness.cell.columns.free[0, 0], is_overfull(harness.cell, harness.cell.machines["a"])) == (-2000, False)
    seed(harness, 3000)
    assert is_overfull(harness.cell, harness.cell.machines["a"])


def test_a_task_that_is_being_moved_says_so():
    harness = Harness(machine("a"), machine("b"))
    harness.run()
    harness.obey()
    [old] = harness.live()
    target = "b" if old.machine == "a" else "a"
    harness.handle(events.Rebalance([Move(old.job, 0, old.id, old.machine, target, (), Goal.HOT)]))
    task = harness.view().task(0)
    assert (task.machine, task.moving_from) == (target, old.machine)
    assert task.reason == f"it is being moved here from {old.machine}, where it runs until this attempt is healthy"
    harness.obey()
    assert (harness.view().task(0).moving_from, harness.view().task(0).reason) == (None, "")


def test_an_agents_eviction_is_explained():
    harness = Harness(machine("a"))
    harness.run(kind="batch")
    harness.obey()
    harness.handle(events.Cordon(["a"]))
    harness.report(
        harness.live()[0], phase=Phase.ENDED, healthy=False, last_exit=Exit(1, End.EVICTED, 137, "memory ran short")
    )
    assert harness.view().task(0).reason.startswith("attempt 1 was evicted: memory ran short; ")
    records = [decision_record(each, SEES_ALL) for each in harness.decisions]
    assert [each.reason for each in records if each.end == "evicted"] == [
        "left a: attempt 1 was evicted: memory ran short"
    ]


def test_a_job_that_no_machine_could_hold_strands_nothing():
    harness = Harness(machine("a"))
    harness.run("typo", resources={"memory": "100Ti"})
    harness.run()
    assert (len(harness.cell.mix.shapes) > 0, totals(harness.cell).stranded) == (True, Size(0, 0))
