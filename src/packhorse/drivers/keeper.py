"""The keeper is the parent of every process task on a machine, and collects their output and exit codes.

It outlives the agent, so tasks, logs and exit codes survive the agent's death. One keeper serves all tasks, so each
task costs two file descriptors and no supervising process. It runs as a script, uses only the standard library, and
stays small so that it forks quickly.

The agent sends a JSON line `{"op": "run", ...}` to start an attempt or to ask for its state, and `"release"` when it is
done with the attempt. The keeper answers with the attempt's record, which it also saves in `run.json`.

A keeper may be older than the agent that talks to it, so these messages can gain fields but must not otherwise change.
The first words of its errors must not change either, and nor must its answer to a request whose directory does not
exist.
"""

import contextlib
import json
import os
import resource
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

LOG_PREFIX = "log."  # followed by the offset of the segment's first byte
SEGMENT_BYTES = 4 * 2**20
SEGMENTS_KEPT = 4

CANNOT_SPAWN, CANNOT_SET_UP = "could not start", "could not set up the task"

_CANNOT_START = 127
_PR_SET_NO_NEW_PRIVS = 38

Message = dict[str, Any]


def segment_offsets(directory: str) -> list[int]:
    return sorted(int(name[len(LOG_PREFIX) :]) for name in os.listdir(directory) if name.startswith(LOG_PREFIX))


class Log:
    """One assignment's output over all its attempts. It is written in segments, and the oldest segments are deleted."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._offsets = segment_offsets(directory) or [0]
        self._file = self._open(self._offsets[-1])
        self._size = os.fstat(self._file).st_size

    def _open(self, offset: int) -> int:
        return os.open(f"{self._directory}/{LOG_PREFIX}{offset}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # on a full disk, losing output is better than stalling the task
            if self._size + len(data) > SEGMENT_BYTES:
                self._rotate()
            self._size += os.write(self._file, data)

    def _rotate(self) -> None:
        offset = self._offsets[-1] + self._size
        full = self._file
        self._file = self._open(offset)
        self._size = 0
        os.close(full)
        self._offsets.append(offset)
        while len(self._offsets) > SEGMENTS_KEPT:
            os.unlink(f"{self._directory}/{LOG_PREFIX}{self._offsets.pop(0)}")

    def close(self) -> None:
        os.close(self._file)


class Run:
    """One part of one attempt. Its record's state is starting, running, exited, or orphaned by an earlier keeper."""

    def __init__(self, request: Message) -> None:
        self.directory: str = request["dir"]
        self.record: Message = {"id": request["id"], "attempt": request["attempt"], "state": "starting"}
        # The output goes through a named pipe that the task holds open for reading too. So if the keeper
        # dies, the task gets no SIGPIPE, and the next keeper takes up where this one left off.
        self.fifo_path = f"{self.directory}/output"
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self.fifo_path, 0o600)
        self.log = Log(self.directory)
        try:
            self.fifo = os.open(self.fifo_path, os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            self.log.close()
            raise
        self.error_pipe: int | None = None

    def recall(self) -> bool:
        """Load the record that an earlier keeper saved for this attempt, and return whether there was one."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(f"{self.directory}/run.json") as file:
            record = json.load(file)
            if record["attempt"] == self.record["attempt"]:
                self.record = record if record["state"] == "exited" else record | {"state": "orphaned"}
        return bool(self.record["state"] != "starting")

    def save(self) -> None:
        with contextlib.suppress(OSError):
            with open(f"{self.directory}/run.json.new", "w") as file:
                json.dump(self.record, file)
            os.replace(file.name, f"{self.directory}/run.json")

    def copy_output(self, at_most_reads: int = 1) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(at_most_reads):
                self.log.write(os.read(self.fifo, 65536))

    def drain_output(self) -> None:
        self.copy_output(at_most_reads=32)


class Keeper:
    """The event loop that starts processes, copies their output and reaps them.

    It serves one agent at a time, and exits when it has neither an agent nor a running task.
    """

    def __init__(self, listener: socket.socket) -> None:
        self._selector = selectors.DefaultSelector()
        self._runs: dict[int, Run] = {}
        self._children: dict[int, Run] = {}
        self._agent: socket.socket | None = None
        self._unread = self._unsent = b""
        self._forbid_privileges = _no_new_privileges()
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit[1], self._file_limit[1]))
        wake, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._watch(wake, partial(self._reap, wake))
        self._watch(listener.fileno(), partial(self._accept, listener))
        self._accept(listener)

    def serve(self) -> None:
        while self._agent or self._children or any(run.record["state"] == "orphaned" for run in self._runs.values()):
            for key, _ in self._selector.select(0.01 if self._unsent else None):
                if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                    key.data()
            self._flush()

    def _watch(self, descriptor: int, callback: Callable[[], None]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, callback)

    def _unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        os.close(descriptor)

    def _accept(self, listener: socket.socket) -> None:
        self._hang_up()
        self._agent = agent = listener.accept()[0]
        agent.setblocking(False)
        self._watch(agent.fileno(), partial(self._listen, agent))

    def _hang_up(self) -> None:
        if self._agent:
            self._unwatch(self._agent.detach())
        self._agent = None
        self._unread = b""
        self._unsent = b""

    def _listen(self, agent: socket.socket) -> None:
        try:
            data = agent.recv(65536)
        except OSError:
            data = b""
        if not data:
            self._hang_up()
            return
        *lines, self._unread = (self._unread + data).split(b"\n")
        for request in map(json.loads, lines):
            if request["op"] == "run":
                self._run(request)
            elif request["op"] == "release":
                self._release(request["id"])

    def _tell(self, record: Message) -> None:
        if self._agent and record["state"] != "starting":
            self._unsent += json.dumps(record).encode() + b"\n"

    def _flush(self) -> None:
        """Send what the agent's socket accepts, without blocking. A stalled agent must not stall the tasks' output."""
        if self._agent and self._unsent:
            with contextlib.suppress(OSError):
                self._unsent = self._unsent[self._agent.send(self._unsent) :]

    def _run(self, request: Message) -> None:
        run = self._runs.get(request["id"])
        try:
            if run is None or run.record["attempt"] != request["attempt"]:
                self._release(request["id"])
                run = self._runs[request["id"]] = Run(request)
                self._watch(run.fifo, run.copy_output)
                if not run.recall() and request.get("begun"):  # its record was lost, or never written
                    run.record["state"] = "orphaned"
                if run.record["state"] == "starting":
                    self._spawn(run, request)
            self._tell(run.record)
        except OSError as error:
            self._release(request["id"])
            failure = {"state": "exited", "code": _CANNOT_START, "error": f"{CANNOT_SPAWN}: {error}"}
            self._tell({"id": request["id"], "attempt": request["attempt"]} | failure)

    def _release(self, run_id: int) -> None:
        if run := self._runs.pop(run_id, None):
            run.drain_output()
            self._unwatch(run.fifo)
            run.log.close()

    def _spawn(self, run: Run, request: Message) -> None:
        # The pipe closes on a successful exec. Otherwise it carries the reason.
        reader, writer = os.pipe()
        try:
            if (pid := os.fork()) == 0:
                self._exec_task(run, request, writer)
        except OSError:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        run.record |= {"pid": pid, "born": time.time()}
        run.save()
        run.error_pipe, self._children[pid] = reader, run
        self._watch(reader, partial(self._learn_start, run))

    def _exec_task(self, run: Run, request: Message, error_pipe: int) -> NoReturn:
        step = CANNOT_SET_UP
        try:
            signal.set_wakeup_fd(-1)
            os.setsid()
            output = os.open(run.fifo_path, os.O_RDWR)
            os.dup2(output, 1)
            os.dup2(output, 2)
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            if score := request.get("oom_score_adj"):
                with contextlib.suppress(OSError):  # only Linux has this file
                    os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"%d" % score)
            if user := request["user"]:
                os.fchown(output, *user)  # so that it can open /dev/stdout
            _confine(request, self._forbid_privileges)
            step = f"could not run {request['argv'][0]}"
            os.execve(_find(request["argv"][0], request["env"]["PATH"]), request["argv"], request["env"])
        except BaseException as error:
            os.write(
                error_pipe,
                f"{step}: {getattr(error, 'strerror', None) or error}".encode(errors="replace")[:400],
            )
        finally:
            os._exit(_CANNOT_START)

    def _learn_start(self, run: Run) -> None:
        if run.error_pipe is None:
            return
        error = os.read(run.error_pipe, 400)
        self._unwatch(run.error_pipe)
        run.error_pipe = None
        if error:
            run.record["error"] = error.decode(errors="replace")
            run.log.write(b"packhorse: " + error + b"\n")
        else:
            run.record["state"] = "running"
            self._tell(run.record)

    def _reap(self, wake: int) -> None:
        os.read(wake, 4096)
        while self._children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            run, code = self._children.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])
            self._learn_start(run)
            if self._runs.get(run.record["id"]) is run:
                run.drain_output()
            run.record |= {"state": "exited", "code": code if code >= 0 else 128 - code}
            if self._runs.get(run.record["id"], run) is run:  # otherwise a later attempt is using the directory
                run.save()
            self._tell(run.record)


def _confine(request: Message, forbid_privileges: Callable[[], object]) -> None:
    """Move this process into the task's cgroups and directory, and give it the task's user."""
    for path in request["join"]:
        os.write(os.open(path, os.O_WRONLY), b"0")
    os.chdir(request["cwd"])
    if user := request["user"]:
        os.setgroups([])
        os.setgid(user[1])
        os.setuid(user[0])
    forbid_privileges()
    os.umask(0o077)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def _find(program: str, path: str) -> str:
    for candidate in [program] if "/" in program else [f"{each or '.'}/{program}" for each in path.split(":")]:
        if candidate == program or (os.access(candidate, os.X_OK) and not os.path.isdir(candidate)):
            return candidate
    raise LookupError(f"it is not on the task's PATH, {path}")


def _no_new_privileges() -> Callable[[], object]:
    """Return a function that stops the calling process from gaining privileges through set-user-id programs."""
    if sys.platform != "linux":
        return lambda: None
    import ctypes

    return partial(ctypes.CDLL(None).prctl, _PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _run_once(request: Message) -> NoReturn:
    """Handle `--once`: execute one command in a task's environment, such as a health check, on the caller's streams."""
    try:
        if os.isatty(0):
            import fcntl
            import termios

            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            if request["user"]:
                os.fchown(0, *request["user"])
        _confine(request, _no_new_privileges())
        os.execve(_find(request["argv"][0], request["env"]["PATH"]), request["argv"], request["env"])
    except (OSError, LookupError) as error:
        print(f"could not run {request['argv'][0]}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
    sys.exit(_CANNOT_START)


if __name__ == "__main__":
    if sys.argv[1] == "--once":
        with open(int(sys.argv[2])) as _file:
            _request = json.load(_file)
        _run_once(_request)
    _listener = socket.socket(fileno=int(sys.argv[1]))
    _listener.set_inheritable(False)
    Keeper(_listener).serve()
