"""Locks the agent's directory for this process, even if the directory is on a read-only file system."""

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from pathlib import Path

from packhorse.agent.state import AgentState
from packhorse.drivers.disk.workspace import Workspace
from packhorse.drivers.linux.users import TaskUsers
from packhorse.files import SetupError, claim_directory


@contextlib.contextmanager
def claim_home(directory: Path) -> Iterator[AgentState]:
    home = directory.resolve()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(claim_directory(home, "agent", mode=0o711))
        except SetupError as error:
            if getattr(error.__cause__, "errno", None) != errno.EROFS:
                raise
            try:  # tasks may be running, and the master should learn why this machine takes no more
                fcntl.flock(stack.enter_context((home / "agent.lock").open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise error from None
        yield AgentState(home)


def open_workspace(state: AgentState, users: TaskUsers) -> contextlib.closing[Workspace]:
    return contextlib.closing(Workspace(state.home, other_users=users.can_switch))
