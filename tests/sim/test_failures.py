"""Machines and masters that fail, in scenarios."""

import pytest

from tests.rigs.scenario import batch, hosts, lives, play, run, starts

ON_A = {"preferences": ["machine == a"]}


def cut(names, at="1m", until=None):
    return [{"at": at, "partition": names}, *([{"at": until, "heal": names}] if until else [])]


def fleet(count, **facts):
    """`facts` give each machine's attributes from its number."""
    return [
        host | {name: f"{name}{of(number)}" for name, of in facts.items()}
        for number, host in enumerate(hosts([f"m{n}" for n in range(count)], cpu=64))
    ]


def replaced(result):
    return sorted(started for started in starts(result, "web") if started)


def test_a_pinned_task_is_adopted_when_its_machine_returns():
    result = play(run(constraints="machine == a"), *cut("a", until="8m"))
    assert (lives(result, "machine", "started", "ended"), result["pending"]) == ([("a", 0, None)], [])


@pytest.mark.parametrize("masters", [1, 3])
@pytest.mark.parametrize(
    "fault", [{"restart_master": True}, {"kill_master": "3m"}, {"freeze_master": "3m"}, {"database_down": "3m"}]
)
def test_a_change_of_leader_touches_no_task(masters, fault):
    result = play(run(replicas=4), {"at": "1m"} | fault, run("2m", name="later"), masters=masters)
    assert lives(result, "started", "stopping", job="web") == [(0, None)] * 4
    assert starts(result, "later")[0] <= (125 if masters > 1 and "database_down" not in fault else 245)


def test_a_task_that_can_never_fit_makes_one_record_through_every_failure():
    upsets = [{"at": "2m", "restart_master": True}, *cut("b", "3m", "6m"), batch("other", "7m", runtime="10s")]
    result = play(run(constraints="machine == a", resources={"cpu": 8}), *upsets, until="1h")
    [record] = [each for each in result["decisions"] if each["job"] == "web"]
    assert (record["outcome"], "CPU" in record["reason"]) == ("pending", True)


@pytest.mark.parametrize("step", ["-1d", "1d"])
def test_a_clock_that_steps_around_a_failover_changes_nothing(step):
    drain = {"at": "30s", "drain": "a", "deadline": "1h"}
    upsets = {"at": "1m", "freeze_master": "1m"}, {"at": "61s", "step_clock": step}
    result = play(batch("long", runtime="30m", max_runtime="1h", **ON_A), run(), drain, *upsets, masters=3, until="20m")
    assert lives(result, "stopping", job="long") == [(None,)]


@pytest.mark.parametrize(("patience", "moves_at"), [("10s", 85), (None, 115), ("5m", 355)])
def test_a_job_sets_how_long_to_wait_for_a_silent_machine(patience, moves_at):
    """The silence counts from the last poll, which is up to 10 s before the cut."""
    assert replaced(play(run(lost_after=patience, **ON_A), *cut("a"))) == [pytest.approx(moves_at, abs=5)]


@pytest.mark.parametrize("fields", [{}, {"kind": "batch"}, {"gang": True}])
def test_an_at_most_once_task_waits_for_word_that_the_old_one_is_dead(fields):
    job = {"at_most_once": True} | ON_A | fields
    steps = run(behave={"shutdown": "5s"}, **job), *cut("a", until="20m"), run("5m", env={"V": "2"}, **job)
    [(_, old_end), (new_start, _)] = lives(play(*steps, until="30m"), "started", "ended")
    assert 1200 < old_end <= new_start


def test_a_machine_that_reboots_starts_nothing_that_has_been_replaced():
    result = play(run(**ON_A), {"at": "1m", "fail": "a"}, {"at": "5m", "recover": "a"})
    assert lives(result, "machine", "end") == [("a", "lost"), ("b", None)]


def test_a_quick_reboot_is_not_mistaken_for_a_task_that_runs_on():
    result = play(batch("work", **ON_A), {"at": "1m", "fail": "a"}, {"at": "70s", "recover": "a"})
    assert lives(result, "machine", "attempt", "end") == [("a", 1, "lost"), ("a", 2, None)]


@pytest.mark.parametrize("domain", ["zone", "rack"])
def test_half_of_the_cell_is_replaced_at_once_if_it_is_one_zone_or_rack(domain):
    machines, half = fleet(20, **{domain: lambda n: n % 2}), [f"m{n}" for n in range(0, 20, 2)]
    result = play(run(replicas=20, spread={domain: "prefer"}), *cut(half), machines=machines)
    assert replaced(result) == [pytest.approx(115, abs=5)] * 10


def test_mass_silence_slows_replacement():
    half = [f"m{n}" for n in range(10)]
    result = play(run(replicas=20), *cut(half), machines=fleet(20, rack=lambda n: n % 5), until="4m")
    assert replaced(result) == [110, 170, 230]


def test_near_total_silence_stops_replacement_and_stragglers_get_time_to_return():
    most = [f"m{n}" for n in range(16)]
    steps = run(replicas=20), *cut(most), {"at": "30m", "heal": most[:14]}, {"at": "30m40s", "heal": most[14]}
    result = play(*steps, machines=fleet(20), until="40m")
    assert replaced(result) == [pytest.approx(1861, abs=1)]


def test_an_operator_can_force_replacement_during_mass_silence():
    most = [f"m{n}" for n in range(16)]
    result = play(run(replicas=20), *cut(most), {"at": "5m", "abandon": most}, machines=fleet(20))
    assert replaced(result) == [300] * 16


def test_a_flapping_machine_is_passed_over_until_it_has_been_steady():
    flaps = [
        event
        for at in (10, 30, 50)
        for event in ({"at": f"{at}s", "kill_agent": "a"}, {"at": f"{at + 5}s", "start_agent": "a"})
    ]
    jobs = [run(at, name=name, **ON_A) for at, name in (("40s", "twice"), ("1m", "thrice"), ("12m", "steady"))]
    result = play(*flaps, *jobs, run("2m", name="pinned", constraints="machine == a"), until="15m")
    assert dict(lives(result, "job", "machine")) == {"twice": "a", "thrice": "b", "pinned": "a", "steady": "a"}


@pytest.mark.parametrize(
    "fault",
    [
        {"kill_shard": True},
        {"freeze_shard": "4s"},
        {"freeze_shard": "1m"},
        {"kill_writer": True},
        {"freeze_writer": "1m"},
    ],
)
def test_a_fault_of_a_shard_or_of_the_writer_restarts_no_task(fault):
    events = run(replicas=6), {"at": "1m"} | fault, batch("late", at="61s", replicas=6, runtime="1s")
    result = play(*events, machines=fleet(6), settings={"lost_after": "3s"})
    assert (lives(result, "attempt", "ended", job="web"), lives(result, "end", job="late")) == (
        [(1, None)] * 6,
        [("succeeded",)] * 6,
    )
