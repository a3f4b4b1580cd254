"""Defines the result of a check, and runs checks under a time limit."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from enum import StrEnum
from typing import TypeVar

from msgspec import Struct

_T = TypeVar("_T")


class Severity(StrEnum):
    """How serious a finding is. Only FAILED makes `packhorse doctor` exit with status 1."""

    OK = "ok"
    NOTE = "note"  # an optional feature is missing, and nobody has asked for it
    WARNING = "warning"
    FAILED = "failed"


class Finding(Struct, frozen=True):
    """One result of a check. `check` is the check's name, and `fix` tells the user what to do."""

    check: str
    status: Severity
    message: str
    fix: str = ""


def run_concurrently(work: Mapping[str, Callable[[], _T]], timeout_s: float) -> dict[str, _T | None]:
    """Run each function in its own thread, and return the results by key, with None for those that time out.

    A call into a DNS resolver or a device driver cannot be interrupted, so a late thread is left running.
    """

    def run(function: Callable[[], _T], result: Future[_T]) -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    results = {key: Future[_T]() for key in work}
    end_s = time.monotonic() + timeout_s
    for key, function in work.items():
        threading.Thread(target=run, args=(function, results[key]), daemon=True).start()
    return {key: _result_by(end_s, result) for key, result in results.items()}


def _result_by(end_s: float, result: Future[_T]) -> _T | None:
    try:
        return result.result(max(end_s - time.monotonic(), 0))
    except TimeoutError:
        return None
