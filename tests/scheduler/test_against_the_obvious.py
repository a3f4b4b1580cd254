"""Compares the fast engine with a slow, obvious one that shares no code with it."""

import math
import random
from collections import Counter
from fractions import Fraction
from itertools import combinations

import pytest

from packhorse.control.placement import bookings
from packhorse.model import event as events
from packhorse.model.attempt import Assignment
from packhorse.model.job import Kind
from packhorse.model.quantities import GIB
from packhorse.model.taint import Taint
from packhorse.scheduler import sampling
from packhorse.scheduler.sampling import filter_rows
from tests.rigs.harness import Harness, job_spec, key, machine


@pytest.fixture(autouse=True)
def no_bookings(monkeypatch):
    """Turn off bookings. They keep tasks out of room that would fit, and the obvious engine does not model them."""
    monkeypatch.setattr(bookings, "_MOST_BOOKED", 0)


def share(asked, host):
    by_memory = Fraction(asked.gpu_memory_bytes, host.gpu_memory_bytes or 1)
    return max(Fraction(min(asked.gpu_milli, 1000), 1000), by_memory)


def holds(host, spec, others):
    """`others` are (spec, assignment) pairs."""
    asked, requests = spec.resources, [spec.resources, *(each.resources for each, _ in others)]
    amounts = all(
        sum(getattr(each, name) for each in requests) <= getattr(host, name)
        for name in ("cpu_milli", "memory_bytes", "disk_bytes", "network_bps")
    )
    custom = all(
        sum(dict(each.custom).get(name, 0) for each in requests) <= host.custom.get(name, 0) for name, _ in asked.custom
    )
    used = [
        sum(share(each.resources, host) for each, placed in others if device in placed.gpus)
        for device in range(host.gpus)
    ]
    gpus = sum(each + share(asked, host) <= 1 for each in used) >= asked.gpu_devices
    taken, fixed = (
        {port for _, placed in others for port in placed.ports},
        {each.host for each in spec.ports.values() if each.host},
    )
    ports = not taken & fixed and len(set(host.port_range) - taken - fixed) >= len(spec.ports) - len(fixed)
    return amounts and custom and gpus and ports


def is_eligible(record, spec):
    host, facts = record.spec, record.spec.attributes()
    return (
        record.state == "ready"
        and not record.draining
        and host.dedicated_to in ("", spec.namespace)
        and all(any(test.passes(facts.get(test.key)) for test in rule.any_of) for rule in spec.constraints)
        and all(taint.effect == "avoid" or taint.key in spec.tolerations for taint in record.all_taints)
        and (not spec.resources.gpu_models or host.gpu_model in spec.resources.gpu_models)
        and holds(host, spec, [])
    )


def feasible(machines, placed, spec):
    """Return the machines that may take one more task. `placed` has every live (spec, assignment) pair."""

    def value(name, attribute):
        host = machines[name].spec
        return (host.zone, host.rack) if attribute == "rack" else host.attributes().get(attribute)

    def near(name, within, names):
        return value(name, within) is not None and value(name, within) in {value(each, within) for each in names}

    def hosts_of(labels):
        return [
            each.machine
            for theirs, each in placed
            if theirs.name != spec.name and labels.items() <= theirs.labels.items()
        ]

    eligible = [name for name, record in machines.items() if is_eligible(record, spec)]
    own = [each.machine for theirs, each in placed if theirs.name == spec.name and each.active]

    def spreads(name):
        if spec.max_per_machine and own.count(name) >= spec.max_per_machine:
            return False
        if spec.spread.host == "require" and own.count(name) >= math.ceil(spec.replicas / len(eligible)):
            return False
        if (
            spec.spread.zone == "require"
            and spec.replicas > 1
            and len({value(each, "zone") for each in eligible} - {None}) > 1
        ):
            zones = {value(each, "zone") for each in [*own, name]} - {None}
            if len(zones) + spec.replicas - len(own) - 1 < 2 and (
                value(name, "zone") is None or near(name, "zone", own)
            ):
                return False
        for attribute, skew in spec.spread.max_skew.items():
            there = Counter(value(each, attribute) for each in own)
            fewest = min((there[each] for each in {value(each, attribute) for each in eligible} - {None}), default=0)
            if value(name, attribute) is None or there[value(name, attribute)] + 1 - fewest > skew:
                return False
        return True

    def sociable(name):
        repelled = any(
            near(name, rule.within, [each.machine])
            for theirs, each in placed
            for rule in theirs.anti_affinity
            if rule.labels.items() <= spec.labels.items()
        )
        return (
            not repelled
            and all(near(name, rule.within, hosts_of(rule.labels)) for rule in spec.affinity)
            and not any(near(name, rule.within, hosts_of(rule.labels)) for rule in spec.anti_affinity)
        )

    return {
        name
        for name in eligible
        if holds(machines[name].spec, spec, [pair for pair in placed if pair[1].machine == name])
        and spreads(name)
        and sociable(name)
    }


def some_machine(rng, name):
    return machine(
        name,
        cpu=rng.choice([2, 4, 8]),
        memory_gib=rng.choice([4, 16]),
        disk_bytes=rng.choice([0, 10]) * GIB,
        network_bps=10**9,
        gpus=rng.choice([0, 0, 1, 4]),
        gpu_model=rng.choice(["T4", "A100"]),
        gpu_memory_bytes=rng.choice([16, 40]) * GIB,
        last_port=20_000 + rng.randrange(4),
        zone=rng.choice(["a", "a", "b", "c", ""]),
        rack=rng.choice(["r1", "r2", "r3"]),
        custom=rng.choice([{}, {"licence": 3}]),
        taints=rng.choice([()] * 5 + [(Taint.parse("t"),), (Taint.parse("t:avoid"),)]),
        dedicated_to=rng.choice([""] * 9 + ["other"]),
    )


def some_job(rng, name, **fixed):
    def sometimes(chance, *choices):
        return rng.choice(choices) if rng.random() < chance else None

    gpu = (
        sometimes(0.35, {"gpu": 0.3}, {"gpu": 0.5}, {"gpu": 1}, {"gpu": 2, "gpu_model": "A100"}, {"gpu_memory": "9Gi"})
        or {}
    )
    rule = {"labels": {"app": rng.choice("xy")}, "within": rng.choice(["machine", "zone"])}
    labels = sometimes(0.4, {"app": "x"}, {"app": "y"})
    fields = dict(  # noqa: C408
        priority=100,
        kind=rng.choice(["service", "batch"]),
        replicas=rng.randint(1, 7),
        resources={
            "cpu": rng.choice([0.5, 1, 3]),
            "memory": rng.choice(["1Gi", "5Gi"]),
            "disk": sometimes(0.2, "4Gi"),
            "network": sometimes(0.2, "600Mbit"),
            "custom": sometimes(0.1, {"licence": 2}),
        }
        | gpu,
        ports=sometimes(0.3, {"a": {}}, {"a": {}, "b": {"host": 20_001}}, {"a": {"host": 80}}),
        constraints=sometimes(0.3, "zone in (a, b)", "rack != r1", "zone not exists or rack == r2"),
        preferences=sometimes(0.2, "zone == a"),
        tolerations=sometimes(0.3, "t"),
        labels=labels,
        affinity=sometimes(0.1 * (labels != rule["labels"]), rule),
        anti_affinity=sometimes(0.15, rule),
        max_per_machine=sometimes(0.15, 1, 2),
        spread=sometimes(0.3, {"host": "prefer"}, {"max_skew": {"rack": 1}}, {"zone": "require"}),
        policy=rng.choice(
            ["hybrid", "hybrid", "best-fit", "e-pvm", "random", "round-robin", [{"spread": "rack"}, {"binpack": "cpu"}]]
        ),
    )
    return job_spec(name, **fields | fixed)


def play(seed, check=False, **settings):
    rng = random.Random(seed)
    harness = Harness(*(some_machine(rng, f"m{n}") for n in range(rng.randint(2, 14))), **settings)
    cell, placed, seen = harness.cell, {}, 0
    for turn in range(25):
        batch = [each for job in cell.jobs.values() if job.spec.kind is Kind.BATCH for each in job.live()]
        if (roll := rng.random()) < 0.55 or not cell.jobs:
            harness.handle(events.Submit([some_job(rng, f"j{turn}")]))
        elif roll < 0.65:
            harness.handle(events.Connected(some_machine(rng, f"new{turn}")))
        elif roll < 0.85 or not batch:
            harness.handle(events.Stop(key(rng.choice(list(cell.jobs)).name)))
            harness.obey()
        else:
            harness.finish(rng.choice(batch))
        if not check:
            continue
        for change in (each for each in harness.changes[seen:] if isinstance(each, Assignment)):
            spec = cell.jobs[change.job].spec
            if change.id not in placed:
                assert change.machine in feasible(cell.machines, list(placed.values()), spec)
            placed[change.id] = spec, change
            if not change.live:
                del placed[change.id]
        seen = len(harness.changes)
        for name, record in cell.machines.items():
            here = [pair for pair in placed.values() if pair[1].machine == name]
            assert all(
                sum(share(spec.resources, record.spec) for spec, each in here if device in each.gpus)
                <= (device < record.spec.gpus)
                for device in range(4)
            )
            assert max(Counter(port for _, each in here for port in each.ports).values(), default=1) == 1
        for job in (job for job in cell.jobs.values() if not job.job.stopped):
            slow = feasible(cell.machines, list(placed.values()), job.spec)
            assert not (job.scheduling.waiting and slow), "a task waits although it fits"
            if len(job.current_rows()) < job.spec.replicas:
                assert {
                    name for name, room in zip(cell.machines, filter_rows(cell, job).room, strict=True) if room
                } == slow
            # With no task placed yet, the feasible set is far from empty, and must be the same too.
            fresh = type(job)(job.job.__replace__(spec=job.spec.__replace__(name="probe")))
            fast = {name for name, room in zip(cell.machines, filter_rows(cell, fresh).room, strict=True) if room}
            assert fast == feasible(cell.machines, list(placed.values()), fresh.spec)
    assert "error" not in {each.cause for each in harness.decisions}
    return [(each.job, each.task, each.machine) for each in harness.decisions]


@pytest.mark.parametrize("seed", range(40))
def test_the_same_feasible_set_nothing_overfull_no_rule_broken_and_nothing_pending_that_fits(seed):
    assert play(seed, check=True)


@pytest.mark.parametrize("seed", range(40, 60))
def test_sampling_also_breaks_no_rule_and_leaves_nothing_pending_that_fits(seed, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLED_ABOVE_MACHINES", 1)
    monkeypatch.setattr(sampling, "_FEASIBLE_WANTED", 0)
    assert play(seed, check=True, equivalence_classes=bool(seed % 2))


@pytest.mark.parametrize("seed", range(60, 80))
def test_the_score_cache_changes_no_placement(seed):
    assert play(seed) == play(seed, score_cache=False)


@pytest.mark.parametrize("seed", range(30))
def test_a_preemptor_takes_the_lowest_and_fewest_victims_that_any_machine_offers(seed):
    rng, alone = random.Random(seed), {"affinity": None, "anti_affinity": None}
    harness = Harness(*(some_machine(rng, f"m{n}") for n in range(6)))
    harness.namespace(preemption_budget="100%")
    for n in range(25):
        polite = {"priority": rng.choice([0, 10, 20, 145]), "preemption": {"evict_others": False}}
        harness.handle(events.Submit([some_job(rng, f"low{n}", **polite, **alone)]))
    for n in range(6):
        spec = some_job(rng, f"high{n}", kind="batch", replicas=1, priority=150, **alone)
        placed = [(job.spec, each) for job in harness.cell.jobs.values() for each in job.live()]
        costs = []
        for name in feasible(harness.cell.machines, [], spec):
            here = [pair for pair in placed if pair[1].machine == name]
            lower = [pair for pair in here if pair[0].priority <= 140]
            for gone in (each for size in range(len(lower) + 1) for each in combinations(lower, size)):
                if holds(harness.cell.machines[name].spec, spec, [pair for pair in here if pair not in gone]):
                    costs.append((max((theirs.priority for theirs, _ in gone), default=-1), len(gone)))
        seen = len(harness.decisions)
        harness.handle(events.Submit([spec]))
        taken = [each.priority for each in harness.decisions[seen:] if each.outcome == "preempted"]
        assert ((max(taken, default=-1), len(taken)) if harness.homes(spec.name) else None) == min(costs, default=None)
        harness.obey()


@pytest.mark.parametrize("seed", range(10))
def test_among_many_small_victims_none_is_taken_needlessly(seed):
    rng, harness = random.Random(seed), Harness(machine("a", cpu=32, memory_gib=64))
    for n in range(80):
        resources = {"cpu": rng.choice([0.25, 0.5, 2]), "memory": rng.choice(["256Mi", "1Gi", "4Gi"])}
        harness.run(f"low{n}", kind="batch", priority=rng.choice([1, 2, 3]), resources=resources)
    harness.run(resources={"cpu": rng.choice([3, 20]), "memory": rng.choice(["9Gi", "40Gi"])})
    everyone = [(job.spec, each) for job in harness.cell.jobs.values() for each in job.live() if job.key != key("web")]
    staying, gone = [pair for pair in everyone if pair[1].active], [pair for pair in everyone if pair[1].stop]
    host, spec = harness.cell.machines["a"].spec, harness.job().spec
    highest = max(theirs.priority for theirs, _ in gone)
    assert holds(host, spec, staying)
    assert not any(holds(host, spec, [*staying, pair]) for pair in gone)
    assert not holds(host, spec, [pair for pair in everyone if pair[0].priority >= highest])


def test_a_sample_finds_every_one_of_many_zones_when_the_job_needs_them():
    harness = Harness(*(machine(f"m{n}", zone=f"z{n if n < 10 else 10 + n % 30}") for n in range(3000)))
    harness.run(replicas=40)
    assert len({harness.cell.machines[name].spec.zone for name in harness.homes()}) == 40
    assert harness.decisions[0].grounds.funnel.examined < 500


def test_a_sample_misses_neither_a_tiny_zone_nor_the_one_preferred_machine():
    harness = Harness(*(machine(f"m{n}", zone="tiny" if n == 777 else "vast") for n in range(3000)))
    harness.run(replicas=2)
    harness.run("picky", preferences="machine == m1234")
    assert ("m777" in harness.homes(), harness.homes("picky")) == (True, ["m1234"])
    assert all(each.grounds.funnel.examined < 500 for each in harness.decisions)
