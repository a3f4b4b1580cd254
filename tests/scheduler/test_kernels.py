"""Compares each compiled kernel with a slow, obvious version."""

import math
import random

import numpy as np
import pytest
from msgspec import structs

from packhorse.cell.fit import Machines
from packhorse.cell.loads import WIDTH, count_within, peaks
from packhorse.cell.need import WHOLE_DEVICE
from packhorse.scheduler import kernels
from packhorse.scheduler.domains import _allowed, cheapest, without
from packhorse.scheduler.levelling import _level, hourly_loads
from packhorse.scheduler.pick import _lowest_three
from packhorse.scheduler.policies.hybrid import Hybrid, _add_neighbour_costs, _gpus_are_cheap
from packhorse.scheduler.policy import Task
from packhorse.scheduler.rebalance import emptying
from packhorse.scheduler.sampling import filter_rows
from packhorse.scheduler.spread import _within_skew
from packhorse.scheduler.stranding import gpu_cost, stranded
from tests.rigs.harness import Harness, machine


def usable(mix, model, cpu, memory, gaps):
    """Return what a machine's room is worth to the mix."""
    values, (per_core, per_byte, _, _, per_device) = np.array(mix.gap_values or np.linspace(0, 1, 1001)), mix.prices
    total = 0.0
    for shape in mix.shapes:
        asked = shape.resources
        tasks = min((cpu + 0.5) / asked.cpu_milli, (memory + 0.5) / asked.memory_bytes)
        if tasks < 1 or (asked.gpu_models and model not in asked.gpu_models):
            continue
        fitting = sum(gap >= min(asked.gpu_milli, 1000) for gap in gaps) >= asked.gpu_devices
        gpus = {0: 0, 1: sum(values[gap] for gap in gaps)}.get(asked.gpu_devices, gaps.count(1000) * fitting)
        cost = gpu_cost(asked.gpu_milli, values)
        one_more = (per_core * cpu + per_byte * memory) * fitting + per_device * gpus
        worth = per_core * asked.cpu_milli + per_byte * asked.memory_bytes + per_device * cost
        filled = worth * min(tasks, gpus / cost if cost else math.inf)
        total += shape.weight * (kernels.ONE_MORE * one_more + (1 - kernels.ONE_MORE) * filled)
    return total


def unfillable(mix, cpu, memory):
    """Return the value of what is left after filling the room with the shape that suits it best."""
    plain, (per_core, per_byte, *_) = [each for each in mix.shapes if not each.resources.gpu_milli], mix.prices
    fills = [
        min(cpu // each.resources.cpu_milli, memory // each.resources.memory_bytes)
        * (per_core * each.resources.cpu_milli + per_byte * each.resources.memory_bytes)
        * min(4 * each.tasks / max(other.tasks for other in plain), 1)
        for each in plain
    ]
    return per_core * cpu + per_byte * memory - max(fills, default=0)


@pytest.mark.parametrize("seed", range(10))
def test_stranding_costs(seed):
    rng = random.Random(seed)
    harness = Harness(
        *(
            machine(
                f"m{n}", cpu=rng.choice([8, 32]), memory_gib=64, gpus=rng.choice([0, 2, 4]), gpu_model=rng.choice("AB")
            )
            for n in range(16)
        )
    )
    for number in range(20):
        gpu = rng.choice([{}, {"gpu": 0.3}, {"gpu": 0.45}, {"gpu": 1, "gpu_model": "A"}, {"gpu": 2}])
        harness.run(
            f"j{number}",
            kind="batch",
            resources={"cpu": rng.choice([1, 3, 6]), "memory": rng.choice(["2Gi", "20Gi"])} | gpu,
        )
    cell, compared = harness.cell, 0
    cell.apply(structs.replace(cell.mix, regularity=seed / 10))
    for job in cell.jobs.values():
        asked, rows = job.spec.resources, filter_rows(cell, job).room.nonzero()[0]
        scores = Hybrid().score(Machines.of(cell.columns, rows, job.need), Task(job.spec, job.need, cell))
        value = max(np.dot(cell.mix.prices, (asked.cpu_milli, asked.memory_bytes, 0, 0, asked.gpu_milli / 1000)), 1e-3)
        for row, cost, device in zip(rows, scores.parts[:, 0], scores.device, strict=True):
            host, (cpu, memory, *_) = cell.columns.machines[row].spec, cell.columns.free[row].tolist()
            gaps = [gap // 1000 for gap in cell.columns.gpu_free[row].tolist()]
            after = list(gaps)
            for _ in range(asked.gpu_devices):
                after[device if asked.gpu_devices == 1 else after.index(1000)] -= min(asked.gpu_milli, 1000)
            left = usable(cell.mix, host.gpu_model, cpu - asked.cpu_milli, memory - asked.memory_bytes, after)
            loss, unit = usable(cell.mix, host.gpu_model, cpu, memory, gaps) - left - value, value
            cpu_left, memory_left = cpu - asked.cpu_milli, memory - asked.memory_bytes
            if not any(gaps):
                loss += (
                    8
                    * cell.mix.regularity
                    * (unfillable(cell.mix, cpu_left, memory_left) - unfillable(cell.mix, cpu, memory))
                )
                unit = max(value, 0.2)
                if Hybrid().variant(Task(job.spec, job.need, cell))[0]:
                    unit = (unit + abs(loss)) / 0.24
            elif _gpus_are_cheap(cell) and not asked.gpu_devices:
                cost -= 3 if min(cpu_left / host.cpu_milli, memory_left / host.memory_bytes) < 0.1 else 1.5
            assert cost == pytest.approx(loss / unit, abs=1e-6)
            compared += 1
    assert compared > 20


@pytest.mark.parametrize(
    ("demand", "worth"),
    [
        ({500: 100}, {499: 0, 500: 0.5, 999: 0.5}),
        ({700: 100, 300: 10}, {299: 0, 300: 0, 700: 1}),  # small tasks are fewer than the gaps that they fit
        ({700: 10, 300: 100}, {300: 1 / 3, 600: 2 / 3, 700: 2 / 3}),  # here they are more, and go three to a device
    ],
)
def test_gap_values_are_the_prices_that_can_be_worked_out_by_hand(demand, worth):
    values = np.empty(1001)
    kernels.value_gaps(np.array(list(demand)), np.array(list(demand.values()), float), np.zeros(1001), values)
    assert {gap: values[gap] for gap in worth} == pytest.approx(worth, abs=0.07)
    assert (values[0], values[1000], (np.diff(values) >= 0).all()) == (0, 1, True)


@pytest.mark.parametrize("seed", range(20))
def test_the_small_kernels(seed):
    rng = np.random.default_rng(seed)
    contenders, codes, costs = (
        np.sort(rng.permutation(30)[: rng.integers(1, 30)]),
        rng.integers(0, 5, 30),
        rng.integers(-3, 3, 5),
    )
    least = min(costs[codes[each]] for each in contenders)
    assert cheapest(contenders, codes, costs).tolist() == [each for each in contenders if costs[codes[each]] == least]
    scores = rng.integers(0, 4, 30).astype(float)
    assert (
        list(_lowest_three(contenders, scores))[: len(contenders)]
        == sorted(contenders, key=lambda each: scores[each])[:3]
    )


def test_stranded_capacity_is_what_the_workload_cannot_use():
    harness = Harness(machine("no-cpu-left", cpu=4, gpus=2), machine("roomy", cpu=64, gpus=2))
    for name in harness.cell.machines:
        harness.run(name, resources={"cpu": 4, "gpu": 0.7}, constraints=f"machine == {name}")
    found = stranded(harness.cell, np.arange(2))
    assert (found[:, -1] / WHOLE_DEVICE).tolist() == pytest.approx([1.3, 0.3])
    assert found[1, 0] == 0


@pytest.mark.parametrize("side", [-1, 0, 1])
def test_neighbour_costs_and_the_domains_that_a_rule_allows(side):
    rng = np.random.default_rng(side + 1)
    free, gpu_free, production = rng.integers(0, 9, (50, 7)), rng.integers(0, 2, (50, 2)), rng.integers(0, 9, 50)
    free[:, 5] = 16 - production
    parts = np.zeros((50, 4))
    _add_neighbour_costs(free * 0 + 16, free, gpu_free, np.zeros(2), True, side, parts)
    lower = 16 - free[:, 0] - production
    evens_out = {1: production < lower, -1: production > lower, 0: np.zeros(50, bool)}[side]
    assert (parts[:, 0].tolist(), (parts[:, 2] < 0).tolist()) == (
        (1.5 * gpu_free.any(axis=1) * (1 + (free[:, :2].min(axis=1) < 1.6))).tolist(),
        evens_out.tolist(),
    )
    contenders, rows, codes = rng.permutation(50)[:20], rng.permutation(50), rng.integers(0, 50, 50)
    assert (
        _allowed(contenders, rows, codes, evens_out).tolist() == contenders[evens_out[codes[rows[contenders]]]].tolist()
    )
    assert without(contenders, contenders[3]).tolist() == [*contenders[:3], *contenders[4:]]
    within = _within_skew(contenders, 2, np.zeros(50, bool), production)
    assert within.tolist() == [False, *(production < production[contenders].min() + 2)[1:]]


@pytest.mark.parametrize("seed", range(5))
def test_the_tasks_that_fit_under_a_machines_expected_peak(seed):
    rng = np.random.default_rng(seed)
    there, one = rng.integers(-20, 60, (30, 2, WIDTH)), rng.integers(-3, 9, (2, WIDTH))
    rows, left, room = rng.permutation(30)[:20], rng.integers(150, 900, (20, 2)), np.full(20, 500)
    count_within(there, rows, left, one, (0.8, 1.3), room)
    fitting = [
        [(peaks(there[row] + n * one, (0.8, 1.3)) <= most).all() for n in range(1, 200)]
        for row, most in zip(rows, left, strict=True)
    ]
    assert room.tolist() == [each.index(False) for each in fitting]


@pytest.mark.parametrize("seed", range(5))
def test_the_rise_in_a_machines_hourly_peaks(seed):
    rng, headroom = np.random.default_rng(seed), (0.8, 1.3)
    there, one = np.sort(rng.integers(0, 60, (30, 2, WIDTH))), np.sort(rng.integers(1, 9, (2, WIDTH)))
    flat, capacity = rng.integers(0, 20, (30, 2)), rng.integers(90, 200, (30, 2))
    rows, planned, (rises, highest) = rng.permutation(30)[:20], rng.integers(0, 3, 20), np.empty((2, 20))
    _level(there, flat, capacity, rows, planned, one, headroom, rises, highest)
    for at, row in enumerate(rows):
        before, after = (
            (hourly_loads(there[row] + n * one, headroom) + flat[row, :, None]) / capacity[row, :, None]
            for n in (planned[at], planned[at] + 1)
        )
        assert rises[at] == pytest.approx((after**4 - before**4).sum() / (4 * (after - before).sum()))
        assert highest[at] == pytest.approx(after.max())


@pytest.mark.parametrize("seed", range(10))
def test_the_quick_test_keeps_the_machines_whose_tasks_fit_elsewhere(seed):
    rng, names = random.Random(seed), [f"m{n}" for n in range(8)]
    harness = Harness(*(machine(name, 8, 16) for name in names))
    for number in range(17):
        asked = {"cpu": rng.choice([1, 2, 3, 5]), "memory": f"{rng.choice([1, 4, 9])}Gi"}
        harness.run(f"j{number}", resources=asked, policy="random")
    cell = harness.cell

    def could_be_emptied(row):
        others = [each for each in range(8) if each != row and cell.residents[names[each]]]
        free = sorted((cell.columns.free[each, :2].copy() for each in others), key=lambda each: each[0])
        for task in sorted((cell.held_by(each).charge for each in cell.residents[names[row]].values()), reverse=True):
            if (room := next((each for each in free if (each >= task).all()), None)) is None:
                return False
            room -= task
        return bool(cell.residents[names[row]])

    assert sorted(emptying.candidates(cell, None)) == list(filter(could_be_emptied, range(8)))
