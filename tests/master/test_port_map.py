"""The port map that agents hold is the cell's, whatever happens to jobs, machines and links."""

import asyncio
import random

import pytest

from packhorse.agent.firewall.port_map import PortMapCopy
from packhorse.master.agents.port_map import PortMapPublisher
from packhorse.master.views.port_map import machine_ports, network_policy
from packhorse.model import event as events
from packhorse.model.network import Listener, MachineListeners
from packhorse.wire import link as wire
from tests.rigs.harness import Harness, machine


class Publishing(Harness):
    """A harness that passes each step to a publisher, as the leader does."""

    def __init__(self, count):
        self.publisher = PortMapPublisher()
        super().__init__(*(machine(f"m{at}", address=f"192.0.2.{at}", isolates=True) for at in range(count)))

    def settle(self):
        while self.controller.busy:
            step = self.controller.step(self.now)
            self.publisher.prepare(self.cell, step.batch.changes)
            self.publisher.committed()

    def connect(self, agent):
        self.publisher.subscribe(agent.send, dict(agent.copy.digests))
        self.handle(events.Connected(self.cell.machines["m0"].spec))
        self.publisher.catch_up(agent.send)

    def true_map(self):
        present = (each for each in self.cell.machines.values() if not each.removed)
        return network_policy(self.cell), {each.name: machine_ports(self.cell, each) for each in present}


class Agent:
    def __init__(self, path):
        self.path, self.copy, self.got = path, PortMapCopy(path), []

    def send(self, data):
        self.got.append(wire.from_master.decode(data))
        self.copy.take(self.got[-1])

    @property
    def map(self):
        return self.copy.policy, self.copy.machines


def anything(harness, rng):
    other = rng.choice([each for each in harness.cell.machine_names() if each != "m0"])
    match rng.randrange(7):
        case 0 | 1:
            name, namespace = rng.choice("ab"), rng.choice(["default", "shop"])
            harness.run(
                name,
                namespace=namespace,
                replicas=rng.randrange(4),
                env={"V": str(rng.randrange(2))},
                ports={"http": {}} | rng.choice([{}, {"admin": {}}]),
                allow={"namespaces": rng.choice([[], ["billing"]])},
                routes=rng.choice([[], [{"host": f"{name}.{namespace}.test", "port": "http"}]]),
            )
        case 2 | 3:
            harness.obey_once()
        case 4:
            harness.namespace("shop", isolation=rng.random() < 0.5)
        case 5:
            harness.handle(events.ListenersReported(MachineListeners(other, (Listener(rng.randrange(1, 3), "shop"),))))
        case 6 if len(harness.cell.machine_names()) > 3:
            harness.handle(events.Disconnected(other), events.Abandon([other]), events.RemoveMachine(other))


@pytest.mark.parametrize("seed", range(8))
def test_an_agent_ends_with_the_cells_map_through_lost_links_restarts_and_failovers(seed, tmp_path):
    async def story():
        rng, harness, agent = random.Random(seed), Publishing(8), Agent(tmp_path / "map")
        harness.connect(agent)
        for _ in range(60):
            if lost_link := rng.random() < 0.2:
                harness.publisher.unsubscribe(agent.send)
                agent = Agent(agent.path) if rng.random() < 0.5 else agent
                if rng.random() < 0.5:
                    harness.publisher.end_term()
            for _ in range(rng.randrange(1, 4)):
                anything(harness, rng)
            harness.connect(agent) if lost_link else harness.publisher.catch_up(agent.send)
            assert agent.map == harness.true_map()
        assert Agent(agent.path).map == agent.map

    asyncio.run(story())


def test_a_new_leader_sends_only_what_an_agent_lacks_and_others_get_changes_unasked(tmp_path):
    async def story():
        harness, agent = Publishing(50), Agent(tmp_path / "map")
        harness.run(replicas=40, ports={"http": {}})
        harness.connect(agent)
        harness.publisher.unsubscribe(agent.send)
        harness.publisher.end_term()
        harness.run("new", ports={"http": {}})
        harness.connect(agent)
        assert [len(each.machines) for each in agent.got] == [50, 1]
        harness.obey()
        harness.run("newer", ports={"http": {}})
        async with asyncio.timeout(10):
            while agent.map != harness.true_map():
                await asyncio.sleep(0.01)
        assert [len(each.machines) for each in agent.got] == [50, 1, 1]

    asyncio.run(story())


def test_a_journal_that_was_cut_short_keeps_what_came_before(tmp_path):
    async def story():
        harness, agent = Publishing(2), Agent(tmp_path / "map")
        harness.connect(agent)
        before = harness.true_map()
        harness.run(ports={"http": {}})
        harness.publisher.catch_up(agent.send)
        agent.path.write_bytes(agent.path.read_bytes()[:-9])
        assert Agent(agent.path).map == before != agent.map

    asyncio.run(story())
