"""How few of a cell's own machines hold its work.

A bisection would pack the whole cell a dozen times, and its random prefixes keep as much of every pool as the fullest
pool needs. So the work is packed once. Jobs that suit the same machines go together, those with the least choice
first. They are given what their volume demands, and one more machine whenever a task finds no room.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Rows
from packhorse.cell.fit import Machines, room_for
from packhorse.cell.job_state import JobState
from packhorse.cell.need import WHOLE_DEVICE, Dimension, Need
from packhorse.model.change import Counters, Snapshot
from packhorse.model.job import JobKey, JobSpec, Kind, Resources
from packhorse.model.namespace import Namespace
from packhorse.model.rules import HOST, Mode
from packhorse.model.settings import Settings
from packhorse.scheduler.engine import explain
from packhorse.scheduler.policy import Floats, Policy
from packhorse.scheduler.reasons import funnel_text
from packhorse.scheduler.standing import admitted, standing_key
from packhorse.sim.footprint import Room, is_in_service, work_of
from packhorse.sim.yard import Yard

_GPUS = Dimension.NETWORK + 1  # in a table of amounts, after the plain ones and before the custom ones
_EXPLAINED = 5


class Misfit(Struct, frozen=True):
    namespace: str
    name: str
    tasks: int
    reason: str


class Consolidated(Struct, frozen=True, kw_only=True):
    kept: list[str]  # the machines; a copy of M is named M+N
    copies: int
    capacity: Room
    unplaced: int  # tasks that no number of machines would help
    misfits: list[Misfit]  # the jobs with most of them
    apart: int  # tasks that are counted, but found no room where their affinity requires


class _Batch(NamedTuple):
    jobs: list[JobState]
    rows: Rows  # the machines that suit them, the most useful first


def consolidated(
    source: Cell, settings: Settings, policies: Mapping[str, Policy], seed: int, progress: Callable[[int, int], None]
) -> Consolidated:
    packer = Packer(source, settings, policies, seed)
    packer.pack(progress)
    return packer.result()


class Packer:
    def __init__(self, source: Cell, settings: Settings, policies: Mapping[str, Policy], seed: int) -> None:
        rng, jobs = random.Random(f"consolidation {seed}"), work_of(source)
        machines = [each for each in source.machines.values() if is_in_service(each)]
        rng.shuffle(machines)
        rng.shuffle(jobs)
        records = Snapshot(
            counters=Counters(salt=seed),
            namespaces=[Namespace(spec=structs.replace(each.spec, reserved=())) for each in source.tenants.values()],
            machines=[structs.replace(each, number=row) for row, each in enumerate(machines)],
            jobs=jobs,
        )
        self.yard = Yard(records, settings, policies)
        self._cell, self._apart = self.yard.cell, 0
        self._custom = sorted({name for job in jobs for name, _ in job.spec.resources.custom})
        self._counted = Need.of_resources(Resources(custom=tuple((name, 1) for name in self._custom)))
        self._work = [job for job in self._cell.jobs.values() if job.spec.kind is not Kind.SYSTEM]

    def pack(self, progress: Callable[[int, int], None]) -> None:
        yard, done, total = self.yard, 0, sum(job.spec.replicas for job in self._work)
        for job in yard.system_jobs:
            progress(done, total)
            yard.settle(job)
        followers, leaders = self._affinities()
        batches = self._batches(leaders)
        rows_of = {job.key: batch.rows for batch in batches for job in batch.jobs}
        yard.set_open(range(len(self._cell.columns)), False)

        def place(job: JobState) -> None:
            """A job that must be near others goes straight after them, while there is room beside them."""
            nonlocal done
            queue = [job]
            for each in queue:
                progress(done, total)
                self._place(each, rows_of.pop(each.key))
                done += each.spec.replicas
                for follower in followers[each.key]:
                    if follower.key in rows_of and rows_of.keys().isdisjoint(leaders[follower.key]):
                        queue.append(follower)

        for batch in batches:
            self._open_for_volume([job for job in batch.jobs if job.key in rows_of], batch.rows)
            for job in batch.jobs:
                if job.key in rows_of and not leaders[job.key]:
                    place(job)
        for job in self._work:  # those that wait for each other
            if job.key in rows_of:
                place(job)

    def _affinities(self) -> tuple[dict[JobKey, list[JobState]], dict[JobKey, set[JobKey]]]:
        """For each job, those that must be near it, and those that it must be near."""
        followers, leaders = defaultdict[JobKey, list[JobState]](list), defaultdict[JobKey, set[JobKey]](set)
        hard = [(job, rule) for job in self._work for rule in job.spec.affinity if rule.weight is None]
        for job, rule in hard:
            for other in self._cell.labelled.may_bear(job.key.namespace, rule.labels):
                is_leader = other.spec.kind is not Kind.SYSTEM and rule.selects(other.spec.labels)
                if is_leader and other.key not in leaders[job.key]:
                    followers[other.key].append(job)
                    leaders[job.key].add(other.key)
        return followers, leaders

    def _batches(self, leaders: dict[JobKey, set[JobKey]]) -> list[_Batch]:
        cell, led = self._cell, {key for keys in leaders.values() for key in keys}
        suited: dict[Hashable, list[JobState]] = {}
        by_machines: dict[bytes, list[JobState]] = {}
        for job in self._work:
            if (key := (standing_key(cell, job.spec), job.need)) not in suited:
                has_room = room_for(cell.columns, Machines.all(cell.columns, job.need), job.need) > 0
                suited[key] = by_machines.setdefault((admitted(cell, job.spec) & has_room).tobytes(), [])
            suited[key].append(job)
        offers, batches = self._free(np.arange(len(cell.columns))), []
        for mask, jobs in by_machines.items():
            rows, demand = np.frombuffer(mask, np.bool_).nonzero()[0], self._demand(jobs)
            theirs, asked = offers[rows], demand > 0
            holds = (theirs[:, asked] / demand[asked]).min(axis=1, initial=np.inf)
            idle_gpus = theirs[:, _GPUS] * (not demand[_GPUS])
            per_unit = 1 / theirs.sum(axis=0).clip(1)
            jobs.sort(key=lambda job: (job.key not in led, -_hosts(job.spec), -max(self._amounts(job) * per_unit)))
            batches.append(_Batch(jobs, rows[np.lexsort((-holds, idle_gpus))]))
        return sorted(batches, key=lambda each: len(each.rows))

    def _amounts(self, job: JobState) -> Floats:
        need, custom = job.need, dict(job.need.custom)
        gpus = need.devices * need.device_share / WHOLE_DEVICE
        return np.array([*need.amounts[:_GPUS], gpus, *(custom.get(name, 0) for name in self._custom)], np.float64)

    def _demand(self, jobs: list[JobState]) -> Floats:
        return sum((job.spec.replicas * self._amounts(job) for job in jobs), np.zeros(_GPUS + 1 + len(self._custom)))

    def _free(self, rows: Rows) -> Floats:
        machines = Machines.of(self._cell.columns, rows, self._counted)
        return np.column_stack(
            (machines.free[:, :_GPUS], machines.gpu_free.sum(axis=1) / WHOLE_DEVICE, machines.extras)
        )

    def _open_for_volume(self, jobs: list[JobState], rows: Rows) -> None:
        free, closed = self._free(rows), self.yard.is_closed(rows)
        lacking = self._demand(jobs) - free[~closed].sum(axis=0)
        if (lacking > 0).any():
            too_few = np.count_nonzero((free[closed].cumsum(axis=0) < lacking).any(axis=1))
            self.yard.set_open(rows[closed][: too_few + 1].tolist())

    def _place(self, job: JobState, rows: Rows) -> None:
        self.yard.want(job)
        if len(rows):
            self._place_opening(job, rows)
        if len(rows) and job.waiting and any(rule.weight is None for rule in job.spec.affinity):
            waiting = len(job.waiting)
            self._cell.apply(structs.replace(job.job, spec=structs.replace(job.spec, affinity=())))
            self._place_opening(job, rows)
            self._apart += waiting - len(job.waiting)

    def _place_opening(self, job: JobState, rows: Rows) -> None:
        yard, failures, has_copied = self.yard, 0, False
        yard.set_open(opened := self._one_in_each_domain(job, rows))
        while job.waiting:
            if yard.place_some(job):
                failures, has_copied = 0, False
            elif more := self._next_to_open(job, rows, least=2**failures):
                yard.set_open(more)
                opened, failures = opened + more, failures + 1
            elif not has_copied and (originals := self._to_copy(job, rows)):
                yard.copy(originals)
                has_copied = True
            else:
                break
        yard.set_open((row for row in opened if row not in yard.used), False)

    def _one_in_each_domain(self, job: JobState, rows: Rows) -> list[int]:
        """Spread is judged by the domains that are open, and must not be met by giving up the others."""
        chosen: list[int] = []
        for key in _spread_keys(job.spec):
            domains = self._cell.columns.domains(key)
            codes, is_open = domains.codes.take(rows), np.zeros(len(domains.values), np.bool_)
            is_open[codes[~self.yard.is_closed(rows)]] = True
            wanted = job.spec.replicas - np.count_nonzero(is_open[1:])
            if wanted > 0 and len(unopened := (~is_open.take(codes) & (codes > 0)).nonzero()[0]):
                firsts = np.sort(np.unique(codes[unopened], return_index=True)[1])
                chosen += rows[unopened[firsts[:wanted]]].tolist()
        return chosen

    def _next_to_open(self, job: JobState, rows: Rows, least: int) -> list[int]:
        """Enough for a quarter of the tasks, since the rest may belong in other zones."""
        rows = np.concatenate((rows, np.fromiter(self.yard.origins, np.intp)))
        if not len(rows := rows[self.yard.is_closed(rows)]):
            return []
        room = self.yard.room_if_open(job, rows)
        enough = int(np.count_nonzero(room[room > 0].cumsum() < len(job.waiting) / 4)) + 1
        chosen: list[int] = rows[room > 0][: max(enough, least)].tolist()
        return chosen

    def _to_copy(self, job: JobState, rows: Rows) -> list[int]:
        """The most useful of each domain that the job tells apart, unless a copy of it is already of no help."""
        spec, yard, columns = job.spec, self.yard, self._cell.columns
        if any(all(test.key == HOST and test.op in ("==", "in") for test in each.any_of) for each in spec.constraints):
            return []
        keys = {*_spread_keys(spec), *(rule.within for rule in spec.affinity + spec.anti_affinity)} - {HOST}
        codes = [columns.domains(key).codes.take(rows) for key in sorted(keys)]
        firsts = np.unique(np.column_stack(codes), axis=0, return_index=True)[1] if codes else [0]
        spare = {row for copy, row in yard.origins.items() if columns.cordoned[copy]}
        originals = [row for row in rows[np.sort(firsts)].tolist() if row not in spare]
        # A new machine empties every cache, so they come in growing numbers.
        at_once = len(job.waiting) if spec.gang or spec.together.mode is Mode.REQUIRE else 1
        return originals * max(at_once, len(yard.used & yard.origins.keys()) // 8 // len(firsts))

    def result(self) -> Consolidated:
        cell, yard = self._cell, self.yard
        kept = [cell.columns.machines[row].spec for row in yard.used]
        yard.set_open(range(len(cell.columns)))
        for job in yard.system_jobs:
            yard.want(job)
            job.waiting = {row: 0.0 for row in job.waiting if row in yard.used}
        waiting = Counter({job.key: len(job.waiting) for job in cell.jobs.values() if job.waiting})
        return Consolidated(
            kept=sorted(each.name for each in kept),
            copies=len(yard.used & yard.origins.keys()),
            capacity=Room.of(kept),
            unplaced=waiting.total(),
            misfits=[Misfit(*key, tasks, self._why(cell.jobs[key])) for key, tasks in waiting.most_common(_EXPLAINED)],
            apart=self._apart,
        )

    def _why(self, job: JobState) -> str:
        return funnel_text(explain(self._cell, job, next(iter(job.waiting))))


def _spread_keys(spec: JobSpec) -> Iterator[str]:
    yield from (key for key in spec.spread.max_skew if key != HOST)
    yield from (key for key, mode in spec.spread.domains().items() if mode is Mode.REQUIRE)


def _hosts(spec: JobSpec) -> int:
    """About how many machines its rules call for, however small its tasks."""
    shuns_itself = any(rule.weight is None and rule.selects(spec.labels) for rule in spec.anti_affinity)
    is_apart = shuns_itself or spec.ports or spec.max_per_machine or HOST in spec.spread.max_skew
    return spec.replicas if spec.replicas > 1 and (is_apart or spec.spread.host is Mode.REQUIRE or spec.gang) else 0
