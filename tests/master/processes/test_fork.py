import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from packhorse.formats.schema.problems import InvalidInputError, invalid
from packhorse.master.processes.fork import in_a_fork
from packhorse.model.event import BusyError, NotPermittedError, RefusedError
from packhorse.model.viewer import SEES_ALL, SEES_NOTHING
from tests.rigs.real import until


def ask(question, viewer=SEES_ALL, within_s=20):
    async def story():
        with in_a_fork(question, viewer) as answer:
            return await answer(within_s)

    return asyncio.run(story())


def raising(error):
    def question():
        raise error

    return question


def test_the_answer_is_about_the_moment_of_the_question_and_the_fork_changes_nothing():
    async def story():
        cell = ["before"]
        with in_a_fork(lambda: (time.sleep(0.1), cell.pop(), os.getpid())[1:], SEES_ALL) as answer:
            cell[0] = "after"
            return *await answer(20), cell

    seen, pid, cell = asyncio.run(story())
    assert (seen, cell) == ("before", ["after"])
    until(lambda: not psutil.pid_exists(pid))


def test_the_fork_holds_none_of_the_masters_files(tmp_path):
    with (tmp_path / "lock").open("w"):
        assert str(tmp_path) not in ask(lambda: str(psutil.Process().open_files()))


@pytest.mark.parametrize(("viewer", "text"), [(SEES_ALL, "it is on m1"), (SEES_NOTHING, "it is on a machine")])
def test_a_refusal_is_worded_for_its_viewer(viewer, text):
    with pytest.raises(RefusedError) as raised:
        ask(raising(RefusedError(lambda viewer: f"it is on {viewer.name('m1', 'a machine')}")), viewer)
    assert (raised.value.text_for(viewer), str(raised.value)) == (text, "it is on a machine")


def test_errors_keep_their_kinds_and_details():
    with pytest.raises(NotPermittedError) as refused:
        ask(raising(NotPermittedError("team", "no")))
    with pytest.raises(InvalidInputError, match="this is wrong"):
        ask(raising(invalid("this is wrong")))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ask(lambda: 1 / 0)
    assert refused.value.namespace == "team"


@pytest.mark.parametrize("hang", [lambda: time.sleep(600), lambda: os.kill(os.getpid(), signal.SIGSTOP)])
def test_a_fork_that_never_answers_is_killed(hang):
    before = set(psutil.Process().children())
    with pytest.raises(BusyError, match="ran out of time"):
        ask(hang, within_s=0.5)
    until(lambda: set(psutil.Process().children()) <= before)


def test_a_fork_ends_when_its_master_is_killed():
    script = """
import os, time
from packhorse.master.processes.fork import in_a_fork
with in_a_fork(lambda: (print(os.getpid(), flush=True), time.sleep(600)), None):
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as master:
        assert psutil.Process(int(master.stdout.readline())).ppid() == master.pid
        master.kill()
        assert master.communicate(timeout=20)[0] == b""  # the fork has the pipe too
