"""The compiled loops behind the hybrid policy, which NumPy cannot do quickly.

`policies.hybrid` explains the method, and the tests compare these loops with slow, obvious versions. A *gap* is the
free part of one GPU.
"""

import math

import numpy as np

from packhorse.cell.columns import Ints
from packhorse.cell.compiled import compiled
from packhorse.cell.need import WHOLE_DEVICE
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.scheduler.policy import Floats

# The rows of the table of shapes, which has a column for each shape. The first `AMOUNTS` rows hold 1 / the amount that
# the shape needs, by Dimension. The rest hold its share of a device, its device count, its value, its value per GPU,
# and how far it can be counted on to arrive, from 0 to 1.
AMOUNTS, SHARE, DEVICES, VALUE, VALUE_PER_GPU, COMMON = 4, 4, 5, 6, 7, 8
SHAPE_ROWS = 9

# The weight of "could one more task fit?" in a machine's value to a shape. The rest of the weight goes to "how much of
# the room could such tasks fill?"
ONE_MORE = 0.7

# A tie-break between devices whose gaps would lose about the same value. The fuller wins, so idle ones stay whole.
FULLER = 0.001 / WHOLE_DEVICE

# Where no GPU is at stake, the least unit of the costs, as a share of an average machine. Without it, a small task
# would open a machine to save a small amount of room.
LEAST_UNIT = 0.2

BOUND = 0.24  # two costs within this bound differ by less than an empty machine and one with a single task

ROOM_LEFT = 0.002  # the weight of the `fit` cost

_REMEMBERED = 61  # the size of the hash table that finds identical machines
_PER_MILLI = WHOLE_DEVICE // WHOLE_GPU_MILLI


@compiled
def _value(free: Floats, prices: Floats) -> float:
    return float(prices[0] * free[0] + prices[1] * free[1] + prices[2] * free[2] + prices[3] * free[3])


@compiled
def _tasks_fitting(free: Floats, shapes: Floats, s: int) -> float:
    """Return how many tasks of one shape fit, ignoring GPUs.

    Adding a half makes a resource that is neither free nor needed allow plenty of tasks instead of none.
    """
    return float(
        min(
            min((free[0] + 0.5) * shapes[0, s], (free[1] + 0.5) * shapes[1, s]),
            min((free[2] + 0.5) * shapes[2, s], (free[3] + 0.5) * shapes[3, s]),
        )
    )


@compiled
def _unfillable(free: Floats, shapes: Floats, prices: Floats) -> float:
    """Return the value of the room that is left after filling it with whole tasks of the shape that suits it best."""
    filled = 0.0
    for s in range(shapes.shape[1]):
        filled = max(filled, np.floor(_tasks_fitting(free, shapes, s)) * shapes[VALUE, s] * shapes[COMMON, s])
    return _value(free, prices) - filled


@compiled
def _offer(free: Floats, devices: Ints, shapes: Floats, prices: Floats, gap_values: Floats, offers: Floats) -> float:
    """Fill `offers` with the value of one machine's free room to each shape, and return the room's full value."""
    gaps, idle, largest = 0.0, 0, 0  # the total value of the gaps, the number of idle devices, and the largest gap
    for gap in devices:
        gaps += gap_values[max(gap, 0) // _PER_MILLI]
        idle += gap >= WHOLE_DEVICE
        largest = max(largest, gap)
    rest = _value(free, prices)
    for s in range(len(offers)):
        tasks = _tasks_fitting(free, shapes, s)
        wants = shapes[DEVICES, s]
        has_devices = idle >= wants if wants > 1 else largest >= shapes[SHARE, s]
        # The GPU room that this shape can use. A shape with one device gets the value of every gap. A shape with
        # several can use only idle devices.
        gpu = gaps if wants == 1 else (idle * 1.0 if wants > 1 and has_devices else 0.0)
        one_more = (rest if has_devices else 0.0) + prices[AMOUNTS] * gpu
        filled = min(tasks * shapes[VALUE, s], gpu * shapes[VALUE_PER_GPU, s] if wants else math.inf)
        offers[s] = ONE_MORE * one_more + (1 - ONE_MORE) * filled if tasks >= 1 else 0.0
    return float(rest + prices[AMOUNTS] * gaps)


@compiled
def offers_by_model(
    free: Ints, gpu_free: Ints, models: Ints, shapes: Floats, prices: Floats, gap_values: Floats, totals: Floats
) -> float:
    """Add each machine's value to each shape to `totals[its GPU model]`, and return the full value of all the room."""
    amounts, offers, value = np.empty(AMOUNTS), np.empty(shapes.shape[1]), 0.0
    for m in range(len(free)):
        for r in range(AMOUNTS):
            amounts[r] = max(free[m, r], 0)
        value += _offer(amounts, gpu_free[m], shapes, prices, gap_values, offers)
        for s in range(len(offers)):
            totals[models[m], s] += offers[s]
    return value


@compiled
def stranding_costs(
    free: Ints,
    gpu_free: Ints,
    shares: Ints,
    rows: Ints,
    need: Floats,
    unfillable_weight: float,
    is_bounded: bool,
    models: Ints,
    weights: Floats,
    shapes: Floats,
    prices: Floats,
    gap_values: Floats,
    costs: Floats,
    device: Ints,
) -> None:
    """Fill in the `stranded` and `fit` costs (columns 0 and 1) and the best device, for one more task on each machine.

    `need` holds the task's four amounts, its number of devices, and its own value, which is the unit of `costs`. For
    each GPU model, `weights[model]` sums to at most 1. `is_bounded` squeezes `stranded` to within `BOUND`, except
    on machines with free GPUs.
    """
    amounts, before, after = np.empty(AMOUNTS), np.empty(shapes.shape[1]), np.empty(shapes.shape[1])
    devices = np.empty(gpu_free.shape[1], np.int64)
    # Many machines are identical, above all the empty ones. Remember the last machine with each hash, and copy its
    # result when the next one matches.
    seen = np.full(_REMEMBERED, -1)
    for m in range(len(free)):
        bucket = (free[m, 0] * 31 + (free[m, 1] >> 20) + models[rows[m]]) % _REMEMBERED
        twin, seen[bucket] = seen[bucket], m
        alike = twin >= 0 and shares[twin] == shares[m] and models[rows[twin]] == models[rows[m]]
        for r in range(AMOUNTS):
            alike = alike and free[twin, r] == free[m, r]
        for d in range(len(devices)):
            alike = alike and gpu_free[twin, d] == gpu_free[m, d]
        if alike:
            costs[m, 0], costs[m, 1], device[m] = costs[twin, 0], costs[twin, 1], device[twin]
            continue
        for r in range(AMOUNTS):
            amounts[r] = max(free[m, r], 0)
        has_gpus = False
        for d in range(len(devices)):
            devices[d] = gpu_free[m, d]
            has_gpus |= devices[d] > 0
        unit = need[-1] if has_gpus else max(need[-1], LEAST_UNIT)
        costs[m, 1] = ROOM_LEFT * _offer(amounts, gpu_free[m], shapes, prices, gap_values, before) / unit
        # Beside free GPUs, it is the values of the gaps that say what can be filled.
        counts_unfillable = unfillable_weight > 0 and not has_gpus
        total = -unfillable_weight * _unfillable(amounts, shapes, prices) if counts_unfillable else 0.0
        for r in range(AMOUNTS):
            amounts[r] -= need[r]
        total += unfillable_weight * _unfillable(amounts, shapes, prices) if counts_unfillable else 0.0
        for _ in range(int(need[AMOUNTS])):  # take from the device whose gap loses least value
            least = math.inf
            for d in range(len(devices)):
                if devices[d] >= shares[m]:
                    loss = gap_values[devices[d] // _PER_MILLI] - gap_values[(devices[d] - shares[m]) // _PER_MILLI]
                    if loss + FULLER * devices[d] < least:
                        least, device[m] = loss + FULLER * devices[d], d
            devices[device[m]] -= shares[m]
        _offer(amounts, devices, shapes, prices, gap_values, after)
        # The cost is the weighted loss of value over all shapes, less the task itself.
        weight = weights[models[rows[m]]]
        for s in range(len(before)):
            total += weight[s] * (before[s] - after[s])
        costs[m, 0] = (total - need[-1]) / unit
        if is_bounded and not has_gpus:
            costs[m, 0] *= BOUND / (1 + abs(costs[m, 0]))


SOFTNESS = 0.02  # the temperature of the soft maximum in `value_gaps`, in devices
ROUNDS = 200
STEP = 0.35
LEAST_PRICE = -0.1


@compiled
def value_gaps(sizes: Ints, demand: Floats, gaps: Floats, values: Floats) -> None:
    """Fill `values[g]` with what a gap of g thousandths is worth to future fractional tasks, in idle devices.

    The values are the dual prices of a cutting-stock problem: cut `demand[i]` pieces of `sizes[i]` from the `gaps[g]`
    existing gaps, which cost nothing, and from as few idle devices as possible. The problem is smoothed and solved by
    iteration. Each way of filling a gap is taken with odds of exp(the sum of its pieces' prices / SOFTNESS), and a
    piece's price rises while too few such pieces are cut. A gap's value is the soft maximum over the ways to fill it.
    """
    pieces = len(sizes)
    price, odds, cut = np.empty(pieces), np.empty(pieces), np.empty(pieces)
    ways, flow = np.empty(WHOLE_GPU_MILLI + 1), np.empty(WHOLE_GPU_MILLI + 1)
    opened = 0.0  # the flow that starts from idle devices, each of which has a price of 1
    for i in range(pieces):
        price[i] = sizes[i] / WHOLE_GPU_MILLI
        opened += demand[i] / 10 * math.exp(-1 / SOFTNESS)
    for _ in range(ROUNDS):
        for i in range(pieces):
            odds[i], cut[i] = math.exp(price[i] / SOFTNESS), 0.0
        for g in range(WHOLE_GPU_MILLI + 1):  # the total odds of the ways to fill g, leaving it empty included
            ways[g] = 1.0
            for i in range(pieces):
                if sizes[i] <= g:
                    ways[g] += odds[i] * ways[g - sizes[i]]
            flow[g] = gaps[g] / ways[g]
        flow[WHOLE_GPU_MILLI] = opened
        for g in range(WHOLE_GPU_MILLI, 0, -1):  # follow the gaps down as pieces are cut from them
            for i in range(pieces if flow[g] else 0):
                if sizes[i] <= g:
                    flow[g - sizes[i]] += flow[g] * odds[i]
                    cut[i] += flow[g] * odds[i] * ways[g - sizes[i]]
        for i in range(pieces):
            price[i] = max(price[i] + SOFTNESS * STEP * math.log(demand[i] / cut[i]), LEAST_PRICE)
    for g in range(WHOLE_GPU_MILLI + 1):
        values[g] = math.log(ways[g]) / math.log(ways[WHOLE_GPU_MILLI])
