"""Orders for a `StandaloneAgent` whose attempts are not expected to start, and the exits that it reports for them."""

from packhorse.model.job import JobKey, Kind, Limits, Resources
from packhorse.model.order import AssignmentInfo, Desired, Order, Template
from packhorse.supervisor.local_assignment import Exited
from tests.rigs.standalone_agent import soon


def order(agent, number, command, **fields):
    usual = {"job": JobKey("default", "j"), "version": 1, "kind": Kind.BATCH, "replicas": 1, "image": None}
    usual |= {"env": {}, "resources": Resources(cpu_milli=500), "limits": Limits(), "port_names": ()}
    usual |= {"retries": 0, "max_runtime_s": None, "stop_grace_s": 60.0, "command": command}
    slot = AssignmentInfo(number, 0, (), (), attempt=1, failures=0)
    agent.runner.apply_order(Desired(whole=False, epoch=1, revision=1, run=[Order(Template(**usual | fields), [slot])]))


def stop(agent, number):
    agent.runner.apply_order(Desired(whole=False, epoch=1, revision=1, stop=[number]))


class Exits:
    """Listens to what the drivers tell the supervisor of the stall's present agent."""

    def __init__(self, agent):
        self._seen, observe = {}, agent.runner.supervisor.observe

        def listen(seen, now_s):
            if isinstance(seen, Exited):
                self._seen.setdefault(seen.id, seen)
            observe(seen, now_s)

        agent.runner.supervisor.observe = listen

    def __contains__(self, number):
        return number in self._seen

    async def of(self, number, seconds=30):
        """Of its first attempt to end."""
        return await soon(lambda: self._seen.get(number), seconds)
