"""What the SDK raises. Each message is fit to show a user."""

from collections.abc import Iterable

from packhorse.formats.schema.problems import InvalidInputError, Problem


class PackhorseError(Exception):
    pass


class SettingsError(PackhorseError):
    """No cell is named, or the file that names it is wrong."""


class UnavailableError(PackhorseError):
    """The master did not answer. A change may or may not have been made."""


class RefusedError(PackhorseError):
    """The master said no, and changed nothing."""


class NotFoundError(RefusedError):
    pass


class BusyError(RefusedError):
    """A limit on rate or on waiting work was met, for longer than the client would wait."""


class TooOldError(RefusedError):
    """A watch cannot resume from that revision. Watch from now, and list afresh."""


class InvalidJobError(RefusedError):
    """A job, or any other request, is badly written. Each of `problems` has a `file`, `line`, `field` and `message`."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(str(InvalidInputError(self.problems)))


class WaitTimeoutError(PackhorseError):
    pass
