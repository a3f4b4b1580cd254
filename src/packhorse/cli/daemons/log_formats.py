"""Formats the daemons' logs as text or as JSON.

Both formats escape line breaks and hide credentials, so quoted text can neither forge a log line nor reveal a token.
"""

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
    re.compile(r"(https?://[^\s?]{1,2048}\?)[^\s'\"]*[^\s'\":;,.)]"),  # a URL's query, which may hold a signature
)
_LINE_ENDS = str.maketrans({"\n": r"\n", "\u2028": r"\u2028", "\u2029": r"\u2029"})

log = logging.getLogger(__name__)


def _without_secrets(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(r"\1[hidden]", text)
    return text


class TextFormat(logging.Formatter):
    """Formats a record as a line that starts with the time. The lines of a traceback follow, indented."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            lines += [f"    {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(printable(_without_secrets(line).translate(_LINE_ENDS)) for line in lines)


class JsonFormat(logging.Formatter):
    """Formats a record as one line of JSON."""

    def __init__(self, common_fields: Mapping[str, object]) -> None:
        """`common_fields` are added to every line. The caller may add to the mapping later."""
        super().__init__()
        self._common_fields = common_fields

    def format(self, record: logging.LogRecord) -> str:
        key, fields = key_and_fields(record)
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "event": key,
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in {**self._common_fields, **fields}.items() if name not in line}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps({name: _json_value(value) for name, value in line.items() if value is not None})


def _json_value(value: object) -> object:
    if type(value).__module__ == "numpy":  # tested by name, because the agent must not import NumPy
        value = getattr(value, "tolist", lambda: value)()
    return value if isinstance(value, int) else _without_secrets(str(value))


def log_options(command: _Command) -> _Command:
    """Add --log-level and --log-format to a command."""
    for name, choices, default, help_text in (
        ("level", ("debug", "info", "warning", "error"), "info", "Log only messages of this level or above."),
        ("format", ("text", "json"), "text", "Write the log to standard error as text, or as one JSON object a line."),
    ):
        command = click.option(
            f"--log-{name}",
            type=click.Choice(choices, case_sensitive=False),
            default=default,
            show_default=True,
            envvar=f"PACKHORSE_LOG_{name.upper()}",
            show_envvar=True,
            help=help_text,
        )(command)
    return command


def start_logging(log_format: str, level: str) -> dict[str, object]:
    """Set up logging for the rest of this command. Return the fields of every JSON line, for the caller to extend."""
    common_fields: dict[str, object] = {}
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormat(common_fields) if log_format == "json" else TextFormat())
    handler.setLevel(level.upper())
    # Libraries stay at warnings, since below that httpx logs the URLs of webhooks.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("packhorse").setLevel(level.upper())
    logging.captureWarnings(True)
    threading.excepthook = lambda failure: _log_uncaught(failure.exc_value)
    sys.unraisablehook = lambda failure: _log_uncaught(failure.exc_value)
    if log_format == "json":
        click.get_current_context().with_resource(_log_fatal_error())
    return common_fields


def _log_uncaught(error: BaseException | None) -> None:
    log.error("work in the background failed", exc_info=error, extra=event("process.error"))


@contextlib.contextmanager
def _log_fatal_error() -> Iterator[None]:
    """Log the error that ends the command as JSON, like every other line, and exit with its status."""
    try:
        yield
    except (click.ClickException, click.Abort, click.exceptions.Exit):
        raise
    except Exception as error:
        from packhorse.cli.terminal.failures import explain

        status, text = explain(error)
        log.error("%s", text or repr(error), exc_info=not text, extra=event("process.failed"))
        sys.exit(status)
