"""What a cell keeps up to date piece by piece equals what a cell that is loaded whole works out."""

import random

import numpy as np
import pytest

from packhorse.cell.cell import Cell, records_of
from packhorse.cell.occupants import TIER
from packhorse.model import event as events
from packhorse.model.taint import Effect, Taint
from packhorse.scheduler.affinity import in_conflict
from packhorse.scheduler.engine import explain
from packhorse.scheduler.static_filters import eligible
from tests.rigs.harness import Harness, key, machine


def anything(harness, rng):
    names = harness.cell.machine_names()
    match rng.randrange(6):
        case 0:
            name = rng.choice([f"m{len(names)}", f"m{len(names)}", rng.choice(names)])
            harness.handle(events.Connected(machine(name, cpu=rng.choice([4, 8]), zone=rng.choice("xyz"))))
        case 1:
            harness.handle(events.Retaint(rng.choice(names), [Taint("slow", effect=rng.choice(list(Effect)))]))
        case 2 | 3:
            rule = {"labels": {"tier": rng.choice("ab")}, "within": rng.choice(["machine", "zone"])}
            harness.run(
                f"j{rng.randrange(6)}",
                namespace=rng.choice(["default", "other"]),
                replicas=rng.choice([1, 2, 12]),
                labels={"tier": rng.choice("ab")},
                ports={"http": {}},
                resources={"cpu": rng.choice([0.1, 6])},
                **rng.choice([{}, {"anti_affinity": rule}, {"constraints": "zone != x"}]),
            )
        case 4 if harness.cell.jobs:
            harness.handle(events.Stop(rng.choice(list(harness.cell.jobs))))
        case _:
            harness.obey_once()


def facts(cell):
    rows, occupants = range(len(cell.machines)), cell.occupants
    jobs = {
        name: (eligible(cell, job).tolist(), explain(cell, job, None), [in_conflict(cell, job, row) for row in rows])
        for name, job in cell.jobs.items()
    }
    held = {each: np.delete(occupants.table[:, place], TIER).tolist() for each, place in occupants.place_of.items()}
    tenants = {name: (each.held, each.running, each.unfinished) for name, each in cell.tenants.items()}
    return jobs, held, tenants, cell.columns.free[: len(rows)].tolist(), cell.columns.domains("zone").codes.tolist()


@pytest.mark.parametrize("seed", range(8))
def test_a_cell_that_has_grown_equals_one_that_is_loaded_and_one_that_follows(seed):
    rng, harness = random.Random(seed), Harness(machine("m0", zone="x"))
    follower, followed = Cell(records_of(harness.cell), harness.settings, 0), len(harness.changes)
    for _ in range(50):
        anything(harness, rng)
        for change in harness.changes[followed:]:
            follower.apply(change)
        followed = len(harness.changes)
        assert facts(harness.cell) == facts(Cell(records_of(harness.cell), harness.settings, 0)) == facts(follower)


def test_the_jobs_that_repel_another_by_one_rule_give_one_reason():
    harness = Harness(machine("a"), machine("b"))
    for name in ("first", "second"):
        harness.run(name, labels={"name": name}, anti_affinity={"labels": {"tier": "loud"}}, resources={"cpu": 3})
    harness.run("loud", labels={"tier": "loud"})
    [refusal] = explain(harness.cell, harness.cell.jobs[key("loud")], 0).refusals
    assert (refusal.filter, refusal.removed, refusal.detail) == ("repelled", 2, "first (among other jobs)")
