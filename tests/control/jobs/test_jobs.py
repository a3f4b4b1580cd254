import pytest

from packhorse.model import event as events
from packhorse.model.attempt import End, Phase
from tests.rigs.harness import Harness, job_spec, key, machine


@pytest.fixture
def harness():
    return Harness(machine("a"), machine("b"), machine("c"))


def ids(harness, name="web"):
    return [each.id for each in harness.live(name)]


def test_the_same_job_twice_changes_nothing(harness):
    harness.run(replicas=2, env={"A": "1", "B": "2"})
    revision = harness.cell.counters.revision
    harness.run(replicas=2, env={"B": 2, "A": 1})
    assert harness.cell.counters.revision == revision


def test_a_refused_submission_admits_none_of_its_jobs(harness):
    harness.run()
    with pytest.raises(events.RefusedError, match="stop it first"):
        harness.handle(events.Submit([job_spec("other"), job_spec(kind="batch")]))
    assert list(harness.cell.jobs) == [key("web")]


def test_scaling_restarts_nothing(harness):
    harness.run(replicas=2)
    before = ids(harness)
    harness.handle(events.Scale(key("web"), 3))
    assert ids(harness)[:2] == before
    harness.handle(events.Scale(key("web"), 1))
    harness.obey()
    assert ids(harness) == before[:1]


def test_an_update_keeps_every_replica_served_with_one_to_spare(harness):
    harness.run(replicas=3)
    harness.obey()
    harness.run(replicas=3, env={"NEW": "1"})
    while True:
        assert {each.task for each in harness.live() if each.active and each.progress.healthy} == {0, 1, 2}
        assert len(harness.live()) <= 4
        if not harness.obey_once():
            break
    assert [(each.version, each.progress.attempt) for each in harness.live()] == [(2, 2)] * 3


def test_a_version_that_never_becomes_healthy_replaces_nothing_and_can_be_rolled_back(harness):
    harness.run(replicas=3)
    harness.obey()
    before = ids(harness)
    harness.run(replicas=3, command="broken")
    harness.report(harness.live()[1], phase=Phase.RUNNING)
    assert [each.id for each in harness.live() if each.active and each.version == 1] == before
    harness.run(replicas=3)
    harness.obey()
    assert ids(harness) == before


def test_with_no_room_to_surge_one_task_goes_down_at_a_time(harness):
    harness.run(replicas=3, resources={"cpu": 3})
    harness.obey()
    harness.run(replicas=3, resources={"cpu": 4})
    while harness.obey_once():
        assert sum(each.active and each.progress.healthy for each in harness.live()) >= 2
    assert [each.version for each in harness.live()] == [2, 2, 2]


def test_nothing_is_stopped_for_a_version_that_no_machine_could_hold(harness):
    harness.run()
    harness.obey()
    harness.run(resources={"cpu": 64})
    harness.obey()
    assert [each.version for each in harness.live()] == [1]
    assert "replacement is pending" in harness.view().task(0).reason


def test_nothing_is_stopped_unless_that_makes_room_and_then_it_is():
    harness = Harness(machine("a"))
    harness.run("hog", kind="batch", priority=200, resources={"cpu": 2})
    harness.run(resources={"cpu": 2})
    harness.obey()
    harness.run(resources={"cpu": 3})
    harness.obey()
    assert [each.version for each in harness.live()] == [1]
    harness.finish(*harness.live("hog"))
    harness.obey()
    assert [each.version for each in harness.live()] == [2]


def test_a_batch_job_that_is_resized_starts_over(harness):
    harness.run(kind="batch")
    harness.finish(*harness.live())
    harness.run(kind="batch", replicas=2)
    assert harness.states() == ["starting", "starting"]


def test_a_finished_batch_job_runs_again_only_when_asked(harness):
    harness.run(kind="batch", replicas=2)
    first, second = harness.live()
    harness.finish(first)
    harness.finish(second, End.FAILED, 3)
    harness.run(kind="batch", replicas=2)
    assert (harness.states(), harness.view().summary().state) == (["succeeded", "failed"], "failed")
    harness.handle(events.Submit([job_spec(kind="batch", replicas=2)], again=True))
    assert harness.states() == ["starting", "starting"]


def test_a_changed_batch_task_waits_for_its_old_attempt_to_end(harness):
    harness.run(kind="batch")
    harness.run(kind="batch", command="other")
    assert [(each.version, each.active, each.withheld) for each in harness.live()] == [
        (1, False, False),
        (2, True, True),
    ]
    harness.obey()
    assert [each.version for each in harness.live()] == [2]


def test_a_system_job_follows_the_machines_and_updates_one_at_a_time(harness):
    harness.run(kind="system")
    harness.handle(events.Connected(machine("d")), events.Connected(machine("tiny", cpu=0.01)))
    harness.obey()
    harness.run(kind="system", command="new")
    while harness.obey_once():
        assert sum(each.active and each.progress.healthy for each in harness.live()) >= 3
    assert [(each.machine, each.version) for each in harness.live()] == [(name, 2) for name in "abcd"]


def test_stop_frees_the_room_and_remove_forgets_the_job(harness):
    harness.run(replicas=3, ports={"http": {}})
    harness.handle(events.Stop(key("web")))
    with pytest.raises(events.RefusedError, match="still has tasks"):
        harness.handle(events.Remove(key("web")))
    harness.obey()
    assert harness.states() == ["stopped"] * 3
    assert (harness.cell.columns.free == harness.cell.columns.capacity).all()
    harness.handle(events.Remove(key("web")))
    assert not harness.cell.jobs


def test_a_late_report_or_one_from_another_machine_changes_nothing(harness):
    harness.run()
    [first] = harness.live()
    harness.report(first, attempt=2, phase=Phase.RUNNING, pid=22)
    harness.report(first, attempt=1, phase=Phase.RUNNING, pid=11)
    harness.finish(first.__replace__(machine="c"))
    assert [each.progress.pid for each in harness.live()] == [22]
