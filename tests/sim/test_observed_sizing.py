"""Observed sizing, from the agents' readings to where tasks end up."""

import pytest

from tests.rigs.real import packhorse
from tests.rigs.scenario import homes, hosts, lives, play, reason, service, starts, use

SOON = {"history": "20m"}


def test_a_job_is_charged_its_request_for_a_day_and_then_its_use():
    idle = service("web", cpu=3, uses={"cpu": 0.5})
    result = play(idle, service("api", "1m", cpu=3.5), machines=hosts("a"), until="25h", settings={"lost_after": "10m"})
    assert 24 * 3600 < starts(result, "api")[0] < 24 * 3600 + 300


@pytest.mark.parametrize("cure", ["a new version", "rebalancing"])
def test_services_that_request_a_tenth_of_their_cpu_are_throttled_far_less_when_observed(cure):
    def throttled_s(sizing):
        fields = {"cpu": 0.1, "uses": {"cpu": 1}, "sizing": sizing, "observe": SOON}
        events = [service(f"s{n}", **fields) for n in range(14)]
        if cure == "rebalancing":
            events.append({"at": "30m", "rebalance": True})
        else:
            events += [service(f"s{n}", f"{30 + n}m", env={"V": "2"}, **fields) for n in range(14)]
        result = play(*events, machines=hosts("abcd"), until="3h", settings={"policy": "best-fit"})
        return sum(seconds for (seconds,) in lives(result, "cpu_throttled"))

    assert 0 < throttled_s("observed") < 0.66 * throttled_s("declared")


def test_growth_raises_the_charge_within_minutes_and_history_outlives_a_master():
    events = service("web", uses={"cpu": 0.2}, observe=SOON), {"at": "35m", "restart_master": True}
    probe = service("api", "43m", cpu=3.5)
    assert starts(play(*events, probe, machines=hosts("a"), until="44m"), "api")
    result = play(*events, use("40m", "web", cpu=2), probe, machines=hosts("a"), until="44m")
    assert "the most free is 2 cores" in reason(result, "api")


@pytest.mark.real
def test_the_example_of_services_that_ask_for_too_little_ends_on_enough_machines():
    timeline = packhorse("sim", "run", "examples/scenarios/underasking.yaml").stdout
    assert timeline.count("to relieve a machine") >= 3
    assert "4 of 4 machines in use" in timeline


def test_the_update_that_fixes_an_overfull_machine_goes_through_one_task_at_a_time():
    fields = {"cpu": 0.1, "memory": "128Mi", "replicas": 8, "observe": SOON}
    events = service("web", uses={"cpu": 1}, **fields), service("web", "30m", env={"V": "2"}, **fields)
    result = play(*events, machines=hosts("a"), until="35m")
    assert sorted(lives(result, "version", "end")) == [(1, "stopped")] * 8 + [(2, None)] * 8
    assert len(set(starts(result, "web")[8:])) == 8


def test_a_version_that_is_taken_back_takes_its_peak_of_memory_with_it():
    fields = {"replicas": 2, "limits": {"memory": "4Gi"}, "observe": SOON}
    events = service("web", **fields), service("web", "30m", uses={"memory": "5Gi"}, env={"V": "2"}, **fields)
    result = play(*events, service("api", "2h", memory="5Gi"), machines=hosts("a", memory="8Gi"), until="121m")
    assert ("oom",) in lives(result, "end")
    assert starts(result, "api") == [7200]


@pytest.mark.parametrize(
    "fields",
    [
        {"replicas": 6, "cpu": 2, "uses": {"cpu": 3}, "gang": True},
        {"replicas": 12, "cpu": 1.333},
        {"kind": "system", "cpu": 1, "uses": {"cpu": 12}},
    ],
)
def test_what_ran_on_some_machines_can_start_on_them_again(fields):
    gone = {"at": "30m", "taint": ["a", "b"], "taints": "old:evict"}, {"at": "31m", "add": hosts("cd", cpu=8)}
    machines = hosts("ab", cpu=8) + hosts("z", cpu=32) * ("kind" in fields)
    result = play(service("web", observe=SOON, **fields), *gone, machines=machines, until="35m")
    assert (result["pending"], {"c", "d"} - set(homes(result, "web"))) == ([], set())


def test_growth_lapses_for_a_job_that_it_keeps_waiting():
    events = service("web", uses={"cpu": 0.2}, observe={"history": "30m"}), use("3h", "web", cpu=5)
    gone = {"at": "183m", "taint": "a", "taints": "old:evict"}, {"at": "184m", "add": hosts("b")}
    result = play(*events, *gone, machines=hosts("a", cpu=8), until="4h")
    assert 210 * 60 < starts(result, "web")[1] < 230 * 60


def test_reserved_room_is_there_whatever_its_neighbours_have_grown_into():
    reserved = [{"name": "r", "reserved": [{"count": 1, "resources": {"cpu": 4, "memory": "4Gi"}}]}]
    owner = service("own", "30m", cpu=4, namespace="r", purchase="reserved")
    crowd = service("web", replicas=4, uses={"cpu": 1.5}, observe=SOON)
    result = play(crowd, owner, machines=hosts("a", cpu=8), until="31m", namespaces=reserved)
    assert starts(result, "own") == [1800]
