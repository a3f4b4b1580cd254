"""Shows the progress of work that has several stages, on a terminal or in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from packhorse.cli.terminal.output import progress, say

_LINE_EVERY_S = 3.0


@contextlib.contextmanager
def staged_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function of (stage, done, total). A total of 0 means that the total is unknown.

    The function draws a bar on a terminal. Elsewhere it prints a line for each new stage and every few seconds.
    """
    if sys.stderr.isatty():
        with progress() as draw:
            yield lambda stage, done, total: draw(stage, done, max(done, total))
        return
    last_stage = ""
    due_s = 0.0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal last_stage, due_s
        if stage != last_stage or time.monotonic() >= due_s:
            last_stage = stage
            due_s = time.monotonic() + _LINE_EVERY_S
            say(stage + ((f": {done:,} of {total:,}" if total else f": {done:,}") if done else ""))

    yield report
