"""Random scenarios with many teams. The simulator checks safety throughout, and the test checks that all work ends."""

import random

import pytest

from tests.rigs.scenario import batch, budget, hosts, play, run

NAMES = [f"m{n}" for n in range(5)]
FAULTS = {"fail": "recover", "partition": "heal", "drain": "undrain"}


def random_job(rng, name, at, earlier):
    namespace = "abc"[int(name[1:]) % 3]
    purchase = rng.choice(["on_demand"] * 3 + ["spot", "reserved" if namespace == "a" else "internal"])
    fields = {
        "namespace": namespace,
        "purchase": purchase,
        "priority": rng.choice([0, 50, 100, 105, 150] + [200, 250, 300] * (purchase != "spot")),
        "replicas": rng.randint(1, 4),
        "resources": {"cpu": rng.choice([1, 1, 2, 4, 8]), "gpu": rng.choice([0, 0, 0, 0.5, 1, 2])},
        "ports": rng.choice([{}, {}, {"p": {}}, {"p": {"host": 9000}}]),
        "stateful": rng.random() < 0.1,
        "gang": rng.random() < 0.25,
    }
    if fields["gang"]:  # so that the empty cell holds it
        fields |= {"replicas": rng.randint(1, 2), "ports": {"p": {}}}
    elif int(name[1:]) % 5 == 0 and purchase != "reserved":  # where no reserved room can come to shut it out
        fields |= {"volumes": {"data": "data"}, "constraints": "zone == z1"}
    behave = {"shutdown": rng.choice(["0s", "5s", "1h"]), "startup": "2s"}
    if int(name[1:]) % 4 == 0:
        return run(f"{at}s", behave | {"healthy": rng.random() < 0.8}, name=name, **fields)
    before = [each for each in earlier if each["namespace"] == namespace and each.get("kind") and each["name"] < name]
    fields |= {
        "max_runtime": rng.choice([None, "3m"]),
        "over_quota": rng.choice(["refuse", "queue"]),
        "after": [
            {"job": each["name"], "until": "healthy"}
            for each in rng.sample(before, min(len(before), rng.random() < 0.2))
        ],
        "parallelism": None if fields["gang"] else rng.choice([None, 2]),
    }
    return batch(name, f"{at}s", runtime=f"{rng.randint(10, 150)}s", behave=behave, **fields)


def random_story(seed):
    rng, events, jobs = random.Random(seed), [], []
    for at in sorted(rng.sample(range(600), 45)):
        verb = rng.choice(["run"] * 14 + [*FAULTS, *FAULTS.values(), "restart_master", "error_rate"])
        if verb == "run":
            events.append(random_job(rng, f"j{rng.randrange(10, 34)}", at, jobs))
            jobs.append(events[-1]["run"])
        elif verb == "error_rate":
            events.append({"at": f"{at}s", verb: "50%", "namespace": rng.choice("abc")})
        else:
            events.append({"at": f"{at}s", verb: True if verb == "restart_master" else rng.choice(NAMES)})
    events += [{"at": "10m", verb: NAMES} for verb in FAULTS.values()]
    services = {job["name"]: job["namespace"] for job in jobs if "kind" not in job}
    events += [{"at": "12m", "stop": name, "namespace": namespace} for name, namespace in services.items()]
    reserved = {"count": 2, "resources": {"cpu": 4, "memory": "4Gi"}, "constraints": "zone == z0"}
    namespaces = [
        budget(rng.choice([15, 100]), "a", reserved=reserved),
        budget(rng.choice([0, 15, 50]), "b", quota={"batch": {"cpu": 16}, "production": {"tasks": 6}}),
        budget(50, "c", strict_budget=rng.random() < 0.5),
    ]
    machines = [host | {"zone": f"z{at % 2}"} for at, host in enumerate(hosts(NAMES, 8, gpus=2))]
    return play(*events, machines=machines, namespaces=namespaces, until="90m", seed=seed)


@pytest.mark.parametrize("seed", range(12))
def test_all_work_gets_done(seed):
    result = random_story(seed)
    assert [each for each in result["attempts"] if each["ended"] is None] == []
    assert result["pending"] == []
