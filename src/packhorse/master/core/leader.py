"""The loop that owns the cell. Nothing leaves it, neither a reply nor an order, before it is durable."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

from packhorse import logbook
from packhorse.cell.cell import Cell
from packhorse.control.controller import Controller
from packhorse.control.transaction.guard import CellDamagedError, Contained
from packhorse.master.core.committer import Committer
from packhorse.master.core.metrics import Metrics
from packhorse.master.core.recent_commits import RecentCommits
from packhorse.model.capture import Capture
from packhorse.model.change import Batch
from packhorse.model.decision import Decision
from packhorse.model.event import Event, Now, Tick
from packhorse.model.job import JobKey
from packhorse.model.order import Desired
from packhorse.model.settings import Settings
from packhorse.scheduler.policy import Policy
from packhorse.store.database import AwayError, DeposedError, FullError, StoreError
from packhorse.store.store import Store

_T = TypeVar("_T")
_TICK_S = 0.5
_LINGER_S = 0.25
_LOG_AGAIN_S = 60.0
_RETRY_S, _RETRY_FOR_S = 0.2, 10.0

log = logging.getLogger(__name__)


class LeaderUnavailableError(Exception):
    """The master cannot answer now. A change that was asked for may or may not have been made."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class OrderSender(Protocol):
    def deliver(self, messages: Mapping[str, Desired]) -> None: ...

    def drop_all(self) -> None: ...


def now() -> Now:
    return Now(time.time(), time.monotonic())


class _Commit:
    """Something to wait for: the commit that will carry the changes made so far."""

    def __init__(self) -> None:
        self.due = asyncio.Event()  # somebody is waiting for it, or there is work to do
        self.done = asyncio.Event()
        self.failed = False
        self.onlookers: list[Callable[[Cell], None]] = []  # each is shown the cell as this commit leaves it


class Leader:
    def __init__(self, store: Store, settings: Settings, policies: Mapping[str, Policy]) -> None:
        self.store, self.settings, self.policies = store, settings, policies
        self._committer = Committer(store)
        self.metrics, self.recent = Metrics(), RecentCommits(0)
        self.trouble = LeaderUnavailableError("the master is starting")  # why it does not lead
        self.is_crowded: Callable[[], bool] = lambda: False
        self._controller: Controller | None = None
        self._holds_lease: Callable[[], bool] = lambda: False
        self._quiet_until_s: dict[tuple[str, type], float] = {}
        self._work, self._caller = asyncio.Event(), ""
        self._current, self._next = _Commit(), _Commit()

    @property
    def leading(self) -> bool:
        return self._controller is not None

    @property
    def cell(self) -> Cell:
        """May hold changes that are not durable yet. For anything that is shown, use `ask`."""
        return self._in_charge().cell

    @property
    def wall_s(self) -> float:
        return now().wall_s

    def check_lease(self) -> None:
        """Without it, another master may have changed the cell."""
        self._in_charge()
        if not self._holds_lease():
            raise LeaderUnavailableError("the master cannot reach its database to renew its lease")

    def next_commit(self) -> asyncio.Event:
        """Set when the next step is durable, or has failed. Waiting for it hurries nothing."""
        return self._next.done

    def next_news(self) -> asyncio.Event:
        """Likewise, for the step that is being committed, if there is one."""
        return self._next.done if self._current.done.is_set() else self._current.done

    def tell(self, event: Event) -> Any:
        """Apply an event now, and have it committed soon. An answer is for passing on only through `ask`."""
        controller = self._in_charge()
        try:
            if self._caller:
                return controller.handle_for(self._caller, event, now())
            return controller.handle(event, now())
        except CellDamagedError as error:  # any other exception costs only this request
            log.exception("failed on %s", type(event).__name__, extra=logbook.event("leader.failed"))
            self.step_down(error)
            raise self._refusal() from error
        finally:
            if not self.leading or controller.has_work:
                self._next.due.set()
            if self._next.due.is_set() or controller.uncommitted:
                self._work.set()

    @contextlib.contextmanager
    def acting_for(self, caller: str) -> Iterator[None]:
        """What it is told meanwhile goes on record as the caller's doing. Nothing may be awaited within."""
        self._caller = caller
        self._committer.note_request()
        try:
            yield
        finally:
            self._caller = ""

    async def ask(self, question: Callable[[Cell], _T]) -> _T:
        """The answer, or the refusal, once everything that it could have seen is durable."""
        self.check_lease()
        controller = self._in_charge()
        try:
            return question(controller.cell)
        finally:
            await self._outlast(self._next if controller.uncommitted else self._current)

    async def ask_at_commit(self, question: Callable[[Cell], _T]) -> _T:
        """Likewise, of the cell exactly as a commit has left it."""
        if not self._in_charge().uncommitted:
            return await self.ask(question)
        answers: list[_T] = []
        self._next.onlookers.append(lambda cell: answers.append(question(cell)))
        await self.ask(lambda _: None)
        return answers[0]

    async def ask_about(self, key: JobKey, question: Callable[[Cell], _T]) -> _T:
        """For a question about one job, which need not wait for other jobs' commits."""
        self.check_lease()
        cell = self.cell
        job = cell.jobs.get(key)
        # Why a task waits, or what holds up an update, depends on the whole cell.
        alone = job and not (
            job.scheduling.waiting or job.job.awaiting or job.job.rollout or job.scheduling.in_transition
        )
        if not (job and alone) or (revision := max(job.revision, cell.machines_revision)) > cell.counters.revision:
            return await self.ask(question)
        try:
            return question(cell)
        finally:
            if revision > self.recent.revision:
                await self._outlast(self._current)

    async def capture(self) -> Capture:
        return await self.ask(lambda _: self._in_charge().capture())

    def begin(self, controller: Controller, recent: RecentCommits, holds_lease: Callable[[], bool]) -> None:
        self._controller, self.recent, self._holds_lease = controller, recent, holds_lease
        self._current, self._next = _Commit(), _Commit()
        self._current.done.set()
        controller.contain_failures(self._note_failure)

    async def serve(self, outlet: OrderSender) -> None:
        """Until something fails, after which the caller must `step_down`."""
        ticking = asyncio.create_task(self._tick())
        try:
            while True:
                await self._step(outlet)
        finally:
            ticking.cancel()

    def step_down(self, error: Exception) -> None:
        """Memory may now differ from the store, so it is thrown away."""
        if self.leading:
            self.metrics.reloads.inc()
        self._controller, self.trouble = None, _explain(error)
        for commit in (self._current, self._next):
            if not commit.done.is_set():
                commit.failed = True
                commit.done.set()

    async def commit(self, batch: Batch, recent: RecentCommits) -> None:
        """A commit can be repeated safely, so a database that is soon back costs no reload."""
        give_up_s = time.monotonic() + _RETRY_FOR_S
        with self.metrics.commit_seconds.time():
            while True:
                try:
                    await self._committer.commit(batch)
                    break
                except AwayError:
                    if time.monotonic() > give_up_s:
                        raise
                    await asyncio.sleep(_RETRY_S)
        self.metrics.count(batch)
        recent.add(batch)
        if log.isEnabledFor(logging.DEBUG):
            _log_decisions(batch)

    async def _outlast(self, commit: _Commit) -> None:
        commit.due.set()
        await commit.done.wait()
        if commit.failed:
            raise self._refusal()

    def _refusal(self) -> LeaderUnavailableError:
        return LeaderUnavailableError(str(self.trouble), self.trouble.retry_after_s)

    def _in_charge(self) -> Controller:
        if self._controller is None:
            raise self._refusal()
        return self._controller

    async def _step(self, outlet: OrderSender) -> None:
        while not self._in_charge().busy:
            self._work.clear()
            await self._work.wait()
        await self._linger()
        with self.metrics.step_seconds.time():
            step = self._in_charge().step(now())
        self._current, self._next = self._next, _Commit()
        for look in self._current.onlookers:
            look(self.cell)
        # Events that arrive meanwhile pile up for the next step, and so share a commit.
        await (self.commit(step.batch, self.recent) if step.batch.changes else asyncio.sleep(0))
        self._current.done.set()
        outlet.deliver(step.messages)

    async def _linger(self) -> None:
        """Reports that nobody is waiting for can wait for company: a commit costs far more than a row in it."""
        if not (self._next.due.is_set() or self._in_charge().has_work):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_S):
                    await self._next.due.wait()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            try:
                self.tell(Tick(self.is_crowded()))
            except LeaderUnavailableError:
                pass  # `serve` is about to end
            except Exception as error:
                self._note_failure(Contained("ticking", None, error))

    def _note_failure(self, failure: Contained) -> None:
        """A rule that fails once usually fails at every turn, so each is logged once a minute."""
        self.metrics.rule_failures.inc()
        kind, now_s = (failure.doing, type(failure.error)), time.monotonic()
        if now_s >= self._quiet_until_s.get(kind, now_s):
            self._quiet_until_s[kind] = now_s + _LOG_AGAIN_S
            about, extra = f"{failure.job}: " * bool(failure.job), {"job": failure.job} if failure.job else {}
            log.error(
                "%sfailed while %s; all other work goes on",
                about,
                failure.doing,
                exc_info=failure.error,
                extra=logbook.event("rule.failed", **extra),
            )


def _log_decisions(batch: Batch) -> None:
    for each in (each for each in batch.changes if type(each) is Decision):
        machine = each.machine or each.grounds.left
        about = {"job": each.job, "task": each.task, "machine": machine, "outcome": each.outcome, "decision": each.id}
        extra = logbook.event("decision.made", **about, epoch=batch.counters.epoch, revision=each.revision)
        log.debug("%s/%s: %s%s", each.job, each.task, each.outcome, f" on {machine}" if machine else "", extra=extra)


def _explain(error: Exception) -> LeaderUnavailableError:
    if isinstance(error, DeposedError | LeaderUnavailableError):
        return LeaderUnavailableError(str(error))
    if isinstance(error, StoreError):  # an election is soon over, but a full disk waits for an operator
        return LeaderUnavailableError(
            f"the master cannot use its database: {error}", 60 if isinstance(error, FullError) else 1
        )
    return LeaderUnavailableError(f"the master hit an internal error and is reloading: {error!r}")
