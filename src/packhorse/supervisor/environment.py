"""Builds the environment variables, arguments and files that an attempt starts with."""

import re
from collections.abc import Mapping

from packhorse.model.job import port_variable
from packhorse.model.namespace import HIDDEN_MACHINE
from packhorse.model.order import Template
from packhorse.model.parts import Command, Part, script_position
from packhorse.supervisor.local_assignment import LocalAssignment

_REFERENCE = re.compile(r"(\$?)\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


def variables(
    assignment: LocalAssignment, part: Part, machine: str, address: str, base: Mapping[str, str]
) -> dict[str, str]:
    """Return a part's environment, without secrets.

    Later sources override earlier ones: the driver's `base`, the job, the part, and last the facts of the placement.
    """
    template, info = assignment.template, assignment.info
    facts = {
        "PACKHORSE_JOB": template.job.name,
        "PACKHORSE_NAMESPACE": template.job.namespace,
        "PACKHORSE_TASK": str(info.task),
        "PACKHORSE_REPLICAS": str(template.replicas),
        "PACKHORSE_ATTEMPT": str(assignment.progress.attempt),
        "PACKHORSE_MACHINE": HIDDEN_MACHINE if template.hides_machine else machine,
        # A namespace that hides machines still sees their addresses, so that tasks can be reached. An address that is
        # also the machine's name must be hidden.
        "PACKHORSE_ADDRESS": HIDDEN_MACHINE if template.hides_machine and address == machine else address,
        "PACKHORSE_NOTICE": f"{template.notice_s:.3f}".removesuffix(".000"),
        **_gang_facts(assignment),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, info.gpus)),
        **{port_variable(name): str(port) for name, port in zip(template.port_names, info.ports, strict=True)},
    }
    if info.gpus:
        facts["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order in which the agent counted them
    if template.image:
        facts |= _container_facts(assignment)
    known = {name: value for name, value in base.items() if name.startswith("PACKHORSE_")} | facts
    return {**base, **{name: _expand(value, known) for name, value in (template.env | part.env).items()}, **facts}


def _container_facts(assignment: LocalAssignment) -> dict[str, str]:
    """Return the variables that differ in a container, which has its own ports and sees only its own devices.

    CUDA images ask for all devices unless NVIDIA_VISIBLE_DEVICES is overridden.
    """
    template, gpus = assignment.template, assignment.info.gpus
    facts = {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus)))),
        "NVIDIA_VISIBLE_DEVICES": ",".join(map(str, gpus)) or "void",
    }
    for name, (outer, inner) in zip(map(port_variable, template.port_names), assignment.port_pairs, strict=True):
        facts |= {name: str(inner), f"PACKHORSE_HOST_{name}": str(outer)}
    return facts


def secret_variables(template: Template) -> dict[str, str]:
    """Return the variables that hold secrets. They are never expanded in arguments, which any local user can read."""
    values = template.secret_values
    return {use.env: values[name].decode() for name, use in template.secrets.items() if use.env and name in values}


def files(template: Template) -> dict[str, bytes]:
    """Return the contents of the job's files and secret files, by their paths under the work directory."""
    values = template.secret_values
    plain = {path: text.encode() for path, text in template.files.items()}
    return plain | {use.file: values[name] for name, use in template.secrets.items() if use.file and name in values}


def _gang_facts(assignment: LocalAssignment) -> dict[str, str]:
    if not (peers := assignment.template.peers):
        return {}
    facts = {
        "PACKHORSE_RANK": str(assignment.info.task),
        "PACKHORSE_PEERS": ",".join(peer.address for peer in peers),
        "PACKHORSE_LEADER": peers[0].address,
    }
    hosts = [f"[{peer.address}]" if ":" in peer.address else peer.address for peer in peers]
    for at, name in enumerate(map(port_variable, assignment.template.port_names)):
        facts[f"PACKHORSE_LEADER_{name}"] = str(peers[0].ports[at])
        endpoints = (f"{host}:{peer.ports[at]}" for host, peer in zip(hosts, peers, strict=True))
        facts[f"PACKHORSE_PEERS_{name.removeprefix('PORT_')}"] = ",".join(endpoints)
    return facts


def arguments(command: Command, environment: Mapping[str, str]) -> list[str]:
    if isinstance(command, str):
        return ["/bin/sh", "-c", command]
    script = script_position(command)
    return [word if at == script else _expand(word, environment) for at, word in enumerate(command)]


def _expand(text: str, known: Mapping[str, str]) -> str:
    """`${NAME}` becomes its value and `$${NAME}` becomes `${NAME}`. An unknown name is left as it is."""

    def value(match: re.Match[str]) -> str:
        if match[2] not in known:
            return match[0]
        return match[0][1:] if match[1] else known[match[2]]

    return _REFERENCE.sub(value, text)
