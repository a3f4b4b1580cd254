"""Implements `run -- COMMAND`, which runs one command as a batch job and streams its output."""

import contextlib
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from packhorse.cli.terminal.output import say
from packhorse.client import Client, PackhorseError, RefusedError, WaitTimeoutError, poll

_POLL_S, _QUIET_S = 0.1, 2.0


def run_command(job: dict[str, Any], timeout_s: float | None) -> int:
    """Submit a batch job, print its output and return its exit code. If this process is interrupted, stop the job."""
    name = f"run-{secrets.token_hex(4)}"
    with Client.from_environment() as cell, _stop_job_on_error(cell, name, job.get("namespace")):
        (change,) = cell.submit(job | {"name": name, "kind": "batch"})
        if change.warning:
            raise RefusedError(f"no machine could run it, as {change.warning.partition(', as ')[2]}")
        if timeout_s is not None:
            signal.signal(signal.SIGALRM, _time_is_up)
            signal.setitimer(signal.ITIMER_REAL, max(timeout_s, 0.001))
        return _follow(cell, name, change.namespace)


@contextlib.contextmanager
def _stop_job_on_error(cell: Client, name: str, namespace: str | None) -> Iterator[None]:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except BaseException:
        with contextlib.suppress(PackhorseError):
            cell.stop(name, namespace=namespace)
            say(f"Stopped {name}.")
        raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _time_is_up(*_: object) -> None:
    raise WaitTimeoutError("the command did not end in time")


def _follow(cell: Client, name: str, namespace: str) -> int:
    """Print the task's output until it ends, and return its exit code.

    A task that is preempted or loses its machine starts again, and its output continues here.
    """
    _await_start(cell, name, namespace)
    for chunk in cell.logs(name, namespace=namespace, follow=True):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    cell.wait(name, namespace=namespace)
    task = cell.status(name, namespace=namespace).tasks[0]
    if task.state == "succeeded":
        return 0
    if not task.exit_code or task.exit_code > 127 or task.state != "failed":
        say(f"{name} {task.state}: {task.reason}")
    return task.exit_code or 1


def _await_start(cell: Client, name: str, namespace: str) -> None:
    """Wait until the task runs or has ended, and say why if it stays pending.

    The wait continues while a master restarts. Giving up then would leave the job to run later with nobody watching.
    """
    last_note = ""
    quiet_until_s = time.monotonic() + _QUIET_S
    for summary in poll(lambda: cell.summary(name, namespace=namespace), every_s=_POLL_S):
        if summary.ended or summary.counts.get("running"):
            return
        if summary.note != last_note and time.monotonic() > quiet_until_s:
            last_note = summary.note
            quiet_until_s = time.monotonic() + _QUIET_S
            say(f"{name} waits; {last_note.removeprefix('task 0: ')}")
