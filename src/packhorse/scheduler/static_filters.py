"""Static filters, which depend on a machine's spec and state but not on the tasks that it runs.

Their results cover all machines, and are cached until a machine's spec or state changes. A machine that passes them all
is *admitted*. An admitted machine that would hold the task when empty is *eligible*.
"""

from collections.abc import Callable, Hashable, Iterator

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Columns, Mask
from packhorse.cell.fit import FitLimit, fits_when_empty
from packhorse.cell.job_state import JobState
from packhorse.model.constraint import Constraint
from packhorse.model.job import JobSpec, Purchase
from packhorse.model.machine import Driver, Machine
from packhorse.model.taint import Effect, Taint
from packhorse.scheduler.claims import has_reserved_room

REMOVED = "removed"


def where(columns: Columns, key: Hashable, test: Callable[[Machine], bool]) -> Mask:
    """Return a mask of the machines that pass `test`, cached under `key`."""
    return columns.derived(key, lambda: columns.coded(key, test).where(bool))


def hosts(columns: Columns) -> Mask:
    """Return a mask of the hypervisor hosts, which have no agent."""
    return where(columns, "hosts", lambda machine: machine.agentless)


def satisfying(columns: Columns, constraint: Constraint) -> Mask:
    def compute() -> Mask:
        passing: Mask = np.any([columns.attribute(test.key).where(test.passes) for test in constraint.any_of], axis=0)
        return passing

    return columns.derived(constraint, compute)


def tainted(columns: Columns, spec: JobSpec) -> Iterator[tuple[Taint, Mask]]:
    """Yield each taint in the cell that the job does not tolerate, with a mask of the machines that have it."""

    def compute() -> dict[Taint, Mask]:
        coded = columns.coded("taints", lambda machine: machine.all_taints or None)
        taints = dict.fromkeys(taint for each in coded.values for taint in each or ())
        return {taint: coded.where(lambda each: taint in (each or ())) for taint in taints}  # noqa: B023

    return (each for each in columns.derived("taints", compute).items() if not each[0].tolerated_by(spec.tolerations))


def _runtime(spec: JobSpec) -> str | None:
    return (spec.container.runtime or "") if spec.container else None


def _rules(cell: Cell, spec: JobSpec) -> Iterator[FitLimit]:
    columns = cell.columns
    driver = Driver.CONTAINER if spec.image else Driver.PROCESS
    lacking = "container engine" if spec.image else "process driver"
    if spec.vm:
        yield FitLimit("driver", hosts(columns), "hypervisor manager")
    elif not spec.slots:
        yield FitLimit("driver", where(columns, driver, lambda machine: driver in machine.spec.drivers), lacking)
    if runtime := _runtime(spec):
        yield FitLimit(
            "runtime", where(columns, ("runtime", runtime), lambda each: runtime in each.spec.runtimes), runtime
        )
    owners = columns.coded("owners", lambda machine: machine.spec.dedicated_to or None)
    is_open = (None, spec.namespace).__contains__
    yield FitLimit("dedicated", owners.where(is_open))
    if not spec.placed_only:
        yield FitLimit("bound", columns.coded("bound", lambda machine: machine.bound_to or None).where(is_open))
    if (tenant := cell.tenants.get(spec.namespace)) and tenant.spec.own_machines:
        yield FitLimit("own_machines", owners.where(lambda owner: owner == spec.namespace))
    if spec.purchase is Purchase.RESERVED:
        yield FitLimit("unreserved", has_reserved_room(cell, spec.namespace))
    for constraint in spec.constraints:
        yield FitLimit("constraint", satisfying(columns, constraint), str(constraint))
    if models := spec.resources.gpu_models:
        yield FitLimit("gpu_model", with_gpu_model(columns, models), " or ".join(models))
    for taint, machines in tainted(columns, spec):
        if taint.effect is not Effect.AVOID:
            yield FitLimit("taint", ~machines, taint.name)


def model_will_do(models: tuple[str, ...]) -> Callable[[str | None], bool]:
    wanted = {model.casefold() for model in models}
    return lambda model: not wanted or (model or "").casefold() in wanted


def with_gpu_model(columns: Columns, models: tuple[str, ...]) -> Mask:
    return columns.attribute("gpu_model").where(model_will_do(models))


def rules_key(spec: JobSpec) -> Hashable:
    """Return a key that is equal for jobs that always pass and fail the same static filters."""
    return spec.namespace, _own_rules_key(spec)


def static_key(cell: Cell, spec: JobSpec) -> Hashable:
    """Return a cache key for the static filters, valid while the machines' specs are unchanged.

    Unlike `rules_key`, it includes the namespace only if dedicated machines or reserved room make that matter.
    """
    columns, tenant = cell.columns, cell.tenants.get(spec.namespace)
    any_dedicated = len(columns.coded("only for", lambda machine: machine.only_for or None).values) > 1
    matters = any_dedicated or spec.purchase is Purchase.RESERVED or (tenant and tenant.spec.own_machines)
    return spec.namespace if matters else None, _own_rules_key(spec)


def _own_rules_key(spec: JobSpec) -> Hashable:
    reserved = spec.purchase is Purchase.RESERVED
    driver = spec.image is None, _runtime(spec), spec.vm, spec.slots is None
    return reserved, driver, spec.constraints, spec.tolerations, spec.resources.gpu_models


def static_bounds(cell: Cell, spec: JobSpec) -> list[FitLimit]:
    """Return the static bounds over all machines, leaving out those that every machine passes. Most jobs have none."""
    columns, key = cell.columns, static_key(cell, spec)

    def compute() -> list[FitLimit]:
        states = {
            REMOVED: ~columns.removed,
            "ready": columns.ready,
            "draining": ~columns.draining,
            "cordoned": ~columns.cordoned,
            "faulty": ~columns.faulty,
        }
        state = [FitLimit(name, passing[: len(columns)]) for name, passing in states.items()]
        rules = columns.derived(("rules", key), lambda: list(_rules(cell, spec)))
        return [bound for bound in (*state, *rules) if not bound.room.all()]

    return columns.derived_from_state(("bounds", key), compute)


def admitted(cell: Cell, spec: JobSpec) -> Mask:
    """Return a mask of the machines that pass all the static filters."""

    def compute() -> Mask:
        passing = np.ones(len(cell.columns), np.bool_)
        for bound in static_bounds(cell, spec):
            passing &= bound.room > 0
        return passing

    return cell.columns.derived_from_state(("admitted", static_key(cell, spec)), compute)


def eligible(cell: Cell, job: JobState) -> Mask:
    """Return a mask of the machines that are admitted, and would hold the job's task when empty."""
    key = "eligible", static_key(cell, job.spec), job.need
    return cell.columns.derived_from_state(
        key, lambda: admitted(cell, job.spec) & fits_when_empty(cell.columns, job.need)
    )


def may_come_back(cell: Cell, job: JobState) -> bool:
    """Return whether some machine would be eligible if it were not silent, draining, cordoned or faulty."""
    suited = fits_when_empty(cell.columns, job.need)
    for bound in static_bounds(cell, job.spec):
        suited = suited if bound.name in ("ready", "draining", "cordoned", "faulty") else suited & (bound.room > 0)
    return bool((suited & ~admitted(cell, job.spec)).any())


def may_stay(cell: Cell, spec: JobSpec, row: int) -> bool:
    """Return whether a system task still belongs on its machine. Rules that only keep out new tasks are ignored."""
    for_new_tasks = "taint", "driver", "runtime", "bound"
    return all(bound.room[row] for bound in _rules(cell, spec) if bound.name not in for_new_tasks)
