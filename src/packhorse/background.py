"""Runs a daemon's background work so that none of it can fail, or end, unnoticed.

If the daemon can do without the work for a moment, a failure is logged and the work is started again. Otherwise the
failure ends the process, so that a service manager or a standby takes over.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from packhorse.logbook import event
from packhorse.model.backoff import Backoff

_T = TypeVar("_T")
_BACKOFF = Backoff(first_s=0.25, longest_s=10.0)
_SAY_AGAIN_S = 60.0

log = logging.getLogger(__name__)

_reported_s: dict[tuple[str, type], float] = {}
_started: set[asyncio.Future[Any]] = set()  # the loop itself keeps only weak references to tasks


def report(work: str, error: BaseException) -> None:
    """Log a failure with its traceback. A failure that keeps recurring is logged once a minute."""
    kind, now_s = (work, type(error)), time.monotonic()
    if now_s - _reported_s.get(kind, -math.inf) >= _SAY_AGAIN_S:
        _reported_s[kind] = now_s
        log.error("%s failed: %s", work, error, exc_info=error, extra=event("background.failed", work=work))


@contextmanager
def contained(work: str) -> Iterator[None]:
    """Report any exception that the block raises, and do not let it propagate."""
    try:
        yield
    except Exception as error:
        report(work, error)


async def restarting(work: str, run: Callable[[], Awaitable[None]]) -> None:
    """Call `run` until it returns, and start it again after each failure with a pause that grows."""
    failures = 0
    while True:
        began_s = time.monotonic()
        with contained(work):
            return await _unless_cancelled_from_within(work, run())
        failures = 1 if time.monotonic() - began_s > _BACKOFF.longest_s else failures + 1
        await asyncio.sleep(_BACKOFF.pause_s(failures))


async def essential(work: str, running: Awaitable[None]) -> None:
    """Await work that must run until it is cancelled, and raise if it ends in any other way."""
    await _unless_cancelled_from_within(work, running)
    raise RuntimeError(f"{work} has ended, and the process cannot go on without it")


def start(work: str, running: Awaitable[_T]) -> asyncio.Future[_T]:
    """Start one-off work that nobody has to wait for, and report it if it fails."""

    def ended(task: asyncio.Future[_T]) -> None:
        _started.discard(task)
        if not task.cancelled() and (error := task.exception()):
            report(work, error)

    _started.add(task := asyncio.ensure_future(running))
    task.add_done_callback(ended)
    return task


def repeat_on_a_thread(work: str, run: Callable[[], None], every_s: float, stopping: threading.Event) -> None:
    def repeat() -> None:
        while not stopping.is_set():
            with contained(work):
                run()
            stopping.wait(every_s)

    threading.Thread(target=repeat, name=work, daemon=True).start()


def report_for_the_loop(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Serve as the event loop's exception handler, for timers, callbacks and tasks that nobody awaited."""
    if error := context.get("exception"):
        report("work on the event loop", error)
    else:
        loop.default_exception_handler(context)


async def _unless_cancelled_from_within(work: str, running: Awaitable[None]) -> None:
    """Await the work, and raise RuntimeError if something that it awaits is cancelled.

    Without this, the task would end as quietly as if it had been cancelled itself.
    """
    try:
        await running
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"{work} waited for something that was cancelled") from error
