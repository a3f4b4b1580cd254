import json
import random

import pytest

from packhorse.formats.schema.problems import InvalidInputError
from packhorse.scheduler.queue import JobQueue
from packhorse.sim.invariants.placement import BrokenInvariantError
from tests.rigs.real import packhorse
from tests.rigs.scenario import lives, play, run

EXAMPLE = "examples/scenarios/zone-outage.yaml"


@pytest.mark.real
def test_the_output_is_the_same_under_any_hash_seed():
    outputs = {packhorse("sim", "run", EXAMPLE, "--json", env={"PYTHONHASHSEED": seed}).stdout for seed in ("1", "2")}
    [result] = map(json.loads, outputs)
    assert [each["job"] for each in result["pending"]] == ["cache"]
    assert "web v2 lost" in packhorse("sim", "run", EXAMPLE).stdout


@pytest.mark.real
def test_the_sharing_example_prints_the_expected_timeline():
    timeline = packhorse("sim", "run", "examples/scenarios/sharing.yaml").stdout
    for words in ("gives way to train", "5m40s  train in vision v1 started", "refused: one-more", "v1: 8 succeeded"):
        assert words in timeline


def test_attempts_behave_as_the_scenario_says():
    result = play(
        run(kind="batch", retries=1, behave={"startup": "2s", "runtime": "10s", "exit_code": 3}),
        run(name="slow", stop_grace="5s", behave={"shutdown": "1m"}),
        run(name="stuck", behave={"shutdown": "never", "healthy": False}),
        run(name="hog", resources={"memory": "1Gi"}, kind="batch"),
        {"at": "1m", "stop": "slow"},
        {"at": "1m", "stop": "stuck"},
        {"at": "2m", "job": "hog", "behave": {"usage": {"memory": "2Gi"}}},
    )
    assert sorted(lives(result, "job", "started", "healthy", "stopping", "ended", "end")) == [
        ("hog", 0, 0, None, 120, "oom"),
        ("slow", 0, 0, 60, 65, "stopped"),
        ("stuck", 0, None, 60, None, None),
        ("web", 0, 2, None, 10, "failed"),
        ("web", 10.5, 12.5, None, 20.5, "failed"),
    ]


def test_a_pinned_task_is_adopted_after_a_partition_and_a_restart_touches_nothing():
    result = play(
        run(constraints=["machine == a"]),
        {"at": "1m", "partition": ["a"]},
        {"at": "5m", "heal": ["a"]},
        {"at": "6m", "restart_master": True},
    )
    assert (lives(result, "attempt", "ended"), result["pending"]) == ([(1, None)], [])


def test_a_replaced_task_ends_when_its_machine_returns():
    result = play(run(), {"at": "65s", "partition": ["a"]}, {"at": "5m", "heal": ["a"]})
    assert lives(result, "machine", "started", "ended") == [("a", 0, 300), ("b", pytest.approx(120, abs=5), None)]


def test_a_quick_reboot_restarts_the_task_in_place():
    result = play(run(), {"at": "60s", "fail": ["a"]}, {"at": "70s", "recover": ["a"]})
    assert lives(result, "machine", "attempt", "end") == [("a", 1, "lost"), ("a", 2, None)]


def test_a_task_that_can_never_fit_is_one_record():
    result = play(run(constraints=["machine == a"], resources={"cpu": 8}), {"at": "5m", "restart_master": True})
    assert [each["outcome"] for each in result["decisions"]] == ["pending"]
    assert "It would fit with cpu: 4" in result["pending"][0]["reason"]


def test_a_refusal_is_recorded():
    assert "stop it first" in play(run(), run("1m", kind="batch"))["rejected"][0]["reason"]


def test_a_missed_wake_up_breaks_an_invariant(monkeypatch):
    monkeypatch.setattr(JobQueue, "wake_for", lambda self, rows: None)
    with pytest.raises(BrokenInvariantError, match="waits, but would fit"):
        play(run(kind="batch", replicas=3, resources={"cpu": 4}, behave={"runtime": "1m"}))


def test_a_wrong_scenario_names_each_place():
    with pytest.raises(InvalidInputError, match=r"(?s)events\[0\].run.replcas.*events\[1\].*exactly one of"):
        play(run(replcas=2), {"at": "1m"})
    with pytest.raises(InvalidInputError, match=r"(?s)no machine aa by then.*no job web has been run"):
        play({"at": "0s", "fail": ["aa"]}, {"at": "0s", "stop": "web"}, run("1m"))


@pytest.mark.parametrize("seed", range(25))
def test_random_scenarios_keep_the_invariants_and_end_with_every_service_whole(seed):
    rng, names, wanted = random.Random(seed), [f"m{n}" for n in range(6)], {}
    machines = [{"name": name, "cpu": 16.5, "memory": "64Gi", "zone": f"z{n % 3}"} for n, name in enumerate(names)]
    events = []
    for at in sorted(rng.sample(range(600), 30)):
        verb = rng.choice(
            ["run", "run", "run", "fail", "recover", "partition", "heal", "drain", "undrain", "restart_master"]
        )
        if verb == "run":
            name = rng.choice(["web", "api", "daemon", "work"])
            fields = {"daemon": {"kind": "system"}, "work": {"kind": "batch", "replicas": rng.randint(1, 9)}}.get(name)
            wanted[name] = fields = fields or {
                "replicas": rng.randint(0, 8),
                "update": {"max_surge": rng.randint(0, 2)},
            }
            behave = {"startup": "5s", "shutdown": "3s", "runtime": "40s" if name == "work" else None}
            events.append(
                run(
                    f"{at}s",
                    behave,
                    name=name,
                    command=f"v{rng.randrange(3)}",
                    resources={"cpu": 0.5 if name == "daemon" else rng.choice([1, 2])},
                    **fields,
                )
            )
        else:
            events.append({"at": f"{at}s", verb: True if verb == "restart_master" else rng.sample(names, 2)})
    events += [{"at": "10m", verb: names} for verb in ("recover", "heal", "undrain")]
    result = play(*events, machines=machines, until="19m", seed=seed)
    running = [each["job"] for each in result["attempts"] if each["ended"] is None]
    expected = [name for name, fields in wanted.items() if name != "work" for _ in range(fields.get("replicas", 6))]
    assert (sorted(running), result["pending"]) == (sorted(expected), [])


@pytest.mark.parametrize("faults", [[], [{"at": "1m", "restart_master": True}]])
def test_a_job_needs_nothing_set_up_for_its_secrets_or_host_access(faults):
    container = {"login": "registry", "mounts": {"/in": "/mnt"}, "privileged": True, "shared": {"/tmp": "tmp"}}
    fields = {"image": "app:1", "secrets": {"word": {"env": "WORD"}}, "ports": {"http": {"host": 80}}}
    job = run(namespace="shop", container=container, constraints=["os == linux", "arch == amd64"], **fields)
    result = play(job, *faults, until="2m")
    assert (result["rejected"], lives(result, "ended")) == ([], [(None,)])
