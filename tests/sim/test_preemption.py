import pytest

from packhorse.scheduler.allowance import PreemptionAllowance
from packhorse.sim.invariants.placement import BrokenInvariantError
from tests.rigs.scenario import batch, budget, hosts, lives, play, reason, run, starts, victims

OPEN = [budget(100)]


@pytest.mark.parametrize(
    ("low", "high", "evicted"),
    [(100, 110, True), (101, 110, False), (200, 299, False), (199, 209, True), (299, 309, True)],
)
def test_who_may_evict_whom(low, high, evicted):
    result = play(batch("low", priority=low), batch("high", "1m", priority=high), machines=hosts("a", 1))
    assert bool(victims(result)) == evicted


def test_the_gap_is_a_setting_and_a_job_can_decline():
    steps = batch("low", priority=100), batch("high", "1m", priority=150)
    assert victims(play(*steps, machines=hosts("a", 1), settings={"preemption_gap": 51})) == []
    polite = batch("high", "1m", priority=150, preemption={"evict_others": False})
    assert "evict_others: false" in reason(play(steps[0], polite, machines=hosts("a", 1)), "high")


def test_free_room_comes_before_preemption_and_before_a_preference():
    result = play(
        batch("low", cpu=4, priority=0, constraints="machine == a"),
        batch("high", "1m", replicas=5, priority=150, preferences="machine == a"),
    )
    assert (victims(result), sorted(lives(result, "machine", job="high"))) == ([(60, "low")], [("a",), *[("b",)] * 4])


def test_lower_priority_victims_are_preferred_to_fewer_victims():
    result = play(
        batch("small", replicas=4, priority=10, constraints="machine == a"),
        batch("large", cpu=4, priority=20, constraints="machine == b"),
        batch("high", "1m", cpu=4, priority=150),
        namespaces=OPEN,
    )
    assert victims(result) == [(60, "small")] * 4


def test_what_a_victim_leaves_over_serves_the_next_preemptor():
    result = play(
        batch("low", replicas=2, cpu=4, priority=10, behave={"shutdown": "20s"}),
        *(batch(f"high{n}", f"{60 + n}s", priority=150) for n in range(4)),
        namespaces=OPEN,
    )
    assert (len(victims(result)), [starts(result, f"high{n}") for n in range(4)]) == (1, [[80]] * 4)


@pytest.mark.parametrize(
    ("asked", "facts"),
    [
        ({"resources": {"gpu": 1}}, {"gpus": 1}),
        ({"resources": {"gpu_memory": "9Gi"}}, {"gpus": 1, "gpu_memory": "16Gi"}),
        ({"resources": {"custom": {"licence": 1}}}, {"custom": {"licence": 1}}),
        ({"resources": {"network": "6Gbit"}}, {}),
        ({"ports": {"http": {"host": 9000}}}, {}),
        ({"ports": {"http": {}}}, {"ports": 1}),
    ],
)
def test_any_kind_of_room_can_be_taken_over_and_is_waited_for(asked, facts):
    result = play(
        batch("bystander", priority=0),
        batch("low", priority=10, behave={"shutdown": "10s"}, **asked),
        batch("high", "1m", priority=150, **asked),
        machines=hosts("a", **facts),
    )
    assert (victims(result), starts(result, "high")) == ([(60, "low")], [70])


def test_a_victim_spends_no_retry_and_is_linked_to_its_preemptor():
    result = play(
        batch("low", priority=10, runtime="2m"), batch("high", "1m", priority=150, runtime="1m"), machines=hosts("a", 1)
    )
    assert lives(result, "attempt", "started", "end", job="low") == [(1, 0, "preempted"), (2, 120, "succeeded")]
    by_outcome = {(each["job"], each["outcome"]): each for each in result["decisions"]}
    assert by_outcome["low", "preempted"]["preempted_by"] == by_outcome["high", "placed"]["id"]


@pytest.mark.parametrize(
    ("fields", "shutdown", "promised", "given"),
    [
        ({"purchase": "spot"}, "1h", 120, 120),
        ({"purchase": "spot"}, "45s", 120, 45),
        ({}, "1h", 30, 30),
        ({"stop_grace": "1h"}, "1h", 300, 300),
        ({"preemption": {"notice": "5s"}}, "1h", 5, 5),
    ],
)
def test_the_notice_is_given_and_recorded(fields, shutdown, promised, given):
    result = play(
        batch("low", behave={"shutdown": shutdown}, **fields), run("1m", resources={"cpu": 1}), machines=hosts("a", 1)
    )
    [released] = [each for each in result["decisions"] if each["outcome"] == "released"]
    assert (released["notice_promised_s"], released["notice_given_s"]) == (promised, given)
    assert starts(result, "web") == [60 + given]


def test_a_preemptor_gives_up_on_a_victim_that_cannot_be_killed():
    result = play(
        batch("stuck", priority=10, behave={"shutdown": "never"}),
        batch("other", priority=20),
        batch("high", "1m", priority=150),
        machines=hosts("ab", 1),
        namespaces=OPEN,
    )
    assert [job for _, job in victims(result)] == ["stuck", "other"]
    assert starts(result, "high") == [pytest.approx(60 + 30 + 60, abs=3)]


def times(result):
    return [at for at, _ in victims(result)]


@pytest.mark.parametrize("restart", [[], [{"at": "2m", "restart_master": True}]])
@pytest.mark.parametrize(("stateful", "window"), [(False, 300), (True, 600)])
def test_the_budget_is_fifteen_percent_in_a_window_that_outlives_the_master(stateful, window, restart):
    result = play(
        batch("low", replicas=20, priority=10, namespace="team", stateful=stateful),
        batch("high", "1m", replicas=5, priority=150),
        *restart,
        machines=hosts("a", 20),
        until="12m",
    )
    assert times(result) == [60] * 3 + [60 + window + 1] * 2


@pytest.mark.parametrize(
    ("namespace", "preemptor", "expected"),
    [
        (budget(15), {"cpu": 2, "replicas": 2}, [60, 60, 361, 361]),
        (budget(15), {"cpu": 2, "replicas": 2, "gang": True}, [60] * 4),
        (budget(15, strict_budget=True), {}, []),
        (budget(25, strict_budget=True), {"cpu": 2}, []),
        (budget(25, strict_budget=True), {}, [60]),
    ],
)
def test_an_empty_window_admits_one_preemptors_victims_unless_it_is_strict(namespace, preemptor, expected):
    result = play(
        batch("low", replicas=4, priority=10),
        batch("high", "1m", priority=150, namespace="other", **preemptor),
        machines=hosts("a"),
        namespaces=[namespace],
    )
    assert times(result) == expected


def test_a_spent_budget_sends_the_preemptor_to_higher_victims():
    result = play(
        batch("lowest", replicas=2, priority=1, namespace="tight"),
        batch("low", replicas=2, priority=50),
        batch("high", "1m", replicas=2, priority=150),
        machines=hosts("a"),
        namespaces=OPEN,
        until="2m",
    )
    assert victims(result) == [(60, "lowest"), (60, "low")]


def test_a_job_tunes_its_budget_within_the_operators_bounds():
    steps = batch("low", priority=10, preemption={"budget": "0%"}), batch("high", "1m", priority=150)
    refused = play(*steps, machines=hosts("a", 1))
    assert "allows no preemption.budget under 15%" in refused["rejected"][0]["reason"]
    bounded = [{"name": "default", "job_bounds": {"min_budget": "0%"}}]
    assert starts(play(*steps, machines=hosts("a", 1), namespaces=bounded), "high") == []
    narrowed = play(
        *steps, {"at": "2m", "set_namespace": {"name": "default"}}, machines=hosts("a", 1), namespaces=bounded
    )
    assert starts(narrowed, "high") == [120]


TROUBLES = {
    "unhealthy": [
        {"at": "30s", "job": "web", "behave": {"healthy": False}},
        {"at": "2m", "job": "web", "behave": {"healthy": True}},
    ],
    "failing": [
        {"at": "30s", "job": "web", "behave": {"runtime": "100s", "exit_code": 1}},
        {"at": "2m", "job": "web", "behave": {"runtime": "1h"}},
    ],
    "pushed": [{"at": "2m", "error_rate": "21%"}],
}


@pytest.mark.parametrize(("trouble", "over_at"), [("unhealthy", 420), ("failing", 400), ("pushed", 420)])
def test_an_elevated_error_rate_stops_preemption_for_five_minutes(trouble, over_at):
    steps = run(resources={"cpu": 1}), batch("low", replicas=3), batch("high", "3m", priority=250), *TROUBLES[trouble]
    result = play(*steps, {"at": "4m", "restart_master": True}, machines=hosts("a"), namespaces=OPEN)
    assert times(result) == [pytest.approx(over_at, abs=1)]
    assert "error rate is elevated" in reason(play(*steps, machines=hosts("a"), until="4m"), "high")


@pytest.mark.parametrize(
    ("low", "namespace"),
    [({"purchase": "spot"}, {}), ({"priority": "best-effort"}, {}), ({}, {"error_rate_limit": "off"})],
)
def test_an_error_rate_does_not_shield_everything(low, namespace):
    result = play(
        batch("low", **low),
        {"at": "30s", "error_rate": "100%"},
        batch("high", "1m", priority=250),
        machines=hosts("a", 1),
        namespaces=[{"name": "default"} | namespace],
    )
    assert times(result) == [60]


@pytest.mark.parametrize("more", [{}, {"gang": True}])
def test_a_service_that_keeps_failing_shields_its_namespace_even_between_machines(more):
    result = play(
        run(behave={"runtime": "5s", "exit_code": 1}, **more),
        batch("low", cpu=3, constraints="machine == a"),
        batch("high", "6s", cpu=3, priority=250, constraints="machine == a", namespace="other"),
    )
    assert victims(result) == []


def test_evictions_and_a_fifth_of_tasks_failing_are_not_an_elevated_rate():
    result = play(
        run(replicas=4, resources={"cpu": 1}, priority=100),
        run(name="sick", resources={"cpu": 1}, priority=140, behave={"healthy": False}),
        batch("first", "1m", priority=110, runtime="10s"),
        batch("second", "2m", priority=110),
        machines=hosts("a", 5),
        namespaces=OPEN,
    )
    assert times(result) == [60, 120]


def test_a_system_job_makes_room_on_each_machine_and_raising_a_priority_counts_at_once():
    result = play(
        run(replicas=2, resources={"cpu": 4}),
        run("1m", name="daemon", kind="system", priority=100),
        run("2m", name="daemon", kind="system"),
        namespaces=OPEN,
    )
    assert (times(result), sorted(lives(result, "machine", job="daemon"))) == ([120, 120], [("a",), ("b",)])


def test_a_preemptor_keeps_its_spread():
    machines = [*hosts("ab", zone="z1"), *hosts("c", zone="z2")]
    result = play(
        batch("low", replicas=12), run("1m", replicas=2, resources={"cpu": 1}), machines=machines, namespaces=OPEN
    )
    assert ("c",) in lives(result, "machine", job="web")
    assert len(victims(result)) == 2


def test_the_simulator_catches_a_budget_that_is_not_kept(monkeypatch):
    monkeypatch.setattr(PreemptionAllowance, "spend", lambda self, victims: None)
    with pytest.raises(BrokenInvariantError, match="beyond its budget"):
        play(batch("low", replicas=8, priority=10), batch("high", "1m", replicas=4, priority=150))
