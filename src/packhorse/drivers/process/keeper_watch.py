"""Detects a keeper that does not answer, reports that as a machine fault, and tries to revive or replace the keeper."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from packhorse.drivers.faults import Faults
from packhorse.drivers.process.keeper_link import SCRIPT, KeeperLink
from packhorse.logbook import event

SILENCE = "its keeper, which starts processes, does not answer"

# Time is counted in polls, about one a second, so that a stall of the agent itself is not blamed on the keeper.
_ASK_EVERY = 2
_LATE_AFTER = 2
_SILENT_AFTER = 5
_WAKE_EVERY = 15
_REPLACE_AFTER = 300
_TRUSTED_AFTER = 5
_FAULT = "keeper"

log = logging.getLogger(__name__)


class KeeperWatch:
    """Pings the keeper. A silent keeper is sent SIGCONT in case it is stopped, and is eventually killed."""

    def __init__(self, link: KeeperLink, directory: Path, faults: Faults, on_late: Callable[[], None]) -> None:
        self._link = link
        self._directory = directory
        self._faults = faults
        self._on_late = on_late
        self._unanswered = self._answered = 0  # polls in a row

    @property
    def is_silent(self) -> bool:
        return self._link.ping_unanswered and self._unanswered >= _SILENT_AFTER

    def poll(self) -> None:
        if not self._link.ping_unanswered:
            self._unanswered, self._answered = 0, self._answered + 1
            if self._answered >= _TRUSTED_AFTER:
                self._faults.clear(_FAULT)
            if self._answered % _ASK_EVERY == 0:
                self._link.ping()
            return
        self._unanswered += 1
        if self._unanswered == _LATE_AFTER:
            self._on_late()
        if self._unanswered >= _SILENT_AFTER:
            self._answered = 0
            self._faults.add(_FAULT, SILENCE)
        if self._unanswered % _REPLACE_AFTER == 0:
            self._signal(signal.SIGKILL)  # this loses its tasks' exit codes, but they would otherwise block on output
            self._link.start_afresh()
        elif self._unanswered % _WAKE_EVERY == 0:
            self._signal(signal.SIGCONT)

    def _signal(self, number: signal.Signals) -> None:
        for keeper in _keepers_in(self._directory):
            log.warning(
                "the keeper, process %s, has not answered for %s s, so it is sent %s",
                keeper.pid,
                self._unanswered,
                number.name,
                extra=event("keeper.signalled", signal=number.name),
            )
            with contextlib.suppress(psutil.Error):
                keeper.send_signal(number)


def is_keeper(process: psutil.Process) -> bool:
    """Return whether the process is a keeper of any agent or release. A keeper's last argument is a descriptor."""
    try:
        words = process.cmdline()
    except psutil.Error:
        return False
    return len(words) > 2 and words[-2].endswith(f"/drivers/{SCRIPT.name}") and words[-1].isdecimal()


def _keepers_in(directory: Path) -> Iterator[psutil.Process]:
    for process in filter(is_keeper, psutil.process_iter()):
        with contextlib.suppress(psutil.Error, OSError):
            through_proc = Path(f"/proc/{process.pid}/cwd")  # this also works across mount namespaces
            if directory.samefile(through_proc if through_proc.exists() else process.cwd()):
                yield process
