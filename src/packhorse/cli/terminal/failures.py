"""Turns an exception from a command into a message and an exit status."""

from packhorse.cli.terminal.output import say
from packhorse.client import InvalidJobError, PackhorseError
from packhorse.files import SetupError
from packhorse.formats.schema.problems import InvalidInputError

FAILED, BAD_INPUT = 1, 2


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def explain(error: BaseException) -> tuple[int, str]:
    """Return the exit status and the message for an error. The message is empty if the error is a bug."""
    match error := _first_leaf(error):
        case InvalidJobError() | InvalidInputError():
            return BAD_INPUT, str(error)
        case PackhorseError() | SetupError():
            return FAILED, str(error)
        case OSError() if error.strerror:
            return FAILED, f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return FAILED, ""


def report(error: BaseException) -> int:
    """Print an error to standard error, and return the exit status."""
    status, text = explain(error)
    text = (
        text
        or f"internal error: {_first_leaf(error)!r}. Set PACKHORSE_DEBUG=1 for the traceback, and please report it."
    )
    say(text if status == BAD_INPUT else f"packhorse: {text}")
    return status
