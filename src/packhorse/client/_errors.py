"""The exceptions that the SDK raises. Each message is suitable for showing to a user."""

from collections.abc import Iterable

from packhorse.formats.schema.problems import InvalidInputError, Problem


class PackhorseError(Exception):
    """The base class of the SDK's exceptions."""


class SettingsError(PackhorseError):
    """No cell is configured, or the client's settings are wrong, as with a bad address or an untrusted certificate."""


class UnavailableError(PackhorseError):
    """No master answered the request. If the request was a change, it may or may not have been made."""


class RefusedError(PackhorseError):
    """The master refused the request, and changed nothing."""


class NotFoundError(RefusedError):
    """The job, task, namespace or other object that the request names does not exist."""


class BusyError(RefusedError):
    """The master's limit on request rate or on waiting work was reached, for longer than the client would retry."""


class TooOldError(RefusedError):
    """A stream cannot resume, because the master has dropped the changes that were missed.

    Start a new stream from now, and then list the current state again.
    """


class InvalidJobError(RefusedError):
    """A job or another request is invalid. Each item of `problems` has a `file`, `line`, `field` and `message`."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(str(InvalidInputError(self.problems)))


class WaitTimeoutError(PackhorseError):
    """The time allowed for a wait ran out."""
