"""Dominant resource fairness, which orders jobs of equal priority.

A namespace's *dominant share* is the largest fraction of the cell's CPU, memory, disk or GPUs that it holds. The
namespace with the lowest dominant share goes first.
"""

from collections.abc import Iterable
from operator import mul

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.need import WHOLE_DEVICE, Dimension

# A namespace may get this far ahead in one plan, so that a large cell need not plan one task at a time.
_QUANTUM = 0.001


def _per_unit(cell: Cell) -> list[float]:
    """Return the share of the cell that one unit of each amount in `Tenant.held` represents."""

    def compute() -> list[float]:
        columns = cell.columns
        present = ~columns.lost
        totals = columns.capacity[present, : Dimension.NETWORK].sum(axis=0, dtype=float).tolist()
        return [1 / total if total else 0.0 for total in (*totals, int(columns.gpus[present].sum()) * WHOLE_DEVICE)]

    return cell.columns.derived_from_state("per unit", compute)


def dominant(cell: Cell, held: Iterable[int]) -> float:
    """Return the dominant share of some amounts, which are laid out like `Tenant.held`."""
    return float(max(map(mul, held, _per_unit(cell))))


def share(cell: Cell, namespace: str) -> float:
    return dominant(cell, cell.tenants[namespace].held)


def shares(cell: Cell, namespaces: Iterable[str]) -> list[float]:
    per_unit, tenants = _per_unit(cell), cell.tenants
    return [max(map(mul, tenants[each].held, per_unit)) for each in namespaces]


def tasks_until(cell: Cell, job: JobState, own_share: float, rival_share: float) -> int:
    """Return how many of the job's tasks may be placed before its namespace's share passes the rival's."""
    need = job.need
    amounts = *need.amounts[: Dimension.NETWORK], need.devices * (need.device_share or WHOLE_DEVICE)
    per_task = max(*map(mul, amounts, _per_unit(cell)), 1e-12)
    return max(int((rival_share + _QUANTUM - own_share) / per_task), 1)


def level(job: JobState) -> tuple[bool, int]:
    """Return the first key of the queue's order. System jobs lead, or other work would fill a new machine first."""
    return not job.spec.kind.one_per_machine, -job.spec.priority


def queue_order(cell: Cell, job: JobState) -> tuple[bool, int, float, int]:
    return *level(job), share(cell, job.key.namespace), job.job.arrival
