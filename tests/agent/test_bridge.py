import asyncio
from types import SimpleNamespace

from packhorse.agent.discovery.bridge import Bridge
from packhorse.model.directory import Service, ServiceEndpoint
from packhorse.model.job import JobKey

HERE = "192.0.2.1"


class SlowEngine:
    """Stands in for the container driver, and answers when it is told to."""

    def __init__(self):
        self.addresses, self.asked, self.may_answer = {}, asyncio.Event(), asyncio.Event()
        self.engine = SimpleNamespace(known_facts=SimpleNamespace(bridge="172.17.0.0/16", is_rootless=False))

    async def published(self):
        self.asked.set()
        await self.may_answer.wait()
        return {}


def test_an_agent_that_is_stopped_just_as_the_engine_answers_does_stop():
    async def story():
        engine = SlowEngine()
        neighbour = Service(JobKey("default", "web"), True, (ServiceEndpoint(1, 0, HERE, {}, {}),))
        looking = asyncio.create_task(Bridge(engine, {}, HERE).find_neighbours([neighbour]))
        await engine.asked.wait()
        engine.may_answer.set()
        looking.cancel()
        await asyncio.wait([looking])
        return looking.cancelled()

    assert asyncio.run(story())
