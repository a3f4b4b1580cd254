"""Tracks one part of a process attempt, from the keeper's reports, or from the machine if the keeper is silent."""

import asyncio
import contextlib
import fcntl
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from packhorse.drivers.faults import came_before_the_program, is_machines_keeper_error
from packhorse.drivers.linux.priority import ProcessPriority
from packhorse.drivers.linux.process_tree import ProcessTree
from packhorse.drivers.process.gauge import ProcessGauge
from packhorse.drivers.process.keeper_link import NOWHERE, RunRecord, RunRequest, saved_record
from packhorse.drivers.process.keeper_watch import SILENCE
from packhorse.drivers.process.permit import Permit
from packhorse.drivers.sandbox import PartExit

_START_POLLS = 60  # a new process can hang before its program runs, as on a file server that is down
_WIDE_PIPE_BYTES = 2**20


@dataclass
class PartRun:
    """The agent's view of one part's processes. `exit` is set once the first process has ended, or could not start."""

    request: RunRequest
    variables: dict[str, str]  # without its secrets
    tree: ProcessTree
    permit: Permit
    begun: bool  # it may have started, so it must never be started again
    graceful: bool  # it is stopping within its grace period, so processes that outlive the first may finish
    awaits_code: bool  # its exit code is a result, so it is worth waiting for a silent keeper
    killed: bool = False
    pid: int | None = None
    orphaned: bool = False  # the keeper that could have seen it exit is gone
    exit: PartExit | None = None
    rank: ProcessPriority | None = None  # the priority that its processes are known to have
    gauge: ProcessGauge = field(default_factory=ProcessGauge)
    found: asyncio.Event = field(default_factory=asyncio.Event)  # set once it runs or has ended
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    _polls_unfound: int = 0
    _pipe: int | None = None  # its output pipe, which is held open while no keeper reads it

    def for_keeper(self) -> RunRequest:
        """Return the request to send.

        A part that has begun gets a cgroup path that cannot exist, so that even a keeper which is too old to know
        `begun` cannot start it again.
        """
        self.begun = self.begun or bool(self.permit.was_used())
        if self.begun:
            return structs.replace(self.request, begun=True, join=[NOWHERE])
        return structs.replace(self.request, join=[*self.request.join, str(self.permit.path)])

    def learn(self, record: RunRecord) -> None:
        self.close_pipe()
        if record.state == "running" and record.pid:
            self.begun, self.pid = True, record.pid
            self.tree.adopt(record.pid)
            self.found.set()
        elif record.state != "exited" or self._is_refusal_to_repeat(record):
            self.begun = self.orphaned = True
            self._find()
            self.poll(keeper_is_silent=False)
        else:
            self._take_exit(record)

    def poll(self, *, keeper_is_silent: bool) -> None:
        if not self.found.is_set():
            self._polls_unfound += 1
            if keeper_is_silent:
                self._do_without_keeper()
            elif self._polls_unfound > _START_POLLS and not self.begun:
                self.permit.withdraw()
                self._find()  # so that it is killed
                self._displace(f"its process was not set up within {_START_POLLS} s")
        if self.exit or not (self.orphaned or keeper_is_silent) or self.pid in self.tree.members():
            return
        if (record := self._saved()) and record.state == "exited":  # a keeper that is out of reach may have seen it
            self._take_exit(record)
        elif self.orphaned:
            detail = "it ended unobserved, in a reboot or after its keeper was killed"
            self._end(PartExit(None, detail=detail, unobserved=not self.killed))
        elif not self.awaits_code:
            self._end(PartExit(None, detail="it ended while its keeper did not answer", unobserved=not self.killed))

    def hold_pipe(self) -> None:
        """Hold and enlarge the output pipe while no keeper reads it.

        The task then blocks later, and its output survives.
        """
        with contextlib.suppress(OSError):
            self._pipe = self._pipe or os.open(f"{self.request.dir}/output", os.O_RDWR | os.O_NONBLOCK)
            if sys.platform == "linux":
                fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)

    def close_pipe(self) -> None:
        if self._pipe:
            os.close(self._pipe)
            self._pipe = None

    def _do_without_keeper(self) -> None:
        if not self.begun and self.permit.withdraw():
            self._displace(f"its machine cannot start it: {SILENCE}")
        else:
            self.begun = True
            self._find()

    def _find(self) -> None:
        """Find the part's first process without the keeper's help."""
        if (record := self._saved()) and record.pid:
            self.pid = record.pid
            self.tree.adopt(record.pid, record.born)
        elif (pid := self.pid or self.tree.oldest()) in self.tree.members() and pid:
            self.pid = pid
            self.tree.adopt(pid)
        self.found.set()

    def _saved(self) -> RunRecord | None:
        record = saved_record(Path(self.request.dir))
        if record is None or record.attempt != self.request.attempt:
            return None
        return None if self._is_refusal_to_repeat(record) else record

    def _is_refusal_to_repeat(self, record: RunRecord) -> bool:
        """Return whether the record only means that the keeper does not know this run, or cannot take it over."""
        return self.begun and came_before_the_program(record.error)

    def _take_exit(self, record: RunRecord) -> None:
        if is_machines_keeper_error(record.error):
            self._displace(record.error)
        else:
            self._end(PartExit(record.code, detail=record.error))

    def _displace(self, detail: str) -> None:
        self._end(PartExit(None, detail=detail, displaced=True))

    def _end(self, ended: PartExit) -> None:
        self.exit = ended
        self.found.set()
        self.ended.set()
