"""`logs`."""

import re
import sys
from collections import deque
from functools import cache

import click
import msgspec

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say
from packhorse.client import Client, LogCursor, NotFoundError, RefusedError, poll
from packhorse.model.parts import MAIN

_POLL_S = 0.25
_LONGEST_LINE_BYTES = 65_536
_TAIL_LINE_BYTES = 2048  # --tail reads this far back for each line asked for
_OTHER_PART = re.compile(r"its (?:init step|sidecar) ([\w-]+)")


class _Printer:
    """One task's output: as it is, or by lines with a label."""

    def __init__(
        self, cursor: LogCursor, job: str, task: int, *, labelled: bool, as_json: bool, tail: int | None
    ) -> None:
        self.cursor, self._job, self._task = cursor, job, task
        self._labelled, self._as_json, self._tail = labelled, as_json, tail
        self._partial = b""
        self.trouble, self.is_empty = "", True

    def catch_up(self, *, last_time: bool) -> None:
        chunks = self.cursor.read()
        if self._tail is not None:
            chunks, self._tail = iter(deque(b"".join(chunks).splitlines(keepends=True), self._tail)), None
        for chunk in chunks:
            self.is_empty = False
            if self._labelled or self._as_json:
                *lines, self._partial = (self._partial + chunk).split(b"\n")
                chunk = b"".join(map(self._line, lines))
            sys.stdout.buffer.write(chunk)
        if self._partial and (last_time or self.cursor.ended or len(self._partial) > _LONGEST_LINE_BYTES):
            sys.stdout.buffer.write(self._line(self._partial))
            self._partial = b""
        sys.stdout.buffer.flush()

    def _line(self, line: bytes) -> bytes:
        if self._as_json:
            return msgspec.json.encode({"task": self._task, "line": line.decode(errors="replace")}) + b"\n"
        return f"{self._job}/{self._task} | ".encode() + line + b"\n"


@click.command()
@click.argument("target", metavar="JOB[/TASK]", type=options.JOB_AND_TASK, shell_complete=options.complete_job)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new output until the tasks end.")
@click.option("--tail", type=click.IntRange(0, 10**6), metavar="N", help="Start with the last N lines of each task.")
@click.option(
    "-p",
    "--previous",
    count=True,
    help="Print the output of the task's previous placement that has any, such as the one before a preemption. Use "
    "-pp to go back two placements.",
)
@options.part
@options.namespace
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each line of output.")
def logs(
    target: tuple[str, int | None],
    follow: bool,
    tail: int | None,
    previous: int,
    part: str,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Print the standard output and standard error of a job's tasks.

    Give JOB for all of the job's tasks, or JOB/TASK, such as web/0, for one task.
    """
    name, only = target
    last_bytes = None if tail is None else max(tail * _TAIL_LINE_BYTES, _LONGEST_LINE_BYTES)
    printers: dict[int, _Printer] = {}
    hint = cache(say)  # each is said once
    with Client.from_environment() as cell:

        def print_news() -> bool:
            """Return whether more may come."""
            job = cell.status(name, namespace=namespace)
            tasks = [each.index for each in job.tasks] if only is None else [only]
            last_time = not follow or job.ended or previous > 0
            for task in tasks:
                if task not in printers:
                    cursor = cell.log_cursor(
                        name, task, namespace=namespace, last_bytes=last_bytes, previous=previous, part=part
                    )
                    printers[task] = _Printer(cursor, name, task, labelled=len(tasks) > 1, as_json=as_json, tail=tail)
                _print(printers[task], last_time=last_time)
            for each in job.tasks:
                held_up = _OTHER_PART.search(each.reason)
                if held_up and part == MAIN and each.index in tasks and printers[each.index].is_empty:
                    hint(f"{name}/{each.index} has no output; for that of {held_up[0]}, add --part {held_up[1]}")
            ended = all(each.state in ("succeeded", "failed") for each in job.tasks if each.index in tasks)
            return not (last_time or (only is not None and ended and printers[only].cursor.ended))

        if print_news():  # the first call is outside `poll`, so that it fails at once if the master is down
            for more in poll(print_news, every_s=_POLL_S):
                if not more:
                    break
    if printers and all(printer.trouble for printer in printers.values()):
        sys.exit(1)


def _print(printer: _Printer, *, last_time: bool) -> None:
    """One task whose log is out of reach does not hide the others'."""
    try:
        printer.catch_up(last_time=last_time)
        printer.trouble = ""
    except NotFoundError:
        raise
    except RefusedError as error:
        if str(error) != printer.trouble:
            say(f"packhorse: {error}")
        printer.trouble = str(error)
