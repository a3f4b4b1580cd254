"""The daemons' logs, as text or as JSON. Whatever a line quotes, it cannot begin another line or give away a token."""

import contextlib
import json
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

import click

from packhorse.cli.terminal.output import printable
from packhorse.logbook import event, key_and_fields

_Command = TypeVar("_Command", bound=Callable[..., Any])

_SECRETS = (
    re.compile(r"(ph[a-z]_)[\w-]{43}", re.ASCII),  # a token
    re.compile(r"(://[^\s/:@]{0,256}:)[^\s/]{1,1024}(?=@)"),  # a password in a URL
    re.compile(r"(https?://[^\s?]{1,2048}\?)[^\s'\"]*[^\s'\":;,.)]"),  # a query, which may be a signature
)
_LINE_ENDS = str.maketrans({"\n": r"\n", "\u2028": r"\u2028", "\u2029": r"\u2029"})

log = logging.getLogger(__name__)


def _without_secrets(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(r"\1[hidden]", text)
    return text


class TextFormat(logging.Formatter):
    """A record's first line begins with the time, and the lines of its traceback are indented."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            lines += [f"    {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(printable(_without_secrets(line).translate(_LINE_ENDS)) for line in lines)


class JsonFormat(logging.Formatter):
    def __init__(self, standing: Mapping[str, object]) -> None:
        """`standing` has the fields of every line."""
        super().__init__()
        self._standing = standing

    def format(self, record: logging.LogRecord) -> str:
        key, fields = key_and_fields(record)
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "event": key,
            "message": record.getMessage(),
        }
        line |= {name: each for name, each in {**self._standing, **fields}.items() if name not in line}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps({name: _plain(each) for name, each in line.items() if each is not None})


def _plain(value: object) -> object:
    if type(value).__module__ == "numpy":  # which the agent must not import
        value = getattr(value, "tolist", lambda: value)()
    return value if isinstance(value, int) else _without_secrets(str(value))


def log_options(command: _Command) -> _Command:
    for name, choices, usual, about in (
        ("level", ("debug", "info", "warning", "error"), "info", "Log only messages of this level or above."),
        ("format", ("text", "json"), "text", "Write the log to standard error as text, or as one JSON object a line."),
    ):
        command = click.option(
            f"--log-{name}",
            type=click.Choice(choices, case_sensitive=False),
            default=usual,
            show_default=True,
            envvar=f"PACKHORSE_LOG_{name.upper()}",
            show_envvar=True,
            help=about,
        )(command)
    return command


def start_logging(log_format: str, level: str) -> dict[str, object]:
    """For the rest of the running command. Returns the fields of every line, to be added to."""
    standing: dict[str, object] = {}
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormat(standing) if log_format == "json" else TextFormat())
    handler.setLevel(level.upper())
    # Libraries stay at warnings, since below that httpx logs the URLs of webhooks.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("packhorse").setLevel(level.upper())
    logging.captureWarnings(True)
    threading.excepthook = lambda failure: _log_stray(failure.exc_value)
    sys.unraisablehook = lambda failure: _log_stray(failure.exc_value)
    if log_format == "json":
        click.get_current_context().with_resource(_logging_the_end())
    return standing


def _log_stray(error: BaseException | None) -> None:
    log.error("work in the background failed", exc_info=error, extra=event("process.error"))


@contextlib.contextmanager
def _logging_the_end() -> Iterator[None]:
    """The last words are the ones that matter most, so they are JSON too."""
    try:
        yield
    except (click.ClickException, click.Abort, click.exceptions.Exit):
        raise
    except Exception as error:
        from packhorse.cli.terminal.failures import explain

        status, text = explain(error)
        log.error("%s", text or repr(error), exc_info=not text, extra=event("process.failed"))
        sys.exit(status)
