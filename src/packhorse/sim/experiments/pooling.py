"""The pooling experiments of Google's Borg paper: how many more machines a workload needs if it is shared less."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from packhorse.formats.trace import TraceTask
from packhorse.model.quantities import count

LARGE_SHARE = 0.1  # of the workload's CPU, memory or GPUs
SPLITS = (2, 5, 10)


class NotApplicableError(Exception):
    """The workload lacks what an experiment needs. The message says what to add."""


class Arrangement(NamedTuple):
    """One way to divide a workload among separate cells."""

    name: str
    cells: list[list[TraceTask]]


def arrangements(experiment: str, tasks: list[TraceTask]) -> list[Arrangement]:
    """Return an experiment's arrangements, or raise NotApplicableError if the tasks lack the data for it."""
    return list(_EXPERIMENTS[experiment](tasks))


def _apart(tasks: list[TraceTask]) -> Iterator[Arrangement]:
    cells = [[each for each in tasks if each.production is side] for side in (True, False)]
    if not all(cells):
        raise NotApplicableError("it needs both production and lower work, by a column `priority` or `qos`")
    yield Arrangement("production apart from batch", cells)


def _tenants(tasks: list[TraceTask]) -> Iterator[Arrangement]:
    owned = defaultdict[str, list[TraceTask]](list)
    for each in tasks:
        owned[each.namespace].append(each)
    whole = _volume(tasks)
    large = [
        name
        for name, theirs in owned.items()
        if name and any(part >= LARGE_SHARE * total > 0 for part, total in zip(_volume(theirs), whole, strict=True))
    ]
    if not large or len(owned) < 2:
        raise NotApplicableError(
            "it needs a column `namespace`, with several tenants, and one with a tenth of the work"
        )
    cells = [*(owned[name] for name in large), [each for each in tasks if each.namespace not in large]]
    yield Arrangement(f"{count(len(large), 'large tenant')} apart", list(filter(None, cells)))


def _split(tasks: list[TraceTask]) -> Iterator[Arrangement]:
    if len(tasks) < SPLITS[0]:
        raise NotApplicableError("it needs more than one task")
    dealt = random.Random(0).sample(tasks, len(tasks))
    for cells in (each for each in SPLITS if each <= len(tasks)):
        yield Arrangement(f"split into {cells} cells", [dealt[at::cells] for at in range(cells)])


def _no_reclamation(tasks: list[TraceTask]) -> Iterator[Arrangement]:
    if not any(each.use for each in tasks):
        raise NotApplicableError("it needs a column `cpu_used_milli` or `memory_used_mib`")
    yield Arrangement("without reclamation", [[each._replace(use=None) for each in tasks]])


def _volume(tasks: Collection[TraceTask]) -> list[int]:
    amounts = ((*each.resources.sized, each.resources.gpu_milli) for each in tasks)
    return list(map(sum, zip(*amounts, strict=True)))


_EXPERIMENTS = {"separate": _apart, "tenants": _tenants, "split": _split, "reclamation": _no_reclamation}
