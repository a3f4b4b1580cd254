"""Runs the main loop of a scheduler or framework, which must keep going while its master is down."""

import logging
import threading
from collections.abc import Callable

from packhorse.client import BusyError, UnavailableError
from packhorse.logbook import event

log = logging.getLogger("packhorse.scheduling")
_PAUSE_S = 0.5


def repeat_until_stopped(step: Callable[[], object], stop: threading.Event) -> None:
    """Call `step` until `stop` is set, and retry while the master is busy or unavailable.

    Any other error, such as the refusal of a revoked token, is raised, because a retry would only repeat it.
    """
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
