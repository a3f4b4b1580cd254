import pytest

from packhorse.model import event as events
from packhorse.model.attempt import End, Phase
from tests.rigs.desk import Desk, job_spec, key, machine


@pytest.fixture
def desk():
    return Desk(machine("a"), machine("b"), machine("c"))


def ids(desk, name="web"):
    return [each.id for each in desk.live(name)]


def test_the_same_job_twice_changes_nothing(desk):
    desk.run(replicas=2, env={"A": "1", "B": "2"})
    revision = desk.cell.counters.revision
    desk.run(replicas=2, env={"B": 2, "A": 1})
    assert desk.cell.counters.revision == revision


def test_a_refused_submission_admits_none_of_its_jobs(desk):
    desk.run()
    with pytest.raises(events.RefusedError, match="stop it first"):
        desk.handle(events.Submit([job_spec("other"), job_spec(kind="batch")]))
    assert list(desk.cell.jobs) == [key("web")]


def test_scaling_restarts_nothing(desk):
    desk.run(replicas=2)
    before = ids(desk)
    desk.handle(events.Scale(key("web"), 3))
    assert ids(desk)[:2] == before
    desk.handle(events.Scale(key("web"), 1))
    desk.obey()
    assert ids(desk) == before[:1]


def test_an_update_keeps_every_replica_served_with_one_to_spare(desk):
    desk.run(replicas=3)
    desk.obey()
    desk.run(replicas=3, env={"NEW": "1"})
    while True:
        assert {each.task for each in desk.live() if each.active and each.progress.healthy} == {0, 1, 2}
        assert len(desk.live()) <= 4
        if not desk.obey_once():
            break
    assert [(each.version, each.progress.attempt) for each in desk.live()] == [(2, 2)] * 3


def test_a_version_that_never_becomes_healthy_replaces_nothing_and_can_be_taken_back(desk):
    desk.run(replicas=3)
    desk.obey()
    before = ids(desk)
    desk.run(replicas=3, command="broken")
    desk.report(desk.live()[1], phase=Phase.RUNNING)
    assert [each.id for each in desk.live() if each.active and each.version == 1] == before
    desk.run(replicas=3)
    desk.obey()
    assert ids(desk) == before


def test_with_no_room_to_surge_one_task_goes_down_at_a_time(desk):
    desk.run(replicas=3, resources={"cpu": 3})
    desk.obey()
    desk.run(replicas=3, resources={"cpu": 4})
    while desk.obey_once():
        assert sum(each.active and each.progress.healthy for each in desk.live()) >= 2
    assert [each.version for each in desk.live()] == [2, 2, 2]


def test_nothing_is_stopped_for_a_version_that_no_machine_could_hold(desk):
    desk.run()
    desk.obey()
    desk.run(resources={"cpu": 64})
    desk.obey()
    assert [each.version for each in desk.live()] == [1]
    assert "replacement is pending" in desk.view().task(0).reason


def test_nothing_is_stopped_unless_that_makes_room_and_then_it_is():
    desk = Desk(machine("a"))
    desk.run("hog", kind="batch", priority=200, resources={"cpu": 2})
    desk.run(resources={"cpu": 2})
    desk.obey()
    desk.run(resources={"cpu": 3})
    desk.obey()
    assert [each.version for each in desk.live()] == [1]
    desk.finish(*desk.live("hog"))
    desk.obey()
    assert [each.version for each in desk.live()] == [2]


def test_a_batch_job_that_is_split_anew_starts_over(desk):
    desk.run(kind="batch")
    desk.finish(*desk.live())
    desk.run(kind="batch", replicas=2)
    assert desk.states() == ["starting", "starting"]


def test_a_finished_batch_job_runs_again_only_when_asked(desk):
    desk.run(kind="batch", replicas=2)
    first, second = desk.live()
    desk.finish(first)
    desk.finish(second, End.FAILED, 3)
    desk.run(kind="batch", replicas=2)
    assert (desk.states(), desk.view().summary().state) == (["succeeded", "failed"], "failed")
    desk.handle(events.Submit([job_spec(kind="batch", replicas=2)], again=True))
    assert desk.states() == ["starting", "starting"]


def test_a_changed_batch_task_waits_for_its_old_self_to_end(desk):
    desk.run(kind="batch")
    desk.run(kind="batch", command="other")
    assert [(each.version, each.active, each.withheld) for each in desk.live()] == [(1, False, False), (2, True, True)]
    desk.obey()
    assert [each.version for each in desk.live()] == [2]


def test_a_system_job_follows_the_machines_and_updates_one_at_a_time(desk):
    desk.run(kind="system")
    desk.handle(events.Connected(machine("d")), events.Connected(machine("tiny", cpu=0.01)))
    desk.obey()
    desk.run(kind="system", command="new")
    while desk.obey_once():
        assert sum(each.active and each.progress.healthy for each in desk.live()) >= 3
    assert [(each.machine, each.version) for each in desk.live()] == [(name, 2) for name in "abcd"]


def test_stop_frees_the_room_and_remove_forgets_the_job(desk):
    desk.run(replicas=3, ports={"http": {}})
    desk.handle(events.Stop(key("web")))
    with pytest.raises(events.RefusedError, match="still has tasks"):
        desk.handle(events.Remove(key("web")))
    desk.obey()
    assert desk.states() == ["stopped"] * 3
    assert (desk.cell.columns.free == desk.cell.columns.capacity).all()
    desk.handle(events.Remove(key("web")))
    assert not desk.cell.jobs


def test_a_late_report_or_one_from_another_machine_changes_nothing(desk):
    desk.run()
    [first] = desk.live()
    desk.report(first, attempt=2, phase=Phase.RUNNING, pid=22)
    desk.report(first, attempt=1, phase=Phase.RUNNING, pid=11)
    desk.finish(first.__replace__(machine="c"))
    assert [each.progress.pid for each in desk.live()] == [22]
