"""Answers a long question in a fork of the master, which sees the cell as it was and holds up nobody.

The kernel copies only the pages that either process then changes. The fork has none of the master's threads or files,
so the question must be a pure computation.
"""

import asyncio
import gc
import io
import os
import pickle
import signal
import socket
import threading
import traceback
import warnings
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

from packhorse.formats.schema.problems import InvalidInputError
from packhorse.model.event import BusyError, RefusedError
from packhorse.model.viewer import Viewer

_T = TypeVar("_T")
_ANSWERS = 3  # the only descriptor that the fork keeps, apart from the standard ones
_NICENESS = 10


@contextmanager
def in_a_fork(question: Callable[[], _T], viewer: Viewer) -> Iterator[Callable[[float], Awaitable[_T]]]:
    """Fork at once, and give a function that waits so many seconds for the answer. The fork ends with the block.

    A refusal is worded for the viewer.
    """
    try:
        ours, theirs = socket.socketpair()
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
            if not (pid := os.fork()):
                _answer(question, viewer, theirs)
    except OSError as error:
        raise BusyError(f"the master cannot start a process for this: {error.strerror}; try again", 5) from None
    try:
        yield partial(_await_answer, ours)
    finally:
        os.kill(pid, signal.SIGKILL)  # It has not been reaped, so the id is still its own.
        ours.close()
        threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()


async def _await_answer(answers: socket.socket, within_s: float) -> Any:
    reader, writer = await asyncio.open_connection(sock=answers.dup())
    try:
        async with asyncio.timeout(within_s):
            answer, error = pickle.loads(await reader.read())
    except (TimeoutError, EOFError, pickle.UnpicklingError):
        raise BusyError("the process that was working this out ran out of time or memory; try again", 5) from None
    finally:
        writer.close()
    if error:
        raise error
    return answer


def _exit_with_the_master() -> None:
    """The master sends nothing, so the read ends only when its end is closed."""
    try:
        os.read(_ANSWERS, 1)
    finally:
        os._exit(0)


def _answer(question: Callable[[], object], viewer: Viewer, answers: socket.socket) -> NoReturn:
    try:
        gc.freeze()  # A collection would touch every page.
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        os.dup2(answers.fileno(), _ANSWERS)
        os.closerange(_ANSWERS + 1, 2**31 - 1)
        os.nice(_NICENESS)
        threading.Thread(target=_exit_with_the_master, daemon=True).start()
        encoded = io.BytesIO()
        try:
            _Pickler(encoded, viewer).dump((question(), None))
        except (RefusedError, InvalidInputError) as error:
            _Pickler(encoded, viewer).dump((None, error))
        except Exception:
            pickle.dump((None, RuntimeError(traceback.format_exc())), encoded := io.BytesIO())
        with open(_ANSWERS, "wb", closefd=False) as output:
            output.write(encoded.getbuffer())
    finally:
        os._exit(0)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, viewer: Viewer) -> None:
        super().__init__(file)
        self._viewer = viewer

    def reducer_override(self, value: object) -> Any:
        """A refusal's message may be a function, and its constructor may take anything."""
        if not isinstance(value, RefusedError | InvalidInputError):
            return NotImplemented
        worded = {"_message": value.text_for(self._viewer)} if isinstance(value, RefusedError) else {}
        return _rebuilt, (type(value), str(value)), vars(value) | worded


def _rebuilt(kind: type[Exception], text: str) -> Exception:
    return kind.__new__(kind, text)
