"""A task definition's containers, as the parts of a task."""

from typing import Any

from packhorse.formats.foreign.ecs.order import in_order
from packhorse.formats.foreign.importing.checks import docker_test, patient, timed
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.ports import NO_UDP, port_number
from packhorse.formats.foreign.importing.programs import Amount, Program
from packhorse.model.parts import PartRole
from packhorse.model.quantities import MIB, format_duration

UNITS_PER_CORE = 1024


def read_containers(draft: JobBuilder, definitions: Entry, *, is_bridged: bool) -> None:
    draft.programs, conditions = in_order(definitions)
    for each in draft.programs:
        _read_program(draft, each)
    draft.ports.variables = draft.variables
    for each in draft.programs:
        each.keep_literal(draft.variables)
        taken = [port.inner for port in draft.ports.all]
        for mapping in each.source["portMappings"]:
            if port_number(mapping["containerPort"]) in taken:
                mapping.refuse("another container listens on this port, and a task's share a network; change one")
            _read_port(draft, mapping, is_bridged=is_bridged)
        for link in each.source["links"]:
            draft.add_alias(link.text().rpartition(":")[2], link)
            link.assume("this name leads to the job's ports; its parts also reach each other on localhost")
        if each.role is PartRole.MAIN and (check := _check(draft, each.source["healthCheck"])):
            startup_s = each.source["healthCheck"]["startPeriod"].number()
            draft.set("health", patient(check, startup_s), each.source["healthCheck"])
            draft.set("liveness", check | {"startup": format_duration(startup_s)}, each.source["healthCheck"])
        elif each.role is PartRole.SIDECAR and "HEALTHY" in conditions.get(each.name, ()):
            each.ready = _check(draft, each.source["healthCheck"])
    if (grace_s := max(each.source["stopTimeout"].number() for each in draft.programs)) not in (0, 30):
        draft.set("stop_grace", format_duration(grace_s))


def _read_program(draft: JobBuilder, program: Program) -> None:
    source = program.source
    program.image, program.user = source["image"].required(), source["user"].text()
    program.entrypoint, program.args = source["entryPoint"].texts(), source["command"].texts()
    draft.set_workdir(program, source["workingDirectory"])
    program.cpu_milli = Amount(-(-source["cpu"].number() * 1000 // UNITS_PER_CORE))
    limit = source["memory"].number()
    program.memory_bytes = Amount((source["memoryReservation"].number() or limit) * MIB, limit * MIB)
    for each in source["environment"]:
        draft.set_variable(program, each["name"].required(), each["value"].text(), each)
    for each in source["environmentFiles"]:
        each.refuse("Packhorse does not read S3; list these variables under `environment`")
    for each in source["secrets"]:
        draft.data.add_secret(_secret_name(each["valueFrom"].required()), None, each, env=each["name"].required())
    if login := source["repositoryCredentials"]["credentialsParameter"]:
        draft.data.add_login(_secret_name(login.text()), None, login)
    if source["privileged"].flag():
        draft.ask_of_host("privileged", True, source["privileged"])
    elif source["linuxParameters"]["devices"]:
        source["linuxParameters"]["devices"].refuse("only a privileged container gets the machine's devices")
    for each in source["resourceRequirements"]:
        if each["type"].text() != "GPU":
            each["type"].give_up("the only devices that Packhorse gives out are GPUs")
        draft.set("resources.gpu", draft.get("resources.gpu", 0) + each["value"].number(1, 1), each)


def _secret_name(reference: str) -> str:
    """Of an ARN, what follows the account and the kind of thing."""
    name = reference.split(":", 5)[-1] if reference.startswith("arn:") else reference
    return name.removeprefix("secret:").removeprefix("parameter/").strip(":/")


def _read_port(draft: JobBuilder, mapping: Entry, *, is_bridged: bool) -> None:
    """With awsvpc a task has an address of its own, so its port is not the machine's."""
    if mapping["protocol"].text("tcp").lower() != "tcp":
        mapping.drop(NO_UDP)
    elif inner := port_number(mapping["containerPort"]):
        port, host = draft.ports.listening_on(inner, mapping["name"].text()), port_number(mapping["hostPort"])
        if host and is_bridged:
            draft.ports.publish(port, host, mapping)
        elif host and host != inner:
            port.service = host
            mapping["hostPort"].assume("this is its port on the job's service address")


def _check(draft: JobBuilder, source: Entry) -> dict[str, Any] | None:
    if probe := docker_test(source["command"], draft.variables):
        return timed(probe, source["interval"].number(30), source["timeout"].number(5, 1), source["retries"].number(3))
    return None
