"""Writes the tutorial's files and runs its commands in order. Each command must print the lines that are shown."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path

import pytest

pytestmark = pytest.mark.real


def test_the_tutorial(tmp_path):
    blocks = re.findall(r"```(yaml|console)\n(.*?)```", Path("docs/getting-started/tutorial.md").read_text(), re.DOTALL)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    options = {
        "shell": True,
        "cwd": tmp_path,
        "env": env,
        "text": True,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    with ExitStack() as stack:
        for kind, text in blocks:
            if kind == "yaml":
                (tmp_path / text.split()[1]).write_text(text)
            for command, *shown in (each.splitlines() for each in re.split(r"(?m)^\$ ", text)[1:]):
                if command.startswith("packhorse dev"):
                    running = stack.enter_context(subprocess.Popen(f"exec {command}", **options))
                    stack.callback(running.communicate)
                    stack.callback(running.send_signal, signal.SIGINT)
                    said = "".join(takewhile(lambda line: "Ctrl-C" not in line, running.stdout))
                else:
                    done = subprocess.run(command, timeout=90, **options)
                    assert done.returncode == 0, (command, done.stdout)
                    said = done.stdout
                for line in shown:
                    assert re.search(f"(?m)^{re.escape(line).replace('…', '.*')}$", said), (command, said)
    assert running.returncode == 0
