"""Who may do what."""

from enum import StrEnum

from msgspec import Struct

ADMIN, JOIN = "admin", "join"  # the subjects of the two tokens that a master makes itself


class Role(StrEnum):
    """Of the first three, each includes those before it. An administrator can also do as a scheduler does."""

    VIEWER = "viewer"
    SUBMITTER = "submitter"
    ADMINISTRATOR = "administrator"
    SCHEDULER = "scheduler"

    def includes(self, other: "Role") -> bool:
        return self in (other, Role.ADMINISTRATOR) or (self, other) == (Role.SUBMITTER, Role.VIEWER)


class Credential(Struct, frozen=True, kw_only=True):
    """The hash of a token, and what it is good for. A machine's and the join token have no use for the role."""

    subject: str  # ADMIN, JOIN, "machine:NAME" or a user's token's name; each has one token at a time
    digest: str
    role: Role = Role.ADMINISTRATOR
    namespaces: tuple[str, ...] | None = None  # None is the whole cell
    expires_at: float | None = None

    @property
    def is_users(self) -> bool:
        return self.subject != JOIN and not self.subject.startswith(machine_subject(""))

    @property
    def is_operators(self) -> bool:
        return self.role is Role.ADMINISTRATOR and self.namespaces is None

    def acts_as(self, role: Role) -> bool:
        """A scheduler for certain namespaces is a framework, which brings its own jobs."""
        is_framework = self.role is Role.SCHEDULER and self.namespaces is not None
        return self.role.includes(role) or (is_framework and Role.SUBMITTER.includes(role))

    def sees(self, namespace: str) -> bool:
        return self.namespaces is None or namespace in self.namespaces

    def covers(self, other: "Credential") -> bool:
        """Whether the other reaches no namespace that this one does not."""
        return self.namespaces is None or (other.namespaces is not None and all(map(self.sees, other.namespaces)))

    def expired(self, wall_s: float) -> bool:
        return self.expires_at is not None and wall_s >= self.expires_at


def machine_subject(name: str) -> str:
    return f"machine:{name}"
