"""Implements `exec`, which connects this terminal to a command in a task."""

import contextlib
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator

import click

from packhorse.cli.terminal import options
from packhorse.client import Client, PackhorseError, RefusedError, RemoteCommand


class _EndsWithCommand(click.Command):
    """Parses options up to the first word of the remote command, and passes everything from there on unchanged."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {
            name for each in self.params if isinstance(each, click.Option) and not each.is_flag for name in each.opts
        }
        words = [
            index
            for index, word in enumerate(args)
            if not word.startswith("-") and not (index and args[index - 1] in takes_value)
        ]
        if len(words) > 1 and "--" not in args[: words[1]]:
            args = [*args[: words[1]], "--", *args[words[1] :]]
        return super().parse_args(ctx, args)


@click.command("exec", cls=_EndsWithCommand)
@click.argument("target", metavar="JOB[/TASK]", type=options.JOB_AND_TASK, shell_complete=options.complete_job)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "-t/-T",
    "--tty/--no-tty",
    "with_terminal",
    default=None,
    help="Give the command a terminal, or not. By default it gets one if standard input and output are both terminals.",
)
@click.option("-i", "--interactive", is_flag=True, hidden=True, expose_value=False)
@options.part
@options.namespace
def exec(
    target: tuple[str, int | None],
    command: tuple[str, ...],
    with_terminal: bool | None,
    part: str,
    namespace: str | None,
) -> None:
    """Run COMMAND in a running task, and exit with its exit code.

    Give JOB/TASK, such as web/0, or JOB for the job's first running task. Without a COMMAND, this runs /bin/sh. Options
    after the first word of COMMAND are passed to COMMAND.
    """
    name, task = target
    with_terminal = os.isatty(0) and os.isatty(1) if with_terminal is None else with_terminal
    with Client.from_environment() as cell:
        remote = cell.exec(
            name,
            command or ["/bin/sh"],
            task=_first_running(cell, name, namespace) if task is None else task,
            part=part,
            namespace=namespace,
            terminal=os.environ.get("TERM") or "xterm" if with_terminal else None,
            size=_terminal_size() if with_terminal else None,
        )
        remote.outlasts_master = with_terminal
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
        with remote, _raw_terminal(remote) if with_terminal and os.isatty(0) else contextlib.nullcontext():
            _in_background(lambda: _pass_input(remote))
            for page in remote:
                for stream, data in ((sys.stdout, page.output), (sys.stderr, page.errors)):
                    stream.buffer.write(data)
                    stream.flush()
    sys.exit(remote.exit_code)


def _first_running(cell: Client, name: str, namespace: str | None) -> int:
    tasks = cell.status(name, namespace=namespace).tasks
    for state in ("running", "starting"):
        if found := [each.index for each in tasks if each.state == state]:
            return found[0]
    raise RefusedError(f"{name} has no task that is running; see `packhorse why {name}`")


def _terminal_size() -> tuple[int, int]:
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(1)
        return rows or 24, columns or 80
    return 24, 80


def _in_background(work: Callable[[], None]) -> None:
    def run() -> None:
        with contextlib.suppress(PackhorseError, OSError, RuntimeError):  # the main thread reports the failure
            work()

    threading.Thread(target=run, daemon=True).start()


def _pass_input(remote: RemoteCommand) -> None:
    with contextlib.suppress(OSError):  # standard input is closed
        while data := os.read(0, 2**20):
            remote.write(data)
    remote.end_input()


@contextlib.contextmanager
def _raw_terminal(remote: RemoteCommand) -> Iterator[None]:
    """Put this terminal in raw mode, so that every key, including Ctrl-C, goes to the remote command."""
    before = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, lambda *_: _in_background(lambda: remote.resize(*_terminal_size())))
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
