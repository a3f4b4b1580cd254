"""Defines the master's Prometheus metrics."""

import asyncio
import math
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from msgspec import structs
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from packhorse.cell.cell import Cell
from packhorse.cell.need import WHOLE_DEVICE, Dimension
from packhorse.master.views import cell_usage, unmet
from packhorse.master.views.compliance import compliance
from packhorse.model.attempt import Assignment
from packhorse.model.change import Batch
from packhorse.model.decision import Decision
from packhorse.model.machine import MachineState
from packhorse.model.priority import Band
from packhorse.wire.certificates import validity

_SECONDS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.25, 1, 5)
_MOST_SERIES = 200  # the limit for labels whose values come from job files
_UNITS = {
    "cpu_cores": (Dimension.CPU, 1000),
    "memory_bytes": (Dimension.MEMORY, 1),
    "disk_bytes": (Dimension.DISK, 1),
}
_TOTALS = {
    "requested": "The CPU and memory that the tasks on ready machines request.",
    "allocated": "The CPU and memory that the tasks on ready machines are charged.",
    "used": "The CPU and memory that the tasks on ready machines use.",
    "reclaimed": "The CPU and memory that production tasks lend to the lower bands.",
    "headroom": "The CPU and memory that production's peaks need beyond its charges.",
    "stranded": "The CPU and memory that are free, but that the cell's usual tasks could not use.",
}


class Metrics:
    """The master's counters and histograms. Gauges about the cell are computed at each scrape."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.step_seconds = Histogram(
            "packhorse_step_seconds",
            "The time that one step of reconciling and scheduling takes.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.commit_seconds = Histogram(
            "packhorse_commit_seconds",
            "The time that it takes to make one batch of changes durable.",
            buckets=_SECONDS,
            registry=registry,
        )
        registry.register(startups := _StartupTimes())
        self._startups = startups
        self.reloads = Counter(
            "packhorse_reloads", "The times that this master stepped down and loaded the cell again.", registry=registry
        )
        self.rule_failures = Counter(
            "packhorse_rule_failures", "The exceptions that cost one job or one round of work.", registry=registry
        )
        self.refusals = Counter(
            "packhorse_refusals",
            "The requests that were refused for a bad token, an exceeded limit or the lack of a leader.",
            ["status"],
            registry=registry,
        )
        self.links = Gauge("packhorse_links", "The number of agents that are connected.", registry=registry)
        self.standbys = Gauge(
            "packhorse_standbys", "The number of masters that are ready to take over.", registry=registry
        )
        self.record_trouble = Gauge(
            "packhorse_history_trouble", "It is 1 while a checkpoint or an export fails.", registry=registry
        )
        self.proposed = Counter(
            "packhorse_proposed_placements",
            "The placements that outside schedulers proposed. The result is `accepted` or `conflict`.",
            ["scheduler", "result"],
            registry=registry,
        )
        self._decisions = Counter(
            "packhorse_decisions", "The decisions that were committed.", ["outcome"], registry=registry
        )

    def watch_certificate(self, path: Path) -> None:
        def expiry_s() -> float:
            try:
                return validity(path.read_bytes()).until_s
            except (OSError, ValueError):
                return math.nan

        about = "When the certificate that the leader serves expires."
        Gauge("packhorse_certificate_expiry_timestamp_seconds", about, registry=self._registry).set_function(expiry_s)

    def count(self, batch: Batch) -> None:
        """Count the decisions in a committed batch, and the startup times of its newly healthy tasks."""
        for outcome, number in Tally(each.outcome for each in batch.changes if type(each) is Decision).items():
            self._decisions.labels(outcome.value).inc(number)
        healthy = (each for each in batch.changes if type(each) is Assignment and each.progress.healthy)
        self._startups.observe(each for each in healthy if not (each.stop or each.progress.relapses))

    async def render(self, cell: Cell) -> bytes:
        """Return all the metrics as text. Some gauges scan the whole cell, so this yields to the loop after each."""
        families = []
        for family in _CellGauges(cell).collect():
            families.append(family)
            await asyncio.sleep(0)
        return generate_latest(self._registry) + generate_latest(_Collected(families))


class _StartupTimes(Collector):
    """A histogram that takes a whole commit's tasks at once. The library's own takes one number at a time."""

    _labelnames = ("phase",)  # as the library's own metrics have
    _PHASES = "queue", "pull", "start", "healthy"
    _BOUNDS_S = 0.1, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 1800.0, math.inf

    def __init__(self) -> None:
        self._counts = np.zeros((len(self._PHASES), len(self._BOUNDS_S)), np.int64)  # of the times up to each bound
        self._sums_s = np.zeros(len(self._PHASES))

    def observe(self, started: Iterable[Assignment]) -> None:
        found = [
            (0.0 if each.progress.last_exit else each.queued_s, startup.pull_s, startup.start_s, startup.healthy_s)
            for each in started
            if (startup := each.progress.startup) and startup.healthy_s is not None
        ]
        if found:
            times_s = np.array(found)
            self._counts += (times_s[:, :, None] <= self._BOUNDS_S).sum(axis=0)
            self._sums_s += times_s.sum(axis=0)

    def collect(self) -> list[Metric]:
        about = "The time that attempts spent in `queue`, `pull` and `start`, and then until they were `healthy`."
        family = HistogramMetricFamily("packhorse_startup_seconds", about, labels=self._labelnames)
        for phase, counts, sum_s in zip(self._PHASES, self._counts.tolist(), self._sums_s.tolist(), strict=True):
            family.add_metric([phase], list(zip(map(floatToGoString, self._BOUNDS_S), counts, strict=True)), sum_s)
        return [family]


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class _CellGauges:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    def collect(self) -> Iterator[Metric]:
        cell, columns = self._cell, self._cell.columns
        states = {
            MachineState.READY: columns.ready.sum(),
            MachineState.UNREACHABLE: len(columns) - columns.ready.sum() - columns.lost.sum(),
            MachineState.LOST: columns.lost.sum() - columns.removed.sum(),
        }
        yield _gauge(
            "machines",
            "The number of machines in each state.",
            "state",
            {state.value: states[state] for state in MachineState},
        )
        yield self._faulty()
        tasks = {
            "pending": sum(len(job.scheduling.waiting) for job in cell.jobs.values()),
            "placed": len(cell.occupants.place_of),
            "healthy": cell.healthy_tasks,
        }
        yield _gauge(
            "tasks",
            "The tasks that are `pending` for room, `placed`, or placed and `healthy`. "
            "Those of a job that waits for quota or for another job count as `pending`.",
            "state",
            tasks,
        )
        yield GaugeMetricFamily("packhorse_jobs", "The number of jobs in the cell.", len(cell.jobs))
        brake = 1 + cell.observed.mass_silence.stopped if cell.observed.mass_silence else 0
        yield GaugeMetricFamily(
            "packhorse_mass_silence",
            "It is 1 while the replacement of silent machines' tasks is slowed, and 2 while it is stopped.",
            brake,
        )
        yield GaugeMetricFamily("packhorse_epoch", "It rises each time a master takes over.", cell.counters.epoch)
        yield GaugeMetricFamily(
            "packhorse_revision", "The number of commits since the cell was created.", cell.counters.revision
        )
        for name, column, gpus in (
            ("capacity", columns.capacity[columns.ready], columns.gpus[columns.ready].sum()),
            ("free", columns.free[columns.ready].clip(0), columns.gpu_free[columns.ready].clip(0).sum() / WHOLE_DEVICE),
        ):
            totals = column.sum(axis=0, dtype=float)
            amounts = {unit: totals[dimension] / scale for unit, (dimension, scale) in _UNITS.items()} | {"gpus": gpus}
            yield _gauge(
                name, f"The {'free' if name == 'free' else 'total'} resources of ready machines.", "resource", amounts
            )
        yield self._held()
        yield self._unmet()
        starved = unmet.starved_bands(cell)
        alarms = {band.value: band in starved for band in Band}
        yield _gauge(
            "capacity_alarm", "It is 1 while a task of the band has waited over five minutes for room.", "band", alarms
        )
        behind = {name: cell.counters.decision - each.delivered for name, each in cell.webhooks.items()}
        yield _gauge("webhook_behind", "The number of decisions since the webhook's last delivery.", "webhook", behind)
        yield from self._usage()

    def _usage(self) -> Iterator[Metric]:
        for name, total in cell_usage.each_total(self._cell):
            if about := _TOTALS.get(name):
                amounts = {"cpu_cores": total.cpu_milli / 1000, "memory_bytes": total.memory_bytes}
                yield _gauge(name, about, "resource", amounts)
        found = structs.asdict(compliance(self._cell))
        goals = {name: round(each.goal_percent / 100, 10) for name, each in found.items()}
        met = {name: 1 - each.intervals_short / each.intervals for name, each in found.items() if each.intervals}
        yield _gauge("compliance_goal_ratio", "The goal for `packhorse_compliance_ratio`.", "resource", goals)
        yield _gauge(
            "compliance_ratio",
            "The share of machines' 5-minute intervals over 30 days in which production had all it asked for. "
            "It is absent until an interval is counted.",
            "resource",
            met,
        )
        yield _gauge(
            "headroom_ratio",
            "The room that is kept for production's peaks, relative to what the forecasts alone ask for.",
            "resource",
            {name: each.headroom_percent / 100 for name, each in found.items()},
        )
        yield GaugeMetricFamily(
            "packhorse_compliance_intervals",
            "The number of intervals that the compliance ratio counts.",
            found["cpu"].intervals,
        )

    def _faulty(self) -> Metric:
        columns, about = self._cell.columns, "It is 1 for each reason that a machine takes no tasks."
        family = GaugeMetricFamily("packhorse_machine_fault", about, labels=["machine", "reason"])
        for row in (columns.faulty & columns.ready).nonzero()[0][:_MOST_SERIES].tolist():
            machine = columns.machines[row]
            reasons = [each.partition(" (")[0] for each in machine.spec.faults]  # Figures and paths are left out.
            for reason in dict.fromkeys(reasons + ["it fails tasks that do well elsewhere"] * bool(machine.quarantine)):
                family.add_metric([machine.name, reason], 1)
        return family

    def _unmet(self) -> Metric:
        totals = Tally[tuple[str, str, str]]()
        for want, tasks in unmet.waiting_now(self._cell).items():
            totals[want.region or "", want.zone or "", want.cause.partition(" ")[0]] += tasks
        family = GaugeMetricFamily(
            "packhorse_unmet_tasks",
            "The tasks that wait, in the 200 largest groups.",
            labels=["region", "zone", "reason"],
        )
        for labels, tasks in totals.most_common(_MOST_SERIES):
            family.add_metric(labels, tasks)
        return family

    def _held(self) -> Metric:
        occupants = self._cell.occupants
        totals = defaultdict[tuple[str, str, str], float](float)
        for tier, held in occupants.held_by_tier().items():
            amounts = {unit: held[dimension] / scale for unit, (dimension, scale) in _UNITS.items()}
            for unit, amount in (amounts | {"gpus": sum(held[len(Dimension) :]) / WHOLE_DEVICE}).items():
                totals[tier.namespace, tier.purchase.value, unit] += amount
        family = GaugeMetricFamily(
            "packhorse_held", "The resources that placed tasks hold.", labels=["namespace", "purchase", "resource"]
        )
        for labels, amount in totals.items():
            family.add_metric(labels, amount)
        return family


def _gauge(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"packhorse_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
