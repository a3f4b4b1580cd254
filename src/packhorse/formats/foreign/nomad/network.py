"""A group's ports, and its services with their checks."""

from typing import Any

from packhorse.formats.foreign.importing.checks import timed
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.ports import DraftPort, port_number
from packhorse.formats.foreign.nomad.runtime import Runtime
from packhorse.model.quantities import format_duration


def read_ports(draft: JobBuilder, group: Entry, tasks: list[Entry], *, has_own_network: bool) -> dict[str, DraftPort]:
    """By their labels. Older files have a network in each task's resources."""
    ports: dict[str, DraftPort] = {}
    holders = (group, *(each["resources"] for each in tasks))
    for network in (each for holder in holders for each in holder["network"].one_or_more()):
        if network["mode"].text("host") not in ("host", "bridge"):
            network["mode"].drop("a task's containers share a network of their own, and processes have the machine's")
        for each in network["port"].fields():
            if each.key in ports:
                each.refuse("another task of the group has a port of this label; rename one")
            port = ports[each.key] = draft.ports.add(each.key)
            port.host = port_number(each["static"])
            if not each:
                each.skip()
            if has_own_network:
                port.inner = max(each["to"].number(least=-1, most=65_535), 0)
    for config in (each["config"] for each in tasks if has_own_network):
        for each in (each for mapping in config["port_map"].one_or_more() for each in mapping.fields()):
            _port(each.key, each, draft, ports).inner = port_number(each)
    for each in tasks:
        each["config"].skip("ports")
    return ports


def _port(label: str, source: Entry, draft: JobBuilder, ports: dict[str, DraftPort]) -> DraftPort:
    if label.isdecimal() and label.isascii() and len(label) < 6:
        return draft.ports.listening_on(int(label))
    return ports.get(label) or source.give_up(f"there is no port {label}; add it to the group's `network`")


def read_services(draft: JobBuilder, holder: Entry, ports: dict[str, DraftPort], runtime: Runtime) -> None:
    """A job has one health check, so the first is kept."""
    for service in holder["service"].one_or_more():
        service.skip("provider", "address_mode", "port")
        if service["name"]:
            draft.add_alias(runtime.fixed(service["name"]), service["name"])
        if service["connect"].is_given:
            service["connect"].refuse("Packhorse has no service mesh; remove this, and call other jobs by their names")
        for check in service["check"].one_or_more():
            if draft.get("health"):
                check.drop("a job has one health check, which is the first")
                continue
            found = _check(draft, check, service, ports, runtime)
            draft.set("health", found, check)
            restart = check["check_restart"] or service["check_restart"]
            if limit := restart["limit"].number():
                grace = format_duration(restart["grace"].seconds(1))
                draft.set("liveness", found | {"failures": limit, "startup": grace}, restart)


def _check(
    draft: JobBuilder, check: Entry, service: Entry, ports: dict[str, DraftPort], runtime: Runtime
) -> dict[str, Any]:
    check.skip("name", "address_mode")
    kind, probe = check["type"].choice(("http", "tcp", "grpc", "script")), dict[str, Any]()
    if kind == "script":
        probe["command"] = [runtime.text(check["command"]), *map(runtime.text, check["args"])]
    else:
        if kind == "http" and check["protocol"].text("http") == "http":
            probe["http"] = "/" + runtime.fixed(check["path"]).removeprefix("/")
        elif kind != "tcp":
            check.assume("a TCP check of its port, since checks speak neither TLS nor gRPC")
        source = check["port"] or service["port"]
        probe["port"] = _port(source.required(), source, draft, ports).name
    return timed(probe, check["interval"].seconds(10), check["timeout"].seconds(2), 3)
