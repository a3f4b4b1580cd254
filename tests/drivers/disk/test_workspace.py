import fcntl
import os

import pytest

from packhorse.drivers.disk.directories import delete_elsewhere
from packhorse.drivers.disk.workspace import Workspace


def test_work_under_var_tmp_is_locked_against_the_cleaning_of_old_files(tmp_path):
    """systemd-tmpfiles passes over a directory on which it cannot get an exclusive lock."""
    tmp_path.chmod(0o700)
    workspace = Workspace(tmp_path, other_users=True)
    cleaner = os.open(workspace.root, os.O_RDONLY)
    try:
        with pytest.raises(BlockingIOError):
            fcntl.flock(cleaner, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(cleaner)
        workspace.close()
        delete_elsewhere(tmp_path)
