"""Turns whatever a command raised into a message and an exit status."""

from packhorse.cli.terminal.output import say
from packhorse.client import InvalidJobError, PackhorseError
from packhorse.files import SetupError
from packhorse.formats.schema.problems import InvalidInputError

FAILED, BAD_INPUT = 1, 2


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def explain(error: BaseException) -> tuple[int, str]:
    """The status, and the message, which is empty for a bug."""
    match error := _first(error):
        case InvalidJobError() | InvalidInputError():
            return BAD_INPUT, str(error)
        case PackhorseError() | SetupError():
            return FAILED, str(error)
        case OSError() if error.strerror:
            return FAILED, f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return FAILED, ""


def report(error: BaseException) -> int:
    status, text = explain(error)
    text = text or f"internal error: {_first(error)!r}. Set PACKHORSE_DEBUG=1 for the traceback, and please report it."
    say(text if status == BAD_INPUT else f"packhorse: {text}")
    return status
