import pytest

from packhorse.control.reconcilers.base import ReconcileResult
from packhorse.control.reconcilers.gang import GangReconciler
from packhorse.sim.invariants.placement import BrokenInvariantError
from tests.rigs.scenario import batch, budget, hosts, lives, play, reason, run, starts, victims


def gang(at="0s", replicas=2, cpu=4, **fields):
    return batch("gang", at, replicas, cpu, gang=True, **fields)


def test_a_gang_waits_until_all_of_it_fits_and_holds_only_the_machines_that_it_needs():
    times = {"a": "1m", "b": "9m", "c": "2m"}
    steps = [
        batch(m, cpu=2, runtime=time, max_runtime=time, constraints=f"machine == {m}") for m, time in times.items()
    ]
    steps += [gang("1s"), batch("later", "2s", replicas=4)]
    result = play(*steps, machines=hosts("abc"), until="5m")
    assert sorted(lives(result, "machine", "started", job="gang")) == [("a", 120), ("c", 120)]
    assert lives(result, "machine", "started", job="later") == [("b", 2)] * 2
    assert "room for only 1 of its 2" in reason(play(*steps, machines=hosts("abc"), until="90s"), "gang")


@pytest.mark.parametrize("blocked", [gang("1s", replicas=3), batch("gang", "1s", cpu=5)])
def test_what_the_empty_cell_could_not_hold_blocks_nothing(blocked):
    result = play(batch("first", runtime="1h"), blocked, batch("later", "2s", replicas=7))
    assert (starts(result, "later"), starts(result, "gang")) == ([2] * 7, [])


def test_nothing_is_held_behind_services_that_will_never_end():
    result = play(run(replicas=2, resources={"cpu": 1}), gang("1s"), batch("later", "2s", replicas=6))
    assert starts(result, "later") == [2] * 6


@pytest.mark.parametrize("restart", [[], [{"at": "70s", "restart_master": True}]])
def test_a_gang_that_preempts_starts_as_one_when_its_last_victim_has_gone(restart):
    result = play(batch("low", cpu=4, priority=10, behave={"shutdown": "20s"}), gang("1m", priority=150), *restart)
    assert (victims(result), starts(result, "gang")) == ([(60, "low")], [80, 80])


def test_one_failure_stops_the_gang_and_each_run_spends_one_retry():
    result = play(gang(retries=2, runtime="1m", behave={"exit_code": 1, "shutdown": "5s"}))
    assert [attempt for (attempt,) in lives(result, "attempt")] == [1, 1, 2, 2, 3, 3]
    assert len(set(starts(result, "gang"))) == 3
    assert result["pending"] == []


def test_a_lost_machine_restarts_the_whole_gang_at_no_cost():
    result = play(gang(runtime="5m"), {"at": "1m", "fail": "a"}, machines=hosts("ab") + hosts("c", 5))
    assert sorted(lives(result, "attempt", "end")) == [(1, "lost"), (1, "stopped"), (2, "succeeded"), (2, "succeeded")]


def test_a_serving_gang_is_updated_and_drained_as_one_and_only_if_it_can_move():
    serving = {"gang": True, "replicas": 2, "resources": {"cpu": 4}}
    result = play(
        run(**serving), run("1m", command="y", **serving), {"at": "2m", "drain": "a"}, {"at": "3m", "add": hosts("c")}
    )
    assert lives(result, "started", "ended") == [(0, 60)] * 2 + [(60, 180)] * 2 + [(180, None)] * 2


def test_a_drain_moves_a_serving_gang_into_the_room_of_lower_work():
    serving = run(gang=True, replicas=2, resources={"cpu": 4})
    result = play(serving, batch("low", cpu=4), {"at": "1m", "drain": "a"}, machines=hosts("abc"))
    assert (starts(result, "web"), victims(result)) == ([0, 0, 60, 60], [(60, "low")])


def test_a_gang_that_must_share_a_rack_preempts_in_one():
    machines = [*hosts("ab", rack="r1"), *hosts("cd", rack="r2")]
    result = play(
        batch("kept", cpu=4, priority=190, constraints="machine == a"),
        batch("low", replicas=2, cpu=4, priority=10, constraints="rack == r2"),
        gang("1m", priority=150, together="require"),
        machines=machines,
        namespaces=[budget(100)],
    )
    assert sorted(lives(result, "machine", job="gang")) == [("c",), ("d",)]


def test_the_simulator_catches_a_gang_that_runs_in_part(monkeypatch):
    monkeypatch.setattr(GangReconciler, "_replace_tasks", lambda self, wanted: ReconcileResult())
    with pytest.raises(BrokenInvariantError, match="only part of the gang"):
        play(gang(), {"at": "1m", "taint": "a", "taints": "bad:evict"})


def test_a_gang_never_counts_on_a_task_that_was_started_for_a_gang_of_another_size():
    stuck = run("1m", {"healthy": False}, replicas=3, env={"V": "2"})
    result = play(run(gang=True), stuck, run("2m", gang=True, replicas=3), machines=hosts("abc"))
    assert [version for version, end in lives(result, "version", "end") if end is None] == [3, 3, 3]
