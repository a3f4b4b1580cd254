"""Which machines a service's clients are sent to while some machines are silent."""

import pytest

from packhorse.master.views.endpoints import serving
from tests.rigs.harness import key
from tests.rigs.scenario import hosts, run, world_of

SPREAD = {"ports": {"sql": {}}, "max_per_machine": 1}


def web(on):
    return run(replicas=len(on), constraints=f"machine in ({', '.join(on)})", **SPREAD)


def cut(names, at=30, until=None, apart=0):
    events = [{"at": f"{at + apart * n}s", "partition": name} for n, name in enumerate(names)]
    return events + [{"at": f"{until}s", "heal": name} for name in names if until]


def watch(*events, machines="abc", seconds=85, **rest):
    """The world, and each change to the machines of the job's endpoints from the tenth second on."""
    machines = hosts(machines) if isinstance(machines, str) else machines
    world, seen = world_of(*events, machines=machines, until=f"{seconds}s", **rest), []

    def look():
        homes = "".join(sorted(each.assignment.machine for each in serving(world.cell, world.cell.jobs[key("web")])))
        if world.clock.now_s >= 10 and not (seen and seen[-1][1] == homes):
            seen.append((world.clock.now_s, homes))

    world.clock.every(0.5, look)
    world.run()
    return world, seen


def states(seen):
    return [homes for _, homes in seen]


@pytest.mark.parametrize("at", [30, 30.1, 31.5, 32.9])
def test_a_machine_that_is_cut_off_leaves_the_endpoints_within_eight_seconds_and_keeps_its_task(at):
    world, seen = watch(web("abc"), *cut("a", at, until=55))
    assert states(seen) == ["abc", "bc", "abc"]
    assert 3 <= seen[1][0] - at <= 8
    assert [each.outcome for each in world.decisions] == ["placed"] * 3


def test_the_last_endpoints_stay():
    assert states(watch(web("ab"), *cut("ab", apart=15))[1]) == ["ab", "b", "ab"]


@pytest.mark.parametrize(("machines", "silent"), [("ab", "ab"), ("abcdef", "abcdef"), ("abcdef", "abc")])
def test_a_mass_silence_removes_no_endpoint_even_as_it_ends(machines, silent):
    assert states(watch(web(machines), *cut(silent, until=60), machines=machines)[1]) == [machines]


def test_a_machine_that_was_silent_before_a_mass_silence_stays_out():
    seen = watch(web("abcdef"), *cut("a"), *cut("bcde", 45), machines="abcdef")[1]
    assert states(seen) == ["abcdef", "bcdef"]


def test_the_loss_of_a_zone_is_no_mass_silence():
    _, seen = watch(web("abcde"), *cut("abc"), machines=hosts("abc", zone="x") + hosts("de", zone="y"))
    assert (states(seen)[-1], seen[-1][0] < 40) == ("de", True)


def test_idle_machines_that_answer_show_that_a_silence_is_no_mass_one():
    _, seen = watch(web("abcd"), *cut("abc", 36), machines="abcdefghijkl")
    assert (states(seen)[-1], seen[-1][0] < 55) == ("d", True)


@pytest.mark.parametrize("fault", [{"restart_master": True}, {"kill_master": "20s"}, {"freeze_master": "20s"}])
@pytest.mark.parametrize("masters", [1, 3])
def test_a_change_of_leader_changes_no_endpoint(fault, masters):
    assert states(watch(web("abc"), *cut("a"), {"at": "45s"} | fault, masters=masters)[1]) == ["abc", "bc"]


def test_a_machine_that_fails_with_the_leader_leaves_the_endpoints_too():
    assert states(watch(web("abc"), *cut("a"), {"at": "31s", "restart_master": True})[1]) == ["abc", "bc"]


def test_a_restart_of_an_agent_changes_no_endpoint():
    restart = {"at": "32.9s", "kill_agent": "a"}, {"at": "37.9s", "start_agent": "a"}
    assert states(watch(web("abc"), *restart)[1]) == ["abc"]


def test_only_machines_with_a_services_endpoint_are_polled_often():
    others = run(name="exporter", kind="system", ports={"metrics": {}}), run(name="worker", replicas=4)
    world, _ = watch(web("ab"), *others, machines="abcd", seconds=15)
    assert world.cell.observed.serving == {"a", "b"}
