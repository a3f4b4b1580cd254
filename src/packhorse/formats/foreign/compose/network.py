"""Converts a service's ports, and the names by which other services reach it."""

import re

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.ports import NO_UDP

_RANGE = r"[0-9]{1,5}(?:-[0-9]{1,5})?"
_SHORT = re.compile(rf"(?:(?:(?P<ip>\[.*\]|[^/]*):)?(?P<host>{_RANGE})?:)?(?P<inner>{_RANGE})(?:/(?P<protocol>\w+))?")


def read_network(builder: JobBuilder, service: Entry) -> None:
    if (mode := service["network_mode"].text("bridge")) == "host":
        builder.request_host_access("network", "host", service["network_mode"])
    elif mode.startswith(("service:", "container:")):
        service["network_mode"].refuse("only the parts of one task share a network; make this one of its `sidecars`")
    elif mode != "bridge":
        service["network_mode"].drop("every task has a network")
    for each in (*service["ports"], *service["expose"]):
        _port(builder, each)
    for each in (service["container_name"], service["hostname"]):
        if each:
            builder.add_alias(each.text(), each)
    if service["hostname"]:
        service["hostname"].assume("others reach it by this name, but its own host name is the job's and the task's")
    for network in service["networks"].fields():
        for each in network["aliases"]:
            builder.add_alias(each.text(), each)
    if service["networks"]:
        service["networks"].skip()
        service["networks"].note("not carried over: every job of a namespace can reach every other")


def _port(builder: JobBuilder, source: Entry) -> None:
    if source.is_text:
        if not (found := _SHORT.fullmatch(source.text().strip())):
            source.give_up("write [[ADDRESS:]PUBLISHED:]PORT, such as 8080:80")
        address, host, inner, protocol, name = *found.groups(""), ""
    else:
        address, host, protocol, name = (source[key].text() for key in ("host_ip", "published", "protocol", "name"))
        inner = source["target"].required()
        source.skip("mode")
    if protocol.lower() not in ("", "tcp"):
        source.drop(NO_UDP)
        return
    inners, hosts = _numbers(inner, source), _numbers(host, source) if host not in ("", "0") else range(0)
    if address not in ("", "0.0.0.0", "::", "[::]"):
        source.note(f"not carried over: the port is open on every address of its machine, and not only on {address}")
    if hosts and len(hosts) != len(inners):
        source.assume("any free port of the machine, in place of one of this range")
    for at, number in enumerate(inners):
        port = builder.ports.listening_on(number, name)
        if len(hosts) == len(inners):
            builder.ports.publish(port, hosts[at], source)


def _numbers(text: str, source: Entry) -> range:
    ends = [int(each) for each in text.split("-")] if re.fullmatch(_RANGE, text) else [0]
    if not 0 < ends[0] <= ends[-1] <= 65_535:
        source.give_up(f"{text[:40]} is not a port from 1 to 65535, or a range of them")
    return range(ends[0], ends[-1] + 1)
