"""Progress through work of several stages, which a log shows too."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from packhorse.cli.terminal.output import progress, say

_LINE_EVERY_S = 3.0


@contextlib.contextmanager
def stages() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of (stage, done, total), in which a total of 0 is unknown. A log gets plain lines."""
    if sys.stderr.isatty():
        with progress() as draw:
            yield lambda stage, done, total: draw(stage, done, max(done, total))
        return
    last_stage, due_s = "", 0.0

    def tell(stage: str, done: int, total: int) -> None:
        nonlocal last_stage, due_s
        if stage != last_stage or time.monotonic() >= due_s:
            last_stage, due_s = stage, time.monotonic() + _LINE_EVERY_S
            say(stage + ((f": {done:,} of {total:,}" if total else f": {done:,}") if done else ""))

    yield tell
