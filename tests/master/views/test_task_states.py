"""The states that are kept between two views of a job are those that a fresh look would find."""

import random

import pytest

from packhorse.model import event as events
from packhorse.model.attempt import End
from tests.rigs.harness import Harness, key, machine


def anything(harness, rng, job):
    name, live = rng.choice(harness.cell.machine_names()), harness.live()
    match rng.randrange(11):
        case 0:
            sized = {} if job["kind"] == "system" else {"replicas": rng.randrange(17, 60)}
            harness.run(**job | sized, env={"V": str(rng.randrange(2))})
        case 1 | 2 | 3:
            harness.obey_once()
        case 4 if live:
            harness.finish(rng.choice(live), rng.choice([End.SUCCEEDED, End.FAILED]))
        case 5:
            harness.handle(events.Drain([name], rng.random() < 0.5))
        case 6:
            harness.handle(events.Disconnected(name), events.Abandon([name]))
        case 7:
            harness.handle(events.Connected(harness.cell.machines[name].spec))
        case 8 if rng.random() < 0.3:
            harness.handle(events.Stop(key("web")))
        case 9:
            harness.run("rival", namespace="other", priority=300, replicas=rng.randrange(9), resources={"cpu": 2})
        case _:
            harness.wait(rng.choice([1, 1, 40]))


@pytest.mark.parametrize("kind", ["service", "batch", "system"])
@pytest.mark.parametrize("seed", range(6))
def test_kept_states_agree_with_fresh_ones(kind, seed):
    rng, harness = random.Random(seed), Harness(*(machine(f"m{at}", cpu=2) for at in range(20)))
    job = {"kind": kind, "resources": {"cpu": 1}}
    harness.run(**job, replicas=1 if kind == "system" else 30)
    for _ in range(80):
        anything(harness, rng, job)
        kept = harness.view().summary(), harness.states()
        tally = harness.job().tallies.pop("status", None)
        assert (harness.view().summary(), harness.states()) == kept
        harness.job().tallies.update({"status": tally} if tally else {})
