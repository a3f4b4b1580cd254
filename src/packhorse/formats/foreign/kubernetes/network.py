"""A pod's ports, and the Services that lead to them."""

import re
from collections.abc import Iterable

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.ports import NO_UDP, DraftPort, port_number
from packhorse.formats.foreign.kubernetes.objects import Object

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_CLUSTER_NAME = re.compile(
    rf"(?<![\w.-])(?:{_LABEL}-([0-9]+)\.)?({_LABEL})\.({_LABEL}|\$\{{PACKHORSE_NAMESPACE\}})\.svc(?:\.cluster\.local)?(?![\w-]|\.\w)"
)


def read_ports(draft: JobBuilder, container: Entry) -> None:
    for each in container["ports"]:
        if each["protocol"].text("TCP") != "TCP":
            each.drop(NO_UDP)
            continue
        inner = port_number(each["containerPort"]) or each["containerPort"].give_up("this is required")
        port = draft.ports.listening_on(inner, each["name"].text())
        if host := port_number(each["hostPort"]):
            draft.ports.publish(port, host, each)


def port_of(draft: JobBuilder, source: Entry) -> DraftPort:
    """By its number, which need not have been declared, or by its name."""
    if (name := source.required()).isdecimal():
        return draft.ports.listening_on(port_number(source))
    named = [each for program in draft.programs for each in program.source["ports"] if each["name"].text() == name]
    if not named:
        source.give_up(f"no container of {draft.name} has a port named {name}; add it under `ports`")
    return draft.ports.listening_on(port_number(named[0]["containerPort"]))


def read_services(draft: JobBuilder, services: Iterable[Object], labels: dict[str, str]) -> None:
    for service in services:
        spec = service.entry["spec"]
        wanted = {each.key: each.peek() for each in spec["selector"].fields()}
        if not wanted or any(labels.get(key) != value for key, value in wanted.items()):
            continue
        spec.skip("selector")
        if rival := draft.rival_for(str(service)):
            spec["selector"].note(f"not carried over: it selects {draft.name} too, but leads only to {rival}")
            continue
        draft.add_alias(service.name, service.entry["metadata"]["name"])
        spec.skip("clusterIPs")
        if spec["clusterIP"].text() not in ("", "None"):
            spec["clusterIP"].drop("each machine chooses its service addresses")
        if spec["type"].text("ClusterIP") != "ClusterIP":
            spec["type"].drop("from outside, a task is reached at its machine's ports; see `packhorse endpoints`")
        for each in spec["ports"]:
            _service_port(draft, each)


def _service_port(draft: JobBuilder, source: Entry) -> None:
    if source["protocol"].text("TCP") != "TCP":
        source.drop(NO_UDP)
        return
    source.skip("name")
    port, number = port_of(draft, source["targetPort"] or source["port"]), port_number(source["port"])
    if port.service not in (0, number):
        source["port"].drop(f"a port has one number on the service address, and this one's is {port.service}")
    elif any(each is not port and (each.service or each.inner) == number for each in draft.ports.all if each.service):
        source["port"].drop(f"a job has one service address, and {number} there leads to another port")
    else:
        port.service = number
    if node_port := port_number(source["nodePort"]):
        source["nodePort"].assume("it is open only on the machines that run a task")
        draft.ports.publish(port, node_port, source["nodePort"])


def rename_hosts(draft: JobBuilder) -> None:
    """`db.shop.svc.cluster.local` is `db.shop.packhorse` here."""

    def renamed(text: str, source: Entry) -> str:
        def ours(match: re.Match[str]) -> str:
            name = ".".join([*filter(None, match.groups()), "packhorse"])
            source.assume(f"{name} in place of {match[0]}")
            return name

        return _CLUSTER_NAME.sub(ours, text) if ".svc" in text else text

    for each in draft.programs:
        each.env = {name: renamed(value, each.source["env"]) for name, value in each.env.items()}
        each.entrypoint = [renamed(word, each.source["command"]) for word in each.entrypoint]
        each.args = [renamed(word, each.source["args"]) for word in each.args]
    for secret in (each for each in draft.data.held if _CLUSTER_NAME.search(each.value.decode(errors="replace"))):
        draft.source.note(f"needs: NAME.NAMESPACE.packhorse in place of the name with .svc in the secret {secret.name}")
    draft.data.files = {path: renamed(text, draft.source) for path, text in draft.data.files.items()}
