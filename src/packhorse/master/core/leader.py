"""Runs the loop that owns the cell. No reply or order leaves the loop before the changes behind it are durable."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeVar

from packhorse import logbook
from packhorse.cell.cell import Cell
from packhorse.control.controller import Controller, Step
from packhorse.control.transaction.guard import CellDamagedError, ContainedFailure
from packhorse.master.core.committer import Committer
from packhorse.master.core.metrics import Metrics
from packhorse.master.core.recent_commits import RecentCommits
from packhorse.master.slicing import let_others_run
from packhorse.model.capture import Capture
from packhorse.model.change import Batch, Change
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
_JOIN_S = 0.005
_MOST_CHANGES, _MOST_AWAITED_CHANGES = 2000, 700  # in a commit, so that nobody waits long for one
# Commits are this far apart while work keeps coming, so that an order has several tasks for its machine.
GATHER_S = 0.03
_LOG_AGAIN_S = 60.0
_RETRY_S = 0.2
_RETRY_FOR_S = 10.0

log = logging.getLogger(__name__)


class LeaderUnavailableError(Exception):
    """The master cannot answer now. A requested change may or may not have been made."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class OrderSender(Protocol):
    """Sends orders to agents. The leader calls `deliver` only after the orders are durable."""

    def begin_term(self) -> None: ...

    def prepare(self, cell: Cell, changes: list[Change]) -> None:
        """Read the cell exactly as a step leaves it, before the step is committed."""

    def deliver(self, messages: Mapping[str, Desired]) -> None: ...

    def end_term(self) -> None: ...


def now() -> Now:
    return Now(time.time(), time.monotonic())


class _Commit:
    """A commit that callers can wait for."""

    def __init__(self) -> None:
        self.awaited = asyncio.Event()  # set once a caller waits for the commit, or it is full
        self.due = asyncio.Event()  # set then too, and once there is work to do
        self.done = asyncio.Event()
        self.failed = False
        # Each is called with the cell exactly as this commit leaves it.
        self.observers: list[Callable[[Cell], None]] = []


class Leader:
    """Owns the cell while this master leads. It applies events, commits their changes, and answers questions.

    `tell` applies an event to the cell in memory. `serve` repeats a step: it runs the controller, commits all the
    changes since the last step as one batch, and then sends orders to agents. `ask` reads the cell. Three invariants
    hold:

    - One writer. Only the event loop's thread touches the cell, and it changes the cell only through the controller. At
      most one commit is in flight, so batches reach the database in order of revision. Meanwhile the next step begins.
    - Durable before visible. The cell in memory can be ahead of the database. `ask` holds back its answer, and `serve`
      holds back orders, until every change that they could reflect is committed.
    - Fencing. Every commit names this term's epoch, and the store refuses it once another master has taken over. A read
      commits nothing, so it checks the lease instead.

    If a commit fails, memory may differ from the database. `step_down` then discards the cell and fails every waiting
    caller. The object lasts as long as the process, and `begin` starts each term with a newly loaded cell.
    """

    def __init__(self, store: Store, settings: Settings, policies: Mapping[str, Policy]) -> None:
        self.store = store
        self.settings = settings
        self.policies = policies
        self.committer = Committer(store)
        self.metrics = Metrics()
        self.recent = RecentCommits(0)
        self.unavailability = LeaderUnavailableError("the master is starting")  # why this master does not lead
        self.is_crowded: Callable[[], bool] = lambda: False
        self.has_queued_requests: Callable[[], bool] = lambda: False
        self.is_stalled: Callable[[], bool] = lambda: False
        self._controller: Controller | None = None
        self._holds_lease: Callable[[], bool] = lambda: False
        self._quiet_until_s: dict[tuple[str, type], float] = {}
        self._work = asyncio.Event()
        self._caller = ""
        self._stepped_s = 0.0
        self._is_behind = False  # the last step has left work
        self._current = _Commit()
        self._next = _Commit()

    @property
    def leading(self) -> bool:
        return self._controller is not None

    @property
    def cell(self) -> Cell:
        """The cell, which may hold changes that are not yet durable. Use `ask` for anything that a caller will see."""
        return self._require_controller().cell

    @property
    def is_full(self) -> bool:
        """Whether the next commit is large enough, so that work which can wait should wait for the one after it."""
        most = _MOST_AWAITED_CHANGES if self._next.awaited.is_set() else _MOST_CHANGES
        return self._controller is not None and self._controller.uncommitted >= most

    @property
    def wall_s(self) -> float:
        return now().wall_s

    def check_lease(self) -> None:
        """Raise unless this master leads and holds the lease.

        Without the lease, another master may have changed the cell.
        """
        self._require_controller()
        if not self._holds_lease():
            raise LeaderUnavailableError("the master cannot reach its database to renew its lease")

    def next_commit(self) -> asyncio.Event:
        """Return an event that is set when the next step is durable or has failed.

        Waiting for it does not make the step come sooner.
        """
        return self._next.done

    def nearest_commit(self) -> asyncio.Event:
        """Return an event that is set when the commit in flight ends, or the next commit if none is in flight."""
        return self._next.done if self._current.done.is_set() else self._current.done

    def tell(self, event: Event[_T]) -> _T:
        """Apply an event now, and have it committed soon.

        The result is not yet durable, so pass it on only through `ask`.
        """
        controller = self._require_controller()
        try:
            if self._caller:
                return controller.handle_for(self._caller, event, now())
            return controller.handle(event, now())
        except CellDamagedError as error:  # Any other exception fails only this request.
            log.exception("failed on %s", type(event).__name__, extra=logbook.event("leader.failed"))
            self.step_down(error)
            raise self._refusal() from error
        finally:
            if self.is_full:
                self._next.awaited.set()
            if not self.leading or controller.has_work or self._next.awaited.is_set():
                self._next.due.set()
            if self._next.due.is_set() or controller.uncommitted:
                self._work.set()

    @contextlib.contextmanager
    def acting_for(self, caller: str) -> Iterator[None]:
        """Attribute the events inside the block to the caller in the audit log. The block must not await."""
        self._caller = caller
        try:
            yield
        finally:
            self._caller = ""

    async def ask(self, question: Callable[[Cell], _T]) -> _T:
        """Run `question` on the cell now.

        Return its result, or raise its error, once all that it could see is durable.
        """
        self.check_lease()
        controller = self._require_controller()
        try:
            return question(controller.cell)
        finally:
            await self._wait_for(self._next if controller.uncommitted else self._current)

    async def ask_at_commit(self, question: Callable[[Cell], _T]) -> _T:
        """Run `question` on the cell exactly as a commit leaves it. Return the result once that commit is durable."""
        if not self._require_controller().uncommitted:
            return await self.ask(question)
        answers: list[_T] = []
        self._next.observers.append(lambda cell: answers.append(question(cell)))
        await self.ask(lambda _: None)
        return answers[0]

    async def ask_about(self, key: JobKey, question: Callable[[Cell], _T]) -> _T:
        """Ask a question about one job. Unlike `ask`, this usually does not wait for the commits of other jobs."""
        self.check_lease()
        cell = self.cell
        job = cell.jobs.get(key)
        # Why a task waits, or what holds up an update, depends on the whole cell.
        is_independent = job and not (
            job.scheduling.waiting or job.job.awaiting or job.job.rollout or job.scheduling.in_transition
        )
        if (
            not (job and is_independent)
            or (revision := max(job.revision, cell.machines_revision)) > cell.counters.revision
        ):
            return await self.ask(question)
        try:
            return question(cell)
        finally:
            if revision > self.recent.revision:
                await self._wait_for(self._current)

    def capture(self) -> Capture:
        """Like `cell`, it may hold changes that are not yet durable."""
        return self._require_controller().capture()

    def begin(self, controller: Controller, recent: RecentCommits, holds_lease: Callable[[], bool]) -> None:
        """Start a term with a newly loaded cell."""
        self._controller = controller
        self.recent = recent
        self._holds_lease = holds_lease
        self._current = _Commit()
        self._next = _Commit()
        self._current.done.set()
        controller.contain_failures(self._note_failure)
        controller.time_slices(time.perf_counter)

    async def serve(self, sender: OrderSender) -> None:
        """Run steps until one fails. The caller must then call `step_down`."""
        sender.begin_term()
        ticking = asyncio.create_task(self._tick())
        try:
            while True:
                await self._step(sender)
        finally:
            ticking.cancel()

    def step_down(self, error: Exception) -> None:
        """End the term, and fail every waiting caller.

        The cell is discarded, because it may differ from the database.
        """
        if self.leading:
            self.metrics.reloads.inc()
        self._controller = None
        self.unavailability = _explain(error)
        for commit in (self._current, self._next):
            if not commit.done.is_set():
                commit.failed = True
                commit.done.set()

    async def commit(self, batch: Batch, recent: RecentCommits) -> None:
        """Commit a batch. If the database is briefly away, retry, so that the cell need not be reloaded."""
        give_up_s = time.monotonic() + _RETRY_FOR_S
        with self.metrics.commit_seconds.time():
            while True:
                try:
                    await self.committer.commit(batch)
                    break
                except AwayError:
                    if time.monotonic() > give_up_s:
                        raise
                    await asyncio.sleep(_RETRY_S)
        self.metrics.count(batch)
        recent.add(batch)
        if log.isEnabledFor(logging.DEBUG):
            _log_decisions(batch)

    async def _wait_for(self, commit: _Commit) -> None:
        commit.awaited.set()
        commit.due.set()
        await commit.done.wait()
        if commit.failed:
            raise self._refusal()

    def _refusal(self) -> LeaderUnavailableError:
        return LeaderUnavailableError(str(self.unavailability), self.unavailability.retry_after_s)

    def _require_controller(self) -> Controller:
        if self._controller is None:
            raise self._refusal()
        return self._controller

    async def _step(self, sender: OrderSender) -> None:
        while not self._require_controller().busy:
            self._work.clear()
            await self._work.wait()
        await self._linger()
        await self._let_queued_requests_join()
        self._advance()
        await self._advance_until(self._has_gathered_enough)
        step, self._stepped_s = self._require_controller().take(), time.monotonic()
        self._current = self._next
        self._next = _Commit()
        for observer in self._current.observers:
            observer(self.cell)
        sender.prepare(self.cell, step.batch.changes)
        # Events that arrive during the commit go into the next step, and so share one commit.
        self._is_behind = self._require_controller().may_advance
        if not self._is_behind:
            await self._publish(step, sender)
            return
        publishing = asyncio.create_task(self._publish(step, sender))
        try:
            await self._advance_until(publishing.done)
            await publishing
        finally:
            publishing.cancel()

    def _has_gathered_enough(self) -> bool:
        return self._next.awaited.is_set() or time.monotonic() >= self._stepped_s + GATHER_S

    def _advance(self) -> None:
        with self.metrics.step_seconds.time():
            self._require_controller().advance(now())

    async def _advance_until(self, is_enough: Callable[[], bool]) -> None:
        while self._require_controller().may_advance and not (self.is_full or is_enough()):
            await let_others_run()
            self._advance()

    async def _publish(self, step: Step, sender: OrderSender) -> None:
        await (self.commit(step.batch, self.recent) if step.batch.changes else asyncio.sleep(0))
        self._current.done.set()
        sender.deliver(step.messages)

    async def _linger(self) -> None:
        """Delay a commit that no caller waits for, so that more changes can join it. It costs far more than a row."""
        if not (self._next.due.is_set() or self._require_controller().has_work):
            await _set_within(self._next.due, _LINGER_S)
        if not self._is_behind:
            await _set_within(self._next.awaited, self._stepped_s + GATHER_S - time.monotonic())

    async def _let_queued_requests_join(self) -> None:
        """A step and its commit cost as much as several requests, so those that have already arrived share them."""
        give_up_s = time.monotonic() + _JOIN_S
        while self.has_queued_requests() and time.monotonic() < give_up_s:
            await asyncio.sleep(0)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            try:
                self.tell(Tick(self.is_crowded(), self.is_stalled()))
            except LeaderUnavailableError:
                pass  # `serve` is about to end.
            except Exception as error:
                self._note_failure(ContainedFailure("ticking", None, error))

    def _note_failure(self, failure: ContainedFailure) -> None:
        """Count and log a rule's failure.

        A rule that fails once usually fails in every step, so each kind of failure is logged at most once a minute.
        """
        self.metrics.rule_failures.inc()
        kind = (failure.doing, type(failure.error))
        now_s = time.monotonic()
        if now_s >= self._quiet_until_s.get(kind, now_s):
            self._quiet_until_s[kind] = now_s + _LOG_AGAIN_S
            about = f"{failure.job}: " * bool(failure.job)
            extra = {"job": failure.job} if failure.job else {}
            log.error(
                "%sfailed while %s; all other work goes on",
                about,
                failure.doing,
                exc_info=failure.error,
                extra=logbook.event("rule.failed", **extra),
            )


async def _set_within(event: asyncio.Event, timeout_s: float) -> None:
    if timeout_s > 0 and not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await event.wait()


def _log_decisions(batch: Batch) -> None:
    for decision in (change for change in batch.changes if type(change) is Decision):
        machine = decision.machine or decision.grounds.left
        about = {
            "job": decision.job,
            "task": decision.task,
            "machine": machine,
            "outcome": decision.outcome,
            "decision": decision.id,
        }
        extra = logbook.event("decision.made", **about, epoch=batch.counters.epoch, revision=decision.revision)
        log.debug(
            "%s/%s: %s%s",
            decision.job,
            decision.task,
            decision.outcome,
            f" on {machine}" if machine else "",
            extra=extra,
        )


def _explain(error: Exception) -> LeaderUnavailableError:
    if isinstance(error, DeposedError | LeaderUnavailableError):
        return LeaderUnavailableError(str(error))
    if isinstance(error, StoreError):  # An election is soon over, but a full disk needs an operator.
        return LeaderUnavailableError(
            f"the master cannot use its database: {error}", 60 if isinstance(error, FullError) else 1
        )
    return LeaderUnavailableError(f"the master hit an internal error and is reloading: {error!r}")
