"""What a check has to say, and the limit on how long it may take to say it."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from enum import StrEnum
from typing import TypeVar

from msgspec import Struct

_T = TypeVar("_T")


class Severity(StrEnum):
    OK = "ok"
    NOTE = "note"  # something is absent that nobody has asked for
    WARNING = "warning"
    FAILED = "failed"


class Finding(Struct, frozen=True):
    check: str
    status: Severity
    message: str
    fix: str = ""


def together(work: Mapping[str, Callable[[], _T]], timeout_s: float) -> dict[str, _T | None]:
    """None for what has not ended in time. A resolver or a driver cannot be interrupted, so it is left behind."""

    def run(chore: Callable[[], _T], result: Future[_T]) -> None:
        try:
            result.set_result(chore())
        except Exception as error:
            result.set_exception(error)

    results, end_s = {key: Future[_T]() for key in work}, time.monotonic() + timeout_s
    for key, chore in work.items():
        threading.Thread(target=run, args=(chore, results[key]), daemon=True).start()
    return {key: _by(end_s, result) for key, result in results.items()}


def _by(end_s: float, result: Future[_T]) -> _T | None:
    try:
        return result.result(max(end_s - time.monotonic(), 0))
    except TimeoutError:
        return None
