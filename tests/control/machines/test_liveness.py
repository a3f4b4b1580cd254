import pytest

from packhorse.model import event as events
from packhorse.model.attempt import Phase
from tests.rigs.desk import Desk, key, machine


def test_a_silent_machine_is_unreachable_then_lost_and_its_task_moves():
    desk = Desk(machine("a"), machine("b"))
    desk.run()
    desk.obey()
    desk.silent = {"a"}
    desk.wait(59)
    assert (desk.cell.machines["a"].state, desk.homes()) == ("unreachable", ["a"])
    desk.wait(1)
    assert (desk.cell.machines["a"].state, desk.homes(), desk.live()[0].progress.attempt) == ("lost", ["b"], 2)

    desk.handle(events.Connected(machine("a")))
    name, told = desk.sent[-1]
    assert (name, told.whole, told.run) == ("a", True, [])


def test_a_task_that_was_not_replaced_is_adopted():
    desk = Desk(machine("a"))
    desk.run()
    desk.obey()
    before = desk.live()
    desk.silent = {"a"}
    desk.wait(100)
    assert desk.states() == ["pending"]
    desk.handle(events.Connected(machine("a")))
    assert (desk.live(), desk.states()) == (before, ["running"])


def test_a_move_does_not_renew_a_batch_tasks_retries():
    desk = Desk(machine("a"), machine("b"))
    desk.run(kind="batch", retries=3)
    desk.report(*desk.live(), attempt=3, failures=2, phase=Phase.RUNNING)
    desk.silent = {"a"}
    desk.wait(60)
    [slot] = desk.sent[-1][1].run[0].assignments
    assert (slot.attempt, slot.failures) == (4, 2)


def test_a_job_on_a_lost_machine_can_be_stopped():
    desk = Desk(machine("a"))
    desk.run()
    desk.silent = {"a"}
    desk.handle(events.Stop(key("web")))
    desk.wait(60)
    assert desk.view().summary().state == "stopped"


def test_the_masters_own_stall_is_not_held_against_machines():
    desk = Desk(machine("a"))
    desk.seconds += 3600
    desk.handle(events.Tick())
    assert desk.cell.machines["a"].state == "ready"


def test_a_name_can_be_taken_over_only_once_its_machine_is_lost():
    desk = Desk()
    desk.handle(events.Enrol("a", "first"), events.Connected(machine("a")), events.Enrol("a", "first"))
    with pytest.raises(events.RefusedError, match="already has a machine"):
        desk.handle(events.Enrol("a", "second"))
    desk.silent = {"a"}
    desk.wait(60)
    desk.handle(events.Enrol("a", "second"))
    assert {digest: each.subject for digest, each in desk.cell.holders.items()} == {"second": "machine:a"}


def test_a_lost_machines_name_is_kept_while_it_may_run_an_at_most_once_task():
    desk = Desk(machine("a", installation="first"))
    desk.run(at_most_once=True)
    desk.obey()
    desk.silent = {"a"}
    desk.wait(60)
    desk.handle(events.Connected(machine("b")))
    for claim in (events.Enrol("a", "second"), events.Connected(machine("a", installation="copy"))):
        with pytest.raises(events.RefusedError, match="packhorse retire a"):
            desk.handle(claim)
    assert (desk.homes(), "until `packhorse retire a`" in desk.view().summary().note) == (["a"], True)
    desk.handle(events.RemoveMachine("a"))
    assert desk.homes() == ["b"]


def test_a_task_on_a_silent_machine_says_that_the_brake_is_on():
    desk = Desk(*map(machine, "abcdef"))
    desk.run(constraints="machine == a")
    desk.silent = set("abcde")
    desk.wait(120)
    assert "5 of 6 machines are silent, so replacement has stopped" in desk.view().task(0).reason
    with pytest.raises(events.RefusedError, match="f is not silent"):
        desk.handle(events.Abandon(["a", "f"]))
    assert desk.cell.machines["a"].state == "unreachable"


def test_a_flicker_of_mass_silence_does_not_put_off_a_loss():
    desk = Desk(*map(machine, "abcd"))
    for silent in ("abc", "a") * 4:
        desk.silent = set(silent)
        desk.wait(17 if len(silent) > 1 else 1)
    assert desk.cell.machines["a"].state == "lost"


def test_time_at_a_crowded_door_is_hardly_held_against_machines():
    desk = Desk(machine("a"))
    for _ in range(200):
        desk.seconds += 1
        desk.handle(events.Tick(crowded=True))
    assert desk.cell.machines["a"].state == "ready"
