"""A cell's records, gathered to build another from. They are frozen, so the two can share them across threads."""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.model.change import Checkpoint, Snapshot


def checkpoint_of(cell: Cell) -> Checkpoint:
    return Checkpoint(records_of(cell), cell.settings, cell.turns())


def records_of(cell: Cell) -> Snapshot:
    """Without the keyring, credentials and receipts, and with secrets emptied: none of them bears on placement."""
    tenants, jobs = cell.tenants.values(), cell.jobs.values()
    return Snapshot(
        counters=structs.replace(cell.counters, time_s=cell.now_s),
        mix=cell.mix,
        namespaces=[each.record for each in tenants],
        secrets=[structs.replace(secret, sealed=b"") for each in tenants for secret in each.secrets.values()],
        evictions=[eviction for each in tenants for eviction in each.evictions],
        machines=list(cell.columns.machines),
        inventory=cell.locality.inventory(),
        volumes=[each for on_machine in cell.volumes.values() for each in on_machine.values()],
        loans=list(cell.loans.values()),
        usage=[each for days in cell.history.values() for each in days.values()],
        compliance=cell.compliance,
        round=cell.round,
        jobs=[each.job for each in jobs],
        earlier_specs={
            job.key: {version: spec for version, spec in job.specs.items() if version != job.job.version}
            for job in jobs
            if len(job.specs) > 1
        },
        assignments=[each for job in jobs for each in job.assignments.values()],
        offers=list(cell.external.offers.values()),
        pending_causes={job.key: dict(job.scheduling.causes) for job in jobs if job.scheduling.causes},
    )
