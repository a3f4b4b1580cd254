"""Defines roles and credentials, which say what the holder of a token may do."""

from enum import StrEnum

from msgspec import Struct

ADMIN, JOIN = "admin", "join"  # the subjects of the two tokens that a master makes itself


class Role(StrEnum):
    """What a user's token may do.

    A submitter can do all that a viewer can. An administrator can do all that any other role can.
    """

    VIEWER = "viewer"
    SUBMITTER = "submitter"
    ADMINISTRATOR = "administrator"
    SCHEDULER = "scheduler"

    def includes(self, other: "Role") -> bool:
        return self in (other, Role.ADMINISTRATOR) or (self, other) == (Role.SUBMITTER, Role.VIEWER)


class Credential(Struct, frozen=True, kw_only=True):
    """The hash of a token, with the token's rights. A machine's token and the join token do not use the role."""

    subject: str  # ADMIN, JOIN, "machine:NAME" or the name of a user's token; each subject has one token at a time
    digest: str  # the hash of the token
    role: Role = Role.ADMINISTRATOR
    namespaces: tuple[str, ...] | None = None  # the namespaces that it may see; None means the whole cell
    expires_at: float | None = None  # in wall time

    @property
    def is_users(self) -> bool:
        """Whether the token is for the API, and not for an agent."""
        return self.subject != JOIN and not self.subject.startswith(machine_subject(""))

    @property
    def is_operators(self) -> bool:
        """Whether the token administers the whole cell."""
        return self.role is Role.ADMINISTRATOR and self.namespaces is None

    def acts_as(self, role: Role) -> bool:
        """Whether the token has the rights of this role.

        A scheduler's token that is limited to certain namespaces belongs to a framework, which may also submit jobs.
        """
        is_framework = self.role is Role.SCHEDULER and self.namespaces is not None
        return self.role.includes(role) or (is_framework and Role.SUBMITTER.includes(role))

    def sees(self, namespace: str) -> bool:
        return self.namespaces is None or namespace in self.namespaces

    def covers(self, other: "Credential") -> bool:
        """Whether this credential sees every namespace that the other one sees."""
        return self.namespaces is None or (other.namespaces is not None and all(map(self.sees, other.namespaces)))

    def expired(self, wall_s: float) -> bool:
        return self.expires_at is not None and wall_s >= self.expires_at


def machine_subject(name: str) -> str:
    return f"machine:{name}"
