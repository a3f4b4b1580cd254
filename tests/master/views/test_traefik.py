import json

import pytest

from packhorse.master.routes.proxy import _would_lose_sites
from packhorse.master.views.route_ports import routed_ports
from packhorse.master.views.routes import routes_of
from packhorse.master.views.traefik import ProxySettings, TraefikProvider
from packhorse.model import event as events
from packhorse.model.viewer import SEES_ALL, Viewer
from tests.rigs.harness import Harness, key, machine

WEB = {"ports": {"http": {}}, "routes": {"host": "a.example"}, "health": {"http": "/up"}}


class Proxied(Harness):
    def __init__(self):
        super().__init__(machine("a", address="10.0.0.1"), machine("b", address="fd00::2"))
        self.provider = TraefikProvider()

    def config(self, viewer=SEES_ALL, **proxy):
        """What a provider with a warm cache says, which must be what a new one says."""
        found = self.provider.configuration(self.cell, viewer, ProxySettings(**proxy))
        assert found == TraefikProvider().configuration(self.cell, viewer, ProxySettings(**proxy))
        return json.loads(found)["http"]

    def balancer(self, name="web.default"):
        return self.config()["services"][name]["loadBalancer"]

    def ports(self, name="web.default"):
        return sorted(int(each["url"].rpartition(":")[2]) for each in self.balancer(name).get("servers", ()))


@pytest.fixture
def harness():
    return Proxied()


def test_only_declared_routes_of_running_jobs_that_the_token_sees_are_published(harness):
    harness.run("private", ports={"http": {}})
    assert harness.config().keys() == {"middlewares", "serversTransports"}
    harness.run("a-b", namespace="c", replicas=2, **WEB)
    harness.run("a", namespace="b-c", **WEB | {"routes": {"host": "b.example"}})
    assert "servers" not in harness.balancer("a-b.c")
    harness.obey()
    urls = [each["url"].rpartition(":")[0] for each in harness.balancer("a-b.c")["servers"]]
    assert sorted(urls) == ["http://10.0.0.1", "http://[fd00::2]"]
    assert harness.config()["routers"].keys() == {"a-b.c", "a.b-c"}
    assert harness.config(Viewer(("c",), sees_machines=True))["services"].keys() == {"a-b.c"}
    harness.handle(events.Stop(key("c/a-b")))
    assert harness.config()["routers"].keys() == {"a.b-c"}
    assert [each.published for each in routes_of(harness.cell, harness.job("c/a-b"))] == [False]


def test_a_canary_with_a_renamed_port_serves_beside_the_old_tasks(harness):
    harness.run(replicas=2, **WEB | {"ports": {"admin": {}, "http": {}}, "health": None})
    harness.obey()
    old = sorted(each.ports[1] for each in harness.live())
    routes = [{"host": "a.example", "port": "web"}, {"host": "new.example", "port": "web"}]
    harness.run(replicas=2, ports={"web": {}}, routes=routes, update={"canary": 1, "promote": "manual"})
    assert (harness.ports(), harness.ports("web.default.1")) == (old, [])
    assert [routed_ports(harness.job(), version) for version in (1, 2)] == [{"http"}, {"web"}]
    harness.obey()
    [canary] = [each.ports[0] for each in harness.live() if each.version == 2]
    assert (harness.ports(), harness.ports("web.default.1")) == (sorted([*old, canary]), [canary])
    assert [each.endpoints for each in routes_of(harness.cell, harness.job())] == [3, 1]


def test_a_route_changes_its_port_in_place(harness):
    for port, at in (("a", 0), ("b", 1)):
        harness.run(ports={"a": {}, "b": {}}, routes={"host": "a.example", "port": port})
        harness.obey()
        [task] = harness.live()
        assert (task.version, harness.ports(), routed_ports(harness.job(), 1)) == (1, [task.ports[at]], {port})


def test_traefik_gets_a_health_check_only_once_it_is_known_to_suit_every_task(harness):
    quick = WEB | {"update": {"trial": "2s", "soak": "1s"}}
    harness.run(**quick)
    harness.obey()
    assert harness.balancer()["healthCheck"]["path"] == "/up"
    harness.run(**quick | {"health": {"http": "/mistyped"}})
    assert "healthCheck" not in harness.balancer()
    harness.wait(5)
    assert harness.balancer()["healthCheck"]["path"] == "/mistyped"


@pytest.mark.parametrize(
    "health", [{"port": "http"}, {"http": "/", "port": "admin"}, {"http": "//b.example", "port": "http"}]
)
def test_other_health_checks_stay_with_the_agent(harness, health):
    harness.run(**WEB | {"ports": {"admin": {}, "http": {}}, "health": health})
    harness.obey()
    assert harness.balancer().keys() == {"servers", "serversTransport"}


def test_only_a_route_with_tls_gets_a_certificate_and_its_neighbours_are_served_over_https_too(harness):
    harness.run(**WEB | {"routes": {"host": "a.b.example", "path": "/api"}})
    assert harness.config()["routers"].keys() == {"web.default"}
    harness.run("rest", **WEB | {"routes": {"host": "*.b.example", "tls": True}})
    assert harness.config()["routers"]["web.default.tls"]["tls"] == {}
    found = harness.config(cert_resolver="acme", https_port=8443)
    assert {name: each["tls"] for name, each in found["routers"].items() if "tls" in each} == {
        "web.default.tls": {},
        "rest.default.tls": {"certResolver": "acme", "domains": [{"main": "*.b.example"}]},
    }
    assert found["middlewares"]["packhorse-https"]["redirectScheme"]["port"] == "8443"


def test_an_upgraded_cell_drops_no_site_until_the_operator_is_ready(harness):
    def refused():
        return [_would_lose_sites(harness.cell, SEES_ALL, query) for query in ({}, {"domain": "example.test"})]

    harness.run(ports={"http": {}})
    harness.run("other", ports={"http": {}})
    assert refused() == [False, False]
    harness.namespace(isolation=False)
    assert refused() == [True, True]
    harness.run(**WEB)
    assert refused() == [False, True]
    harness.run("other", ports={"http": {}}, routes={"host": "b.example"})
    assert refused() == [False, False]
