"""Defines secrets, and how a job asks for them. The pure packages see their values only in encrypted form."""

from msgspec import Struct

MAX_SECRET_BYTES = 65_536


class Secret(Struct, frozen=True):
    """A named value in a namespace."""

    namespace: str
    name: str
    sealed: bytes  # the encrypted value
    is_text: bool  # whether the value can go in an environment variable
    set_at: float  # in wall time
    revision: int = 0  # the cell's revision when the secret got this value
    last_assignment: int = 0  # the id of the newest assignment that there was when the value was set


class SecretUse(Struct, frozen=True):
    """Where a task finds a secret. At least one of the two fields is set."""

    env: str | None = None  # the name of an environment variable
    file: str | None = None  # a path under the work directory
