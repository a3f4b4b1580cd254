"""Implements `logs`, which prints or follows the output of a job's tasks."""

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
    """Prints one task's output, either unchanged, or line by line with a label or as JSON."""

    def __init__(
        self, cursor: LogCursor, job: str, task: int, *, labelled: bool, as_json: bool, tail: int | None
    ) -> None:
        self.cursor = cursor
        self._job = job
        self._task = task
        self._labelled = labelled
        self._as_json = as_json
        self._tail = tail
        self._partial = b""  # the start of a line whose end has not arrived
        self.error = ""  # why the last read failed, if it did
        self.is_empty = True

    def catch_up(self, *, is_final: bool) -> None:
        """Print the output since the last call. With `is_final`, also print an unfinished last line."""
        chunks = self.cursor.read()
        if self._tail is not None:
            chunks = iter(deque(b"".join(chunks).splitlines(keepends=True), self._tail))
            self._tail = None
        for chunk in chunks:
            self.is_empty = False
            if self._labelled or self._as_json:
                *lines, self._partial = (self._partial + chunk).split(b"\n")
                chunk = b"".join(map(self._line, lines))
            sys.stdout.buffer.write(chunk)
        if self._partial and (is_final or self.cursor.ended or len(self._partial) > _LONGEST_LINE_BYTES):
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
    name, only_task = target
    last_bytes = None if tail is None else max(tail * _TAIL_LINE_BYTES, _LONGEST_LINE_BYTES)
    printers: dict[int, _Printer] = {}
    hint = cache(say)  # prints each hint only once
    with Client.from_environment() as cell:

        def print_new_output() -> bool:
            """Print each task's new output, and return whether more may follow."""
            job = cell.status(name, namespace=namespace)
            tasks = [each.index for each in job.tasks] if only_task is None else [only_task]
            is_final = not follow or job.ended or previous > 0
            for task in tasks:
                if task not in printers:
                    cursor = cell.log_cursor(
                        name, task, namespace=namespace, last_bytes=last_bytes, previous=previous, part=part
                    )
                    printers[task] = _Printer(cursor, name, task, labelled=len(tasks) > 1, as_json=as_json, tail=tail)
                _print(printers[task], is_final=is_final)
            for status in job.tasks:
                other_part = _OTHER_PART.search(status.reason)
                if other_part and part == MAIN and status.index in tasks and printers[status.index].is_empty:
                    hint(
                        f"{name}/{status.index} has no output; for that of {other_part[0]}, add --part {other_part[1]}"
                    )
            ended = all(each.state in ("succeeded", "failed") for each in job.tasks if each.index in tasks)
            return not (is_final or (only_task is not None and ended and printers[only_task].cursor.ended))

        if print_new_output():  # the first call is outside `poll`, so that it fails at once if the master is down
            for more in poll(print_new_output, every_s=_POLL_S):
                if not more:
                    break
    if printers and all(printer.error for printer in printers.values()):
        sys.exit(1)


def _print(printer: _Printer, *, is_final: bool) -> None:
    """Print one task's new output. A refusal is reported once, and does not stop the other tasks' output."""
    try:
        printer.catch_up(is_final=is_final)
        printer.error = ""
    except NotFoundError:
        raise
    except RefusedError as error:
        if str(error) != printer.error:
            say(f"packhorse: {error}")
        printer.error = str(error)
