"""Turns whatever a command raised into a message and an exit status."""

from packhorse.cli.output import say
from packhorse.client import InvalidJobError, PackhorseError
from packhorse.files import SetupError
from packhorse.formats.problems import InvalidInputError

FAILED, BAD_INPUT = 1, 2


def report(error: BaseException) -> int:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    match error:
        case InvalidJobError() | InvalidInputError():
            say(str(error))
            return BAD_INPUT
        case PackhorseError() | SetupError():
            say(f"packhorse: {error}")
        case OSError() if error.strerror:
            say(f"packhorse: {error.filename}: {error.strerror}" if error.filename else f"packhorse: {error.strerror}")
        case _:
            say(f"packhorse: internal error: {error!r}. Set PACKHORSE_DEBUG=1 for the traceback, and please report it.")
    return FAILED
