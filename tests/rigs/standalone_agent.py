"""All of an agent but its link, in the test's own process, so that a test can see and steer its attempts."""

import asyncio
import contextlib
import functools
import time
from pathlib import Path

from msgspec import structs

from packhorse.agent.runner import Runner
from packhorse.agent.state import AgentState
from packhorse.drivers.containers.driver import ContainerDriver
from packhorse.drivers.disk.directories import delete_elsewhere
from packhorse.drivers.disk.workspace import Workspace
from packhorse.drivers.host import Host
from packhorse.drivers.linux.cgroups import NoCgroupsError, claim_parent
from packhorse.drivers.linux.users import TaskUsers
from packhorse.model.attempt import Phase
from packhorse.model.job import JobKey, Kind, Limits, Resources
from packhorse.model.machine import MachineSpec
from packhorse.model.order import AssignmentInfo, Desired, Order, Template
from packhorse.model.quantities import GIB
from packhorse.model.usage import Metering
from tests.rigs.real import need

SPIN = "while :; do :; done"


def story(test):
    """Runs a test that is a coroutine."""
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def hold(mebibytes):
    """A command that keeps so much memory: nothing reads the pipe, so `dd` stays with its buffer full."""
    return f"dd if=/dev/zero bs={mebibytes}M count=1 2>/dev/null | sleep 600"


async def soon(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.03)
    return result


def own_cgroups():
    try:
        return claim_parent()
    except NoCgroupsError:
        return need(False, "cgroups that this user may use")


class StandaloneAgent:
    def __init__(self, home, *, cgroups=None, engine=None, **offered):
        self.home, self._cgroups, self._engine = Path(home), cgroups, engine
        # So many cores are never busy, so the only ceilings are those that a test sets.
        self._machine = MachineSpec(
            **{"name": "m", "cpu_milli": 10**6, "memory_bytes": 8 * GIB, "disk_bytes": 8 * GIB} | offered
        )

    async def __aenter__(self):
        self.home.mkdir(exist_ok=True)
        state, users = AgentState(self.home), TaskUsers()
        workspace = Workspace(self.home, other_users=users.can_switch and not self._engine)
        self.host = Host("m", "", state.records, workspace, users, self._cgroups)
        self.containers = self._engine and ContainerDriver(self.host, self._engine)
        if self.containers:
            await self.containers.look()
        self.runner = Runner(self._machine, state, self.host, self.containers)
        self.assignments = self.runner.supervisor.assignments
        self._serving = asyncio.create_task(self.runner.serve())
        await asyncio.sleep(0)
        self._order(metering=Metering(report_every_s=0.5))
        return self

    async def __aexit__(self, *_):
        await self.runner.stop_everything(0)
        await self._halt()
        delete_elsewhere(self.home)

    async def restart(self):
        await self._halt()
        await self.__aenter__()

    async def start(self, number, command, **fields):
        """Its duty, once it runs."""
        usual = {"job": JobKey("default", "j"), "version": 1, "kind": Kind.BATCH, "replicas": 1, "image": None}
        usual |= {"env": {}, "resources": Resources(cpu_milli=500), "limits": Limits(), "port_names": ()}
        usual |= {"retries": 0, "max_runtime_s": None, "stop_grace_s": 60.0, "command": command}
        self._order(run=[Order(Template(**usual | fields), [AssignmentInfo(number, 0, (), (), attempt=1, failures=0)])])
        assignment = self.assignments[number]
        await soon(lambda: assignment.progress.phase is not Phase.STARTING)
        assert assignment.started_s or assignment.eviction_reason, assignment.progress.last_exit
        return assignment

    def change(self, number, **fields):
        assignment = self.assignments[number]
        self._order(run=[Order(structs.replace(assignment.template, **fields), [assignment.info])])

    def ceil(self, number, milli):
        """As the supervisor does. Its next reading would lift it, so readings end here."""
        self.runner.supervisor.monitor.forget(self.assignments[number])
        self.runner.attempts[number].read = lambda disk_bytes: None
        self.assignments[number].cpu_ceiling_milli = milli
        self.runner.attempts[number].sandbox.apply_priority()

    async def counted(self, number, condition=lambda counters: True):
        sandbox = self.runner.attempts[number].sandbox
        return await soon(lambda: (found := sandbox.read()) and condition(found) and found)

    async def reported(self, number, condition):
        """The first use that would go to the master and meets the condition."""

        def news():
            uses, _ = self.runner.supervisor.monitor.take_news()
            return next((each for each in uses if each.assignment == number and condition(each)), None)

        return await soon(news)

    async def ended(self, number):
        await soon(lambda: self.assignments[number].progress.phase is Phase.ENDED)
        return self.assignments[number].progress.last_exit

    def log(self, number, part="main"):
        return self.runner.read_log(number, part, 0, 2**16)[1].decode()

    def _order(self, **fields):
        self.runner.apply_order(Desired(whole=False, epoch=1, revision=1, **fields))

    async def _halt(self):
        self._serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._serving
