"""Runs blocking calls that may hang on a database.

Unlike an executor's threads, these threads never delay the master's exit.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from packhorse.background import report
from packhorse.store.database import StoreError

_T = TypeVar("_T")


def in_thread(call: Callable[..., _T], *arguments: object) -> asyncio.Future[_T]:
    outcome = Future[_T]()
    outcome.set_running_or_notify_cancel()
    awaited = asyncio.wrap_future(outcome)

    def run() -> None:
        try:
            outcome.set_result(call(*arguments))
        except StopIteration as error:  # asyncio cannot propagate this exception, and would leave the caller waiting.
            outcome.set_exception(RuntimeError(f"a call on a thread raised {error!r}"))
        except BaseException as error:
            outcome.set_exception(error)
            if awaited.cancelled() and not isinstance(error, StoreError):
                report("a call that nobody was waiting for any more", error)

    threading.Thread(target=run, daemon=True).start()
    return awaited
