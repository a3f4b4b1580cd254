"""Builds the configuration for Traefik's HTTP provider from the routes that jobs declare.

Names of jobs and namespaces hold no dot, so names that join them with dots cannot collide.
"""

import re
from typing import Any, NamedTuple

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.master.encoding import to_json
from packhorse.master.views.endpoints import serving, serving_stamp
from packhorse.master.views.route_ports import route_port
from packhorse.model.job import JobKey
from packhorse.model.route import WILDCARD, Route
from packhorse.model.viewer import Viewer

_SHARED = "packhorse"  # the name of the transport, and the prefix of the middlewares
_RETRY, _REDIRECT = f"{_SHARED}-retry", f"{_SHARED}-https"
_ATTEMPTS = 4  # Traefik tries again only if no part of the request has been sent
# An idle connection is closed before any usual server would close it, so no request is sent on one that is closing.
_TRANSPORT = {"forwardingTimeouts": {"dialTimeout": "1s", "idleConnTimeout": "1s"}}
_SHORTEST_CHECK_INTERVAL_S = 2.0
_EXACT_HOST = 2000  # more than the length of any path
_PROXIES_CACHED = 4


class ProxySettings(NamedTuple):
    """What the configuration must know about the proxy that asks for it."""

    https_port: int = 443
    cert_resolver: str | None = None


class _Entries(NamedTuple):
    """One job's routers and services, as JSON members without the braces around them."""

    stamp: object
    routers: bytes
    services: bytes


class TraefikProvider:
    """Keeps each job's part of the configuration, so that a poll rebuilds only the jobs that have changed."""

    def __init__(self) -> None:
        self._caches: dict[object, dict[JobKey, _Entries]] = {}  # the least recently used first

    def configuration(self, cell: Cell, viewer: Viewer, proxy: ProxySettings) -> bytes:
        """Return the JSON. The same state always gives the same bytes, so that Traefik does not reload in vain."""
        variant = proxy, viewer.sees_machines
        cache = self._caches[variant] = self._caches.pop(variant, {})
        if len(self._caches) > _PROXIES_CACHED:
            del self._caches[next(iter(self._caches))]
        if len(cache) > 2 * len(cell.routes):
            cache.clear()  # most of its jobs are gone
        entries = []
        for key in sorted(cell.routes):
            job = cell.jobs[key]
            if viewer.sees(key.namespace) and job.spec.routes and not job.job.stopped:
                stamp = serving_stamp(job), job.job, [cell.routes.has_tls(each.host) for each in job.spec.routes]
                if key not in cache or cache[key].stamp != stamp:
                    cache[key] = _Entries(stamp, *(to_json(each)[1:-1] for each in _of_job(cell, job, viewer, proxy)))
                entries.append(cache[key])
        redirect = {"scheme": "https", "port": str(proxy.https_port), "permanent": True}
        middlewares = {_RETRY: {"retry": {"attempts": _ATTEMPTS}}, _REDIRECT: {"redirectScheme": redirect}}
        sections = [to_json({"middlewares": middlewares, "serversTransports": {_SHARED: _TRANSPORT}})[1:-1]]
        if entries:  # Traefik refuses an empty section.
            sections.append(b'"routers":{%b}' % b",".join([each.routers for each in entries]))
            sections.append(b'"services":{%b}' % b",".join([each.services for each in entries]))
        return b'{"http":{%b}}' % b",".join(sections)


def _of_job(cell: Cell, job: JobState, viewer: Viewer, proxy: ProxySettings) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a job's routers and services. Routes that lead to the same ports share a service."""
    endpoints = [
        each for each in serving(cell, job) if viewer.address(each.address, each.assignment.machine) == each.address
    ]
    versions = sorted({job.job.version, *(each.assignment.version for each in endpoints)})
    routers: dict[str, Any] = {}
    services: dict[str, Any] = {}
    names: dict[tuple[str | None, ...], str] = {}
    for at, route in enumerate(job.spec.routes):
        name = f"{job.key.name}.{job.key.namespace}" + (f".{at}" if at else "")
        ports = {version: port for version in versions if (port := route_port(job, route, version))}
        service = names.setdefault(tuple(map(ports.get, versions)), name)
        if service == name:
            urls = [f"http://{each.target(port)}" for each in endpoints if (port := ports.get(each.assignment.version))]
            services[name] = _service(urls, _health_check(job, ports))
        routers |= _routers(name, route, service, proxy, host_has_tls=cell.routes.has_tls(route.host))
    return routers, services


def _routers(name: str, route: Route, service: str, proxy: ProxySettings, *, host_has_tls: bool) -> dict[str, Any]:
    """Return the router for HTTP, and one for HTTPS if the host has TLS.

    Even a route without TLS needs the second, or its requests over HTTPS would go to the job of a shorter path. That
    router ranks higher, because an entry point can turn TLS on for the first, which would then redirect for ever.
    """
    priority = 2 * (len(route.path) + _EXACT_HOST * (not route.host.startswith(WILDCARD)))
    router = {"rule": _rule(route), "priority": priority, "service": service, "middlewares": [_RETRY]}
    routers = {name: router | {"middlewares": [_REDIRECT]} if route.tls else router}
    if host_has_tls:
        resolved = route.tls and proxy.cert_resolver
        tls = {"certResolver": proxy.cert_resolver, "domains": [{"main": route.host}]} if resolved else {}
        routers[f"{name}.tls"] = router | {"priority": priority + 1, "tls": tls}
    return routers


def _rule(route: Route) -> str:
    host = f"Host(`{route.host}`)"
    if route.host.startswith(WILDCARD):
        host = rf"HostRegexp(`^[^.]+{re.escape(route.host[1:])}\.?$`)"
    return host if route.path == "/" else f"{host} && (Path(`{route.path}`) || PathPrefix(`{route.path}/`))"


def _service(urls: list[str], health_check: dict[str, Any] | None) -> dict[str, Any]:
    """Return a service. Traefik answers 503 for one that has no servers."""
    balancer = {"serversTransport": _SHARED, "servers": [{"url": url} for url in urls], "healthCheck": health_check}
    return {"loadBalancer": {name: value for name, value in balancer.items() if value}}


def _health_check(job: JobState, ports: dict[int, str]) -> dict[str, Any] | None:
    """Return the job's health check for Traefik, if it is an HTTP check on the port that each version has in `ports`.

    Traefik has one check for all of a service's tasks, and acts on the first failure. So there is none while versions
    differ in their paths, or while a new path is on trial and may be mistyped.
    """
    checks = {version: job.settings(version).health for version in ports}
    check = job.spec.health
    if not (check and check.http) or check.http.startswith("//"):  # Traefik would read that as another host
        return None
    if any(not each or (each.http, each.port) != (check.http, ports[version]) for version, each in checks.items()):
        return None
    if job.job.rollout and not ((good := job.specs[job.job.rollout.fallback].health) and good.http == check.http):
        return None
    return {
        "path": check.http,
        "interval": f"{max(check.interval_s, _SHORTEST_CHECK_INTERVAL_S):.3f}s",
        "timeout": f"{check.timeout_s:.3f}s",
        "followRedirects": False,
    }
