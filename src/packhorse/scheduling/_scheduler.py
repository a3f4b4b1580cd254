"""A replica of a shared-state scheduler: follow the cell, draft a plan, propose it."""

import threading
import uuid
from collections.abc import Callable

import msgspec
from msgspec import structs

from packhorse.client import Client, InvalidJobError
from packhorse.control.external.mirror import KINDS, Mirror
from packhorse.logbook import event
from packhorse.model.change import Change, Counters
from packhorse.model.external import Propose, Wanted
from packhorse.model.job import JobKey
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.scheduler.engine import Engine
from packhorse.scheduling._draft import Draft, proposal_for
from packhorse.scheduling._persistence import log, repeat
from packhorse.wire import api

_AFTER_A_CONFLICT_S = 0.05


class Scheduler:
    """Places the jobs that name it. Any number may run under one name, and they share the work."""

    def __init__(self, cell: Client, name: str, decide: Callable[[Draft], None] = Draft.use_built_in) -> None:
        self._client, self.name, self._decide = cell, name, decide
        self._replica, self._stop = uuid.uuid4().hex[:12], threading.Event()
        self._copy: tuple[Mirror, Engine] | None = None

    def run(self) -> None:
        """Until `stop`. It waits out a master that is down."""
        repeat(self.step, self._stop)

    def stop(self) -> None:
        """From any thread. `run` returns within a few seconds."""
        self._stop.set()

    def step(self, wait_s: float = api.LONGEST_POLL_S) -> api.PlanResult | None:
        """Catch up, and answer for waiting jobs until some task is proposed. The copy is then out of date."""
        mirror, engine, waiting = self._catch_up(wait_s)
        for each in waiting:
            if job := mirror.waiting(Wanted(JobKey(each.namespace, each.name), each.version, each.tasks, each.waiting)):
                proposal = proposal_for(mirror.cell, job, engine, self._decide_safely)
                if (result := self._propose(proposal)) and proposal.plan.placements:
                    return result
        return None

    def _decide_safely(self, draft: Draft) -> None:
        """One job that breaks the function must not bring down each replica in turn."""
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
        while True:
            at = self._copy[0].cell.counters if self._copy else Counters(salt=0)
            request = api.SyncRequest(replica=self._replica, epoch=at.epoch, revision=at.revision, wait_s=wait_s)
            update, wait_s = self._client.sync(self.name, request), 0
            counters = msgspec.convert(update.counters, Counters)
            known = (each for each in update.records if each.kind in KINDS)  # a later master may send others
            records: list[Change] = [msgspec.convert(each.record, KINDS[each.kind], str_keys=True) for each in known]
            if self._copy and update.settings is None:
                self._copy[0].follow(counters, records)
            else:
                settings = msgspec.convert(update.settings, Settings)
                self._copy = Mirror(counters, settings, records), Engine(settings, Policies())
            if not update.behind:
                return *self._copy, update.waiting


def request_for(proposal: Propose) -> api.PlanRequest:
    plan = proposal.plan
    return api.PlanRequest(
        namespace=plan.job.namespace,
        job=plan.job.name,
        version=plan.version,
        placements=[
            api.TaskPlacement(
                task=each.task,
                machine=each.machine,
                gpus=list(each.gpus),
                victims=list(each.victims),
                awaits=list(each.awaits),
                feasible_count=each.feasible_count,
                ranking=[api.MachineScore(ranked.machine, ranked.parts) for ranked in each.ranking],
                narrowed_to=list(each.narrowed_to),
            )
            for each in plan.placements
        ],
        all_or_nothing=proposal.all_or_nothing,
        declined=proposal.declined,
        revision=proposal.revision,
        policy=plan.policy[:100],
        part_names=list(plan.part_names),
        ranked_by=list(plan.ranked_by),
        funnel=plan.funnel,
    )
