import dns.message

from packhorse.agent.discovery.records import answer
from packhorse.master.agents.directory import _service
from packhorse.master.views.endpoints import endpoints_of, serving, serving_by_version, serving_stamp
from packhorse.model.viewer import SEES_ALL
from tests.rigs.harness import Harness, machine


def test_an_unresponsive_machines_task_gets_no_traffic_but_keeps_its_own_name_and_its_monitoring():
    harness = Harness(machine("a", address="10.0.0.1"), machine("b", address="10.0.0.2"))
    harness.run(replicas=2, ports={"sql": {"service": 5432}})
    harness.obey()
    stamp, harness.silent = serving_stamp(harness.job()), {"a"}
    harness.wait(7)
    assert serving_stamp(harness.job()) != stamp
    service = _service(harness.cell, harness.job(), ())

    def look_up(name):
        query = dns.message.make_query(f"{name}.default.packhorse", "A")
        return [each.address for each in answer(query, lambda _: service, bool, lambda _: None).answer[0]]

    assert [each.address for each in service.instances] == look_up("web") == look_up("tasks.web") == ["10.0.0.2"]
    assert look_up(f"{harness.homes().index('a')}.web") == ["10.0.0.1"]
    assert len(endpoints_of(harness.cell, harness.job(), SEES_ALL, with_unresponsive=True).endpoints) == 2


def test_the_counts_by_version_follow_silent_machines_and_updates():
    harness = Harness(machine("a"), machine("b"))
    harness.run(replicas=2, ports={"http": {}})

    def counts():
        found = serving_by_version(harness.cell, harness.job())
        assert found.total() == len(serving(harness.cell, harness.job()))
        return found

    assert counts() == {}
    harness.obey()
    assert counts() == {1: 2}
    harness.silent = {"a"}
    harness.wait(7)
    assert counts() == {1: 1}
    harness.silent = set()
    harness.wait(7)
    harness.run(replicas=2, ports={"http": {}}, command="new")
    for _ in range(5):
        harness.obey()
    assert counts() == {2: 2}
    harness.run(replicas=1, ports={"http": {}}, command="new")
    harness.obey()
    harness.silent = set(harness.homes())
    harness.wait(7)
    assert (any(each.unresponsive for each in harness.cell.machines.values()), counts()) == (True, {2: 1})
