"""The loop of a program that must outlast its master's absence."""

import logging
import threading
from collections.abc import Callable

from packhorse.client import BusyError, UnavailableError
from packhorse.logbook import event

log = logging.getLogger("packhorse.scheduling")
_PAUSE_S = 0.5


def repeat(step: Callable[[], object], stop: threading.Event) -> None:
    """Any other refusal, such as that of a revoked token, would only come again, so it is raised."""
    failing = False
    while not stop.is_set():
        try:
            step()
            failing = False
        except (BusyError, UnavailableError) as error:
            if not failing:
                log.warning("%s; trying again", error, extra=event("scheduler.waiting"))
            failing = True
            stop.wait(_PAUSE_S)
