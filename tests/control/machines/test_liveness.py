import pytest

from packhorse.model import event as events
from packhorse.model.attempt import Phase
from packhorse.model.machine import AgentVersion
from tests.rigs.harness import Harness, key, machine


def test_a_silent_machine_is_unreachable_then_lost_and_its_task_moves():
    harness = Harness(machine("a"), machine("b"))
    harness.run()
    harness.obey()
    harness.silent = {"a"}
    harness.wait(59)
    assert (harness.cell.machines["a"].state, harness.homes()) == ("unreachable", ["a"])
    harness.wait(1)
    assert (harness.cell.machines["a"].state, harness.homes(), harness.live()[0].progress.attempt) == ("lost", ["b"], 2)

    harness.handle(events.Connected(machine("a")))
    name, told = harness.sent[-1]
    assert (name, told.whole, told.run) == ("a", True, [])


def test_a_task_that_was_not_replaced_is_adopted():
    harness = Harness(machine("a"))
    harness.run()
    harness.obey()
    before = harness.live()
    harness.silent = {"a"}
    harness.wait(100)
    assert harness.states() == ["pending"]
    harness.handle(events.Connected(machine("a")))
    assert (harness.live(), harness.states()) == (before, ["running"])


def test_a_move_does_not_renew_a_batch_tasks_retries():
    harness = Harness(machine("a"), machine("b"))
    harness.run(kind="batch", retries=3)
    harness.report(*harness.live(), attempt=3, failures=2, phase=Phase.RUNNING)
    harness.silent = {"a"}
    harness.wait(60)
    [slot] = harness.sent[-1][1].run[0].assignments
    assert (slot.attempt, slot.failures) == (4, 2)


def test_a_job_on_a_lost_machine_can_be_stopped():
    harness = Harness(machine("a"))
    harness.run()
    harness.silent = {"a"}
    harness.handle(events.Stop(key("web")))
    harness.wait(60)
    assert harness.view().summary().state == "stopped"


def test_the_masters_own_stall_is_not_held_against_machines():
    harness = Harness(machine("a"))
    harness.seconds += 3600
    harness.handle(events.Tick())
    assert harness.cell.machines["a"].state == "ready"


def test_a_name_can_be_taken_over_only_once_its_machine_is_lost():
    harness = Harness()
    harness.handle(events.Enrol("a", "first"), events.Connected(machine("a")), events.Enrol("a", "first"))
    with pytest.raises(events.RefusedError, match="already has a machine"):
        harness.handle(events.Enrol("a", "second"))
    harness.silent = {"a"}
    harness.wait(60)
    harness.handle(events.Enrol("a", "second"))
    assert {digest: each.subject for digest, each in harness.cell.holders.items()} == {"second": "machine:a"}


def test_a_lost_machines_name_is_kept_while_it_may_run_an_at_most_once_task():
    harness = Harness(machine("a", installation="first"))
    harness.run(at_most_once=True)
    harness.obey()
    harness.silent = {"a"}
    harness.wait(60)
    harness.handle(events.Connected(machine("b")))
    for claim in (events.Enrol("a", "second"), events.Connected(machine("a", installation="copy"))):
        with pytest.raises(events.RefusedError, match="packhorse retire a"):
            harness.handle(claim)
    assert (harness.homes(), "until `packhorse retire a`" in harness.view().summary().note) == (["a"], True)
    harness.handle(events.RemoveMachine("a"))
    assert harness.homes() == ["b"]


def test_a_task_on_a_silent_machine_says_that_the_brake_is_on():
    harness = Harness(*map(machine, "abcdef"))
    harness.run(constraints="machine == a")
    harness.silent = set("abcde")
    harness.wait(120)
    assert "5 of 6 machines are silent, so replacement has stopped" in harness.view().task(0).reason
    with pytest.raises(events.RefusedError, match="f is not silent"):
        harness.handle(events.Abandon(["a", "f"]))
    assert harness.cell.machines["a"].state == "unreachable"


def test_a_moment_of_mass_silence_does_not_put_off_a_loss():
    harness = Harness(*map(machine, "abcd"))
    for silent in ("abc", "a") * 4:
        harness.silent = set(silent)
        harness.wait(17 if len(silent) > 1 else 1)
    assert harness.cell.machines["a"].state == "lost"


def test_time_in_which_the_master_turns_agents_away_hardly_counts_as_silence():
    harness = Harness(machine("a"))
    for _ in range(200):
        harness.seconds += 1
        harness.handle(events.Tick(crowded=True))
    assert harness.cell.machines["a"].state == "ready"


def test_a_new_agent_version_is_kept_while_the_machine_is_away_and_disturbs_no_task():
    harness = Harness(machine("a"))
    harness.run()
    harness.obey()
    before, upgraded = harness.live(), AgentVersion("2.0", 2)
    harness.handle(events.Connected(machine("a"), agent=upgraded), events.Disconnected("a"))
    assert harness.cell.machines["a"].agent == upgraded
    harness.handle(events.StatusReported("a"))
    assert (harness.cell.machines["a"].agent, harness.live()) == (upgraded, before)
