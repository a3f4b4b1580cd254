"""Runs an attempt as plain processes, with its own cgroup and directory, and its namespace's user."""

import asyncio
import contextlib
import signal
from pathlib import Path

import msgspec
from msgspec import structs

from packhorse import background
from packhorse.drivers.host import Host, check_ports_are_free
from packhorse.drivers.linux.cgroup_gauge import CgroupGauge
from packhorse.drivers.linux.cgroups import Cgroup
from packhorse.drivers.linux.counters import CounterSum, UsageCounters
from packhorse.drivers.linux.priority import USUAL, KernelPriority, rank_processes
from packhorse.drivers.linux.process_tree import MARK_VARIABLE, MarkCache, ProcessTree
from packhorse.drivers.process.keeper_link import KeeperLink, RunRecord, RunRequest, saved_record
from packhorse.drivers.process.keeper_watch import SILENCE, KeeperWatch
from packhorse.drivers.process.permit import Permit
from packhorse.drivers.process.run import PartRun
from packhorse.drivers.process.session import ProcessSession
from packhorse.drivers.sandbox import CannotStartError, CommandSession, PartExit, StatusCallback
from packhorse.files import write_private
from packhorse.model.backoff import Backoff
from packhorse.model.parts import MAX_SIDE_PARTS, Command, Part, PartRole
from packhorse.supervisor.environment import arguments, secret_variables, variables
from packhorse.supervisor.local_assignment import LocalAssignment
from packhorse.supervisor.throttle import weight_milli

_POLL_S = 1.0
_UNTIL_EMPTY = Backoff(first_s=0.002, longest_s=0.2)  # for polling until a part's processes have gone


class ProcessDriver:
    """What all process tasks on a machine share: the link to the keeper, and the loop that polls their state."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.marks = MarkCache()
        self.runs: dict[int, PartRun] = {}  # by the keeper's id
        self.keeper = KeeperLink(host.records, lambda: map(PartRun.for_keeper, self._unfinished()), self._learn)
        self.keeper.on_hang_up = self._hold_pipes
        self.watch = KeeperWatch(self.keeper, host.records, host.faults, self._hold_pipes)

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(background.restarting("talking to the keeper", self.keeper.serve))
            while True:
                await asyncio.sleep(_POLL_S)
                self._poll()

    def release_assignment(self, assignment_id: int) -> None:
        """Let the keeper forget every part of an assignment that this agent has no sandbox for."""
        for run_id in (assignment_id, *(_side_id(assignment_id, at) for at in range(2 * MAX_SIDE_PARTS))):
            self.keeper.release(run_id)

    def _unfinished(self) -> list[PartRun]:
        return [run for run in self.runs.values() if not run.exit]

    def _hold_pipes(self) -> None:
        for run in self._unfinished():
            run.hold_pipe()

    def _learn(self, record: RunRecord) -> None:
        if (run := self.runs.get(record.id)) and run.request.attempt == record.attempt and not run.exit:
            with background.contained("handling the keeper's report on a task"):
                run.learn(record)

    def _poll(self) -> None:
        with background.contained("watching the keeper"):
            self.watch.poll()
        for run in self._unfinished():
            with background.contained("watching a task's processes"):
                run.poll(keeper_is_silent=self.watch.is_silent)
                # Under cgroups v1 the OOM killer ends only one process, so the rest of the task is killed here.
                if run.tree.group and run.tree.group.out_of_memory():
                    run.tree.send(signal.SIGKILL)


class ProcessSandbox:
    """The `Sandbox` for an attempt that runs as plain processes."""

    def __init__(self, driver: ProcessDriver, assignment: LocalAssignment) -> None:
        self.on_health_fault: StatusCallback = lambda health_fault: None
        self._driver = driver
        self._host = driver.host
        self._assignment = assignment
        self._attempt = assignment.progress.attempt
        self._name = driver.host.attempt_name(assignment)
        self._runs: dict[str, PartRun] = {}
        self._secrets: dict[str, str] = {}  # its secret variables, as they were when the attempt began
        self._group: Cgroup | None = None
        self._gauge: CgroupGauge | None = None
        self._counter_sum = CounterSum()

    def has_begun(self, part: Part) -> bool:
        if (used := self._permit(part).was_used()) is not None:
            return used
        record = saved_record(self._host.directory(self._assignment, part.name))
        return record is not None and record.attempt == self._attempt

    async def resolve(self, tell: StatusCallback) -> dict[str, str]:
        return {}

    async def fetch(self, tell: StatusCallback) -> None:
        pass

    async def start(self, part: Part, *, begun: bool) -> int | None:
        if self._driver.watch.is_silent and not begun and self._permit(part).withdraw():
            raise CannotStartError(f"its machine cannot start it: {SILENCE}", displaced=True)
        if not self._runs:
            self._set_up(part, begun=begun)
        run = self._new_run(part, begun=begun)
        self._runs[part.name] = self._driver.runs[run.request.id] = run
        self._driver.keeper.run(run.for_keeper())
        await run.found.wait()
        self.apply_priority()
        return None if run.exit else run.pid

    async def wait(self, part: Part) -> PartExit:
        run, pause_s = self._runs[part.name], _UNTIL_EMPTY.first_s
        while run.exit is None:
            await run.ended.wait()
        while run.tree.members() if run.graceful else run.tree.send(signal.SIGKILL):
            await asyncio.sleep(pause_s)
            pause_s = _UNTIL_EMPTY.after_s(pause_s)
        out_of_memory = any(each and each.out_of_memory() for each in (run.tree.group, self._group))
        self._release(run)
        return run.exit._replace(out_of_memory=out_of_memory, unobserved=run.exit.unobserved and not out_of_memory)

    def signal(self, part: Part, *, kill: bool) -> None:
        run = self._runs[part.name]
        run.graceful, run.awaits_code = not kill, False
        run.killed |= run.tree.send(signal.SIGKILL if kill else signal.SIGTERM) and kill

    def read(self) -> UsageCounters | None:
        if self._gauge:
            return self._gauge.read()
        found = {name: run.gauge.read(run.tree.recent_members()) for name, run in self._runs.items() if not run.exit}
        parts = {name: counters for name, counters in found.items() if counters}
        return self._counter_sum.add(parts) if parts else None

    async def layer_bytes(self) -> int:
        return 0

    def apply_priority(self) -> None:
        priority = KernelPriority.of(self._assignment)
        if self._group:
            with contextlib.suppress(OSError):  # it has just ended
                priority.write_to(self._group)
        for run in self._runs.values():
            if run.found.is_set() and not run.exit and run.rank != priority.rank:
                run.rank = priority.rank
                rank_processes(run.tree.members, priority.rank)

    def addresses(self, port: str) -> list[tuple[str, int]]:
        number = self._assignment.info.ports[self._assignment.template.port_names.index(port)]
        return [(each, number) for each in dict.fromkeys(filter(None, ("127.0.0.1", self._host.address)))]

    async def run_command(self, part: Part, command: Command, terminal: str | None) -> CommandSession:
        run = self._runs[part.name]
        env = run.request.env | ({"TERM": terminal} if terminal else {})
        request = structs.replace(run.request, argv=arguments(command, run.variables), env=env)
        return await ProcessSession.open(
            request, KernelPriority.of(self._assignment).rank, with_terminal=terminal is not None
        )

    async def can_run_commands(self) -> bool:
        return True

    async def close(self) -> None:
        for part in self._assignment.template.parts:
            self._permit(part).discard()
        for run in (run for run in self._runs.values() if self._driver.runs.get(run.request.id) is run):
            self._release(run)
            while run.tree.send(signal.SIGKILL):
                await asyncio.sleep(0.05)
        if self._group:
            self._group.remove()

    def _set_up(self, first: Part, *, begun: bool) -> None:
        """Prepare the work directory and the cgroup.

        An attempt that has begun is left alone, even if its volume is gone.
        """
        assignment, host = self._assignment, self._host
        if not begun:
            if not (host.directory(assignment, first.name) / "output").exists():
                check_ports_are_free(assignment)
            links = host.artifacts.places(assignment.template) | host.volumes_of(assignment)
            host.workspace.for_processes(assignment, host.user(assignment), links)
        self._secrets = secret_variables(assignment.template)
        self._group = self._find_group(begun=begun) or (None if begun else self._make_group())
        self._gauge = CgroupGauge.of(self._group)

    def _new_run(self, part: Part, *, begun: bool) -> PartRun:
        assignment = self._assignment
        host = self._host
        permit = self._permit(part)
        directory = host.directory(assignment, part.name)
        user = host.user(assignment)
        rank = KernelPriority.of(assignment).rank
        if begun:
            with contextlib.suppress(OSError):  # a full disk must not end a running task
                directory.mkdir(0o700, parents=True, exist_ok=True)
        else:
            directory.mkdir(0o700, exist_ok=True)
            permit.grant()
        several = bool(assignment.template.before_main)
        group = self._group.part(part.name) if self._group and several else self._group
        mark = f"{self._name}-{part.name}" if several else self._name
        marked, base = {MARK_VARIABLE: mark}, self._base_variables()
        environment = variables(assignment, part, host.machine, host.address, base | marked) | marked
        request = RunRequest(
            id=assignment.id
            if part.role is PartRole.MAIN
            else _side_id(assignment.id, assignment.template.parts.index(part)),
            attempt=self._attempt,
            dir=str(directory),
            argv=arguments(part.command, environment),
            env=environment | self._secrets,
            cwd=base["HOME"],
            user=(user.uid, user.gid) if host.users.can_switch else None,
            join=group.join_files() if group else [],
            oom_score_adj=rank.oom_score_adj,
        )
        stopping = assignment.kill_at_s is not None
        return PartRun(
            request,
            environment,
            ProcessTree(group, mark, self._driver.marks),
            permit,
            begun=begun,
            graceful=stopping,
            awaits_code=assignment.template.kind.runs_to_completion
            and part.role is not PartRole.SIDECAR
            and not stopping,
            pid=assignment.progress.pid if part.role is PartRole.MAIN else None,
            rank=rank if not begun and rank.io_priority == USUAL.io_priority else None,
        )

    def _release(self, run: PartRun) -> None:
        if self._driver.runs.get(run.request.id) is run:
            run.close_pipe()
            del self._driver.runs[run.request.id]
            self._driver.keeper.release(run.request.id)

    def _permit(self, part: Part) -> Permit:
        return Permit(self._host.directory(self._assignment, part.name), self._attempt)

    def _base_variables(self) -> dict[str, str]:
        assignment, host = self._assignment, self._host
        return {
            **dict.fromkeys(("HOME", "TMPDIR", "PACKHORSE_SCRATCH"), str(host.workspace.directory(assignment))),
            **dict.fromkeys(("USER", "LOGNAME"), host.user(assignment).name),
            "PATH": host.path,
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",  # without a terminal, Python buffers its output, which looks like a hang
            "PACKHORSE_NOTICE_FILE": str(host.workspace.notice_file(assignment)),
        }

    def _find_group(self, *, begun: bool) -> Cgroup | None:
        """Return the attempt's existing cgroup. It stays there even if the agent has since moved to another cgroup."""
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            group = msgspec.json.decode(self._group_record.read_bytes(), type=Cgroup)
            if group.paths and group.directory.name == self._name and group.directory.exists():
                return group
        if begun and self._host.cgroups and (group := self._host.cgroups.child(self._name)).directory.exists():
            return group
        return None

    def _make_group(self) -> Cgroup | None:
        if self._host.cgroups is None:
            return None
        group = self._host.cgroups.child(self._name)
        try:
            group.create(weight_milli(self._assignment.template), self._assignment.template.limits)
            write_private(self._group_record, msgspec.json.encode(group), durable=False)
        except OSError:
            group.remove()
            raise
        return group

    @property
    def _group_record(self) -> Path:
        return self._host.directory(self._assignment) / "cgroup.json"


def _side_id(assignment_id: int, position: int) -> int:
    """Return the id by which the keeper knows an init step or a sidecar."""
    return -(assignment_id * 2 * MAX_SIDE_PARTS + position)
