"""Notices a keeper that does not answer, reports that as the machine's fault, and tries to bring it back."""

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

# Time is counted in patrols, about one a second, so that a stall of the agent itself is not held against the keeper.
_ASK_EVERY, _LATE_AFTER, _SILENT_AFTER, _WAKE_EVERY, _REPLACE_AFTER, _TRUSTED_AFTER = 2, 2, 5, 15, 300, 5
_FAULT = "keeper"

log = logging.getLogger(__name__)


class KeeperWatch:
    def __init__(self, link: KeeperLink, directory: Path, faults: Faults, on_late: Callable[[], None]) -> None:
        self._link, self._directory, self._faults, self._on_late = link, directory, faults, on_late
        self._unanswered = self._answered = 0  # patrols in a row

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
            self._signal(signal.SIGKILL)  # its tasks' exit codes are lost, but they would wait for ever to write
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
    """Of any agent and any release. Its last argument is the descriptor that it listens on."""
    try:
        words = process.cmdline()
    except psutil.Error:
        return False
    return len(words) > 2 and words[-2].endswith(f"/drivers/{SCRIPT.name}") and words[-1].isdecimal()


def _keepers_in(directory: Path) -> Iterator[psutil.Process]:
    for process in filter(is_keeper, psutil.process_iter()):
        with contextlib.suppress(psutil.Error, OSError):
            through_proc = Path(f"/proc/{process.pid}/cwd")  # which is right in another mount namespace too
            if directory.samefile(through_proc if through_proc.exists() else process.cwd()):
                yield process
