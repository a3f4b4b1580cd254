"""Runs one replica of a shared-state scheduler, which follows the cell, drafts plans and proposes them."""

import threading
import uuid
from collections.abc import Callable

import msgspec
from msgspec import structs

from packhorse.client import Client, InvalidJobError
from packhorse.control.external.mirror import SYNCED, Mirror
from packhorse.logbook import event
from packhorse.model.change import Change, Counters
from packhorse.model.external import Propose, WaitingTasks
from packhorse.model.job import JobKey
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.scheduler.engine import Engine
from packhorse.scheduling._draft import Draft, proposal_for
from packhorse.scheduling._retry_loop import log, repeat_until_stopped
from packhorse.wire import api

_AFTER_A_CONFLICT_S = 0.05


class Scheduler:
    """An outside scheduler, which places the jobs whose `scheduler` field has its name.

    `decide` is called with a `Draft` for each waiting job, and by default uses the built-in scheduler. Several replicas
    may run under one name, and they share the work.
    """

    def __init__(self, cell: Client, name: str, decide: Callable[[Draft], None] = Draft.use_built_in) -> None:
        self._client = cell
        self.name = name
        self._decide = decide
        self._replica = uuid.uuid4().hex[:12]
        self._stop = threading.Event()
        self._copy: tuple[Mirror, Engine] | None = None

    def run(self) -> None:
        """Place jobs until `stop` is called. While the master is down, keep retrying."""
        repeat_until_stopped(self.step, self._stop)

    def stop(self) -> None:
        """Make `run` return within a few seconds. Call this from any thread."""
        self._stop.set()

    def step(self, wait_s: float = api.LONGEST_POLL_S) -> api.PlanResult | None:
        """Update the copy of the cell, and answer for waiting jobs until one plan has placements.

        The step ends there, because the copy is then out of date. It returns the master's answer to that plan, or None
        if there was no such plan. If no job is waiting, the step first waits up to `wait_s` for one.
        """
        mirror, engine, waiting = self._catch_up(wait_s)
        for listed in waiting:
            wanted = WaitingTasks(JobKey(listed.namespace, listed.name), listed.version, listed.tasks, listed.waiting)
            if job := mirror.waiting(wanted):
                proposal = proposal_for(mirror.cell, job, engine, self._decide_safely)
                if (result := self._propose(proposal)) and proposal.plan.placements:
                    return result
        return None

    def _decide_safely(self, draft: Draft) -> None:
        """Decline a job for which `decide` raises. Otherwise that one job would crash each replica in turn."""
        try:
            self._decide(draft)
        except Exception as error:
            log.exception(
                "failed on %s/%s",
                draft.namespace,
                draft.name,
                extra=event("scheduler.failed", namespace=draft.namespace, job=draft.name),
            )
            draft.decline(f"it failed with {type(error).__name__}: {error}")

    def _propose(self, proposal: Propose) -> api.PlanResult | None:
        """Send a proposal. If the master finds it invalid, decline the job with that reason and return None."""
        try:
            result = self._client.propose(self.name, request_for(proposal))
        except InvalidJobError as error:
            plan = structs.replace(proposal.plan, placements=[], funnel=None, part_names=(), ranked_by=())
            self._client.propose(self.name, request_for(Propose(plan, declined=f"its plan was invalid: {error}"[:300])))
            return None
        if result.conflicts:
            first = result.conflicts[0]
            about = {"namespace": result.namespace, "job": result.job, "task": first.task, "machine": first.machine}
            extra = event("scheduler.conflict", **about)
            log.info("%s/%s cannot go on %s: %s", result.job, first.task, first.machine, first.reason, extra=extra)
            if not result.accepted:
                self._stop.wait(_AFTER_A_CONFLICT_S)
        return result

    def _catch_up(self, wait_s: float) -> tuple[Mirror, Engine, list[api.WaitingJob]]:
        """Sync until the copy of the cell is current, and return it with its engine and the waiting jobs."""
        while True:
            position = self._copy[0].cell.counters if self._copy else Counters(salt=0)
            request = api.SyncRequest(
                replica=self._replica, epoch=position.epoch, revision=position.revision, wait_s=wait_s
            )
            update = self._client.sync(self.name, request)
            wait_s = 0
            counters = msgspec.convert(update.counters, Counters)
            known = (each for each in update.records if each.kind in SYNCED)  # a newer master may send other kinds
            records: list[Change] = [msgspec.convert(each.record, SYNCED[each.kind], str_keys=True) for each in known]
            if self._copy and update.settings is None:
                self._copy[0].follow(counters, records)
            else:
                settings = msgspec.convert(update.settings, Settings)
                self._copy = Mirror(counters, settings, records), Engine(settings, Policies())
            if not update.behind:
                return *self._copy, update.waiting


def request_for(proposal: Propose) -> api.PlanRequest:
    """Convert a proposal to the request that the API takes."""
    plan = proposal.plan
    return api.PlanRequest(
        namespace=plan.job.namespace,
        job=plan.job.name,
        version=plan.version,
        placements=[
            api.TaskPlacement(
                task=placement.task,
                machine=placement.machine,
                gpus=list(placement.gpus),
                victims=list(placement.victims),
                awaits=list(placement.awaits),
                feasible_count=placement.feasible_count,
                ranking=[api.MachineScore(ranked.machine, ranked.parts) for ranked in placement.ranking],
                narrowed_to=list(placement.narrowed_to),
            )
            for placement in plan.placements
        ],
        all_or_nothing=proposal.all_or_nothing,
        declined=proposal.declined,
        revision=proposal.revision,
        policy=plan.policy[:100],
        part_names=list(plan.part_names),
        ranked_by=list(plan.ranked_by),
        funnel=plan.funnel,
    )
