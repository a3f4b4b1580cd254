import msgspec

from packhorse.model.machine import AgentVersion
from packhorse.wire import link
from tests.rigs.harness import machine


def test_a_hello_without_a_version_is_protocol_1_of_an_unknown_release():
    encoded = link.encode({"type": "hello", "machine": machine("a"), "reports": []})
    assert link.from_agent.decode(encoded).agent == link.version_in(encoded) == AgentVersion("", 1)
    assert link.incompatibility(AgentVersion()) == link.incompatibility(link.THIS_AGENT) == ""


def test_the_version_can_be_read_from_a_hello_of_any_shape():
    hello = {"type": "greeting", "machine": 7, "agent": {"release": "99.0", "protocol": 40, "features": ["x"]}}
    assert link.version_in(msgspec.msgpack.encode(hello)) == AgentVersion("99.0", 40)


def test_a_refusal_says_which_side_to_upgrade(monkeypatch):
    assert "upgrade the masters" in link.incompatibility(AgentVersion("99.0", link.PROTOCOL + 1))
    monkeypatch.setattr(link, "OLDEST_PROTOCOL", 2)
    refusal = link.incompatibility(AgentVersion())
    assert refusal.startswith("the agent (Packhorse of an unknown release) speaks link protocol 1")
    assert refusal.endswith("upgrade the agent")
