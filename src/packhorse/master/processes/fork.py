"""Answers a long question in a fork of the master, which sees the cell as it was and holds up nobody.

The kernel copies only the pages that either process then changes. The fork has no other thread and no open file, so the
question must be a pure computation.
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
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from packhorse.formats.schema.problems import InvalidInputError
from packhorse.model.event import BusyError, RefusedError
from packhorse.model.viewer import Viewer

_T = TypeVar("_T")
_ANSWERS = 3  # the only descriptor that the fork keeps, apart from the standard ones
_NICENESS = 10


def in_a_fork(question: Callable[[], _T], viewer: Viewer, within_s: int) -> Coroutine[Any, Any, _T]:
    """Fork at once, and return a coroutine that gives the answer. A refusal is worded for the viewer."""
    try:
        ours, theirs = socket.socketpair()
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
            if not (pid := os.fork()):
                _answer(question, viewer, theirs, within_s)
    except OSError as error:
        raise BusyError(f"the master cannot start a process for this: {error.strerror}; try again", 5) from None
    threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()
    return _await_answer(ours)


async def _await_answer(answers: socket.socket) -> Any:
    reader, writer = await asyncio.open_connection(sock=answers)
    try:
        answer, error = pickle.loads(await reader.read())
    except (EOFError, pickle.UnpicklingError):
        raise BusyError("the process that was working this out ran out of time or memory; try again", 5) from None
    finally:
        writer.close()
    if error:
        raise error
    return answer


def _answer(question: Callable[[], object], viewer: Viewer, answers: socket.socket, within_s: int) -> NoReturn:
    try:
        gc.freeze()  # A collection would touch every page.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(within_s)  # It ends even if the master has been killed.
        os.dup2(answers.fileno(), _ANSWERS)
        os.closerange(_ANSWERS + 1, 2**31 - 1)
        os.nice(_NICENESS)
        encoded = io.BytesIO()
        try:
            _Pickler(encoded, viewer).dump((question(), None))
        except (RefusedError, InvalidInputError) as error:
            _Pickler(encoded, viewer).dump((None, error))
        except Exception:
            pickle.dump((None, RuntimeError(traceback.format_exc())), encoded := io.BytesIO())
        with open(_ANSWERS, "wb") as output:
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
